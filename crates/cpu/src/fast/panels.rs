//! Quantised weights, repacked so that each lane of a vector belongs to another row.
//!
//! A panel is a row for each lane, the last one padded with zeros. For each block it holds the block's
//! 16-bit fields and then its 32-bit words, every one of them for all rows in turn. The bits are those of the
//! file, some [regrouped](super::regroup), so a weight is as large as there. A dot product never sums across lanes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use pewter_graph::{DType, Graph, Result, Tensor, Weight, ensure};

use super::regroup::regroup;
use crate::memory::Region;
use crate::pool::{Pool, lock};
use crate::program::weight_of;
use crate::simd::{CACHE_LINE, LANES, MAX_LANES};

/// Bytes that a thread reads from the file at a time.
const PIECE: usize = 128 << 10;

pub struct Panels {
    /// All weights in the order of their first use, so that a step reads one stream.
    bytes: Region<u8>,
    places: BTreeMap<Tensor, Range<usize>>,
}

impl Panels {
    pub fn new(
        pool: &Pool,
        lanes: usize,
        weights: impl Iterator<Item = Tensor>,
        graph: &Graph,
    ) -> Result<Self> {
        let (mut places, mut len) = (BTreeMap::new(), 0usize);
        for tensor in weights {
            places.entry(tensor).or_insert_with(|| {
                let (weight, start) = (weight_of(graph, tensor), len.next_multiple_of(CACHE_LINE));
                len = start + packed_len(weight, lanes);
                start..len
            });
        }
        let mut bytes = Region::new(len)?;
        bytes.prefer_huge_pages();
        for (&tensor, place) in &places {
            repack(pool, lanes, weight_of(graph, tensor), &mut bytes[place.clone()])?;
        }
        Ok(Self { bytes, places })
    }

    pub fn of(&self, weight: Tensor) -> &[u8] {
        &self.bytes[self.places[&weight].clone()]
    }
}

/// A weight made ready for [`pewter_graph::Op::Linear`], by [`crate::Cpu::matrix`].
pub struct Matrix {
    dtype: DType,
    dims: [usize; 2],
    /// Rows in a panel.
    lanes: usize,
    /// Empty where the weight is read as it lies.
    panels: Region<u8>,
}

impl Matrix {
    /// Without a pool and the rows in a panel, it is for the reference.
    pub(crate) fn new(fast: Option<(&Pool, usize)>, weight: &Weight) -> Result<Self> {
        let dtype = weight.dtype();
        ensure!(
            weight.dims().len() == 2 && dtype != DType::U32,
            "expected a matrix of real numbers, found {weight:?}"
        );
        let mut panels = Region::default();
        if let Some((pool, lanes)) = fast.filter(|_| dtype.is_quantized()) {
            panels = Region::new(packed_len(weight, lanes))?;
            panels.prefer_huge_pages();
            repack(pool, lanes, weight, &mut panels)?;
        }
        Ok(Self {
            dtype,
            dims: [weight.rows(), weight.columns()],
            lanes: fast.map_or(0, |(_, lanes)| lanes),
            panels,
        })
    }

    /// The memory that it holds besides the weight.
    pub fn bytes(&self) -> usize {
        self.panels.len()
    }

    /// The panels of `weight`, of which a dense one has none.
    pub(crate) fn panels_of<'a>(matrix: Option<&'a Self>, weight: &Weight, lanes: usize) -> Result<&'a [u8]> {
        if let Some(Self { dtype, dims, .. }) = matrix {
            ensure!(
                *dtype == weight.dtype() && dims == weight.dims(),
                "a matrix of {dtype} {dims:?} was not made from {weight:?}"
            );
        }
        let panels = matrix.filter(|matrix| matrix.lanes == lanes).map_or(&[][..], |matrix| &matrix.panels);
        ensure!(
            !weight.dtype().is_quantized() || !panels.is_empty(),
            "{weight:?} needs the matrix that this device makes of it"
        );
        Ok(panels)
    }
}

fn packed_len(weight: &Weight, lanes: usize) -> usize {
    weight.rows().next_multiple_of(lanes) * weight.row_bytes()
}

/// How many 16-bit fields a block has.
pub const fn half_count(dtype: DType) -> usize {
    match dtype {
        // Its scale is followed by the high bits of its parts' scales.
        DType::IQ4_XS => 2,
        _ => dtype.format().scale_offsets.len(),
    }
}

fn repack(pool: &Pool, lanes: usize, weight: &Weight, out: &mut [u8]) -> Result<()> {
    let (row_bytes, panel_bytes) = (weight.row_bytes(), lanes * weight.row_bytes());
    let interleave = if lanes == LANES { interleave::<LANES> } else { interleave::<MAX_LANES> };
    let piece_panels = PIECE.div_ceil(panel_bytes);
    let outcome = Mutex::new(Ok(()));
    pool.run_on_rows(out, panel_bytes, piece_panels, |first_panel, panels| {
        let mut source = vec![0; piece_panels * panel_bytes];
        for (piece, out) in panels.chunks_mut(source.len()).enumerate() {
            let first_row = (first_panel + piece * piece_panels) * lanes;
            let (rows, padding) = source.split_at_mut(out.len().min((weight.rows() - first_row) * row_bytes));
            if let Err(error) = weight.read_rows(first_row, rows) {
                *lock(&outcome) = Err(error);
                return;
            }
            padding.fill(0);
            for (rows, panel) in source.chunks_exact(panel_bytes).zip(out.chunks_exact_mut(panel_bytes)) {
                interleave(weight.dtype(), rows, panel);
            }
        }
    });
    lock(&outcome).clone()
}

fn interleave<const LANES: usize>(dtype: DType, rows: &[u8], panel: &mut [u8]) {
    let (block_bytes, row_bytes) = (dtype.block_bytes(), rows.len() / LANES);
    // The 16-bit fields are together, at one end of the block.
    let (halves_at, halves_len) = (dtype.format().scale_offsets[0], 2 * half_count(dtype));
    let words_at = if halves_at == 0 { halves_len } else { 0 };
    for (block, out) in panel.chunks_exact_mut(LANES * block_bytes).enumerate() {
        let (halves, words) = out.split_at_mut(LANES * halves_len);
        let source = &rows[block * block_bytes..];
        transpose::<2, LANES>(&source[halves_at..], row_bytes, halves);
        transpose::<4, LANES>(&source[words_at..], row_bytes, words);
        regroup::<LANES>(dtype, words.as_chunks_mut().0.as_chunks_mut().0);
    }
}

/// Fills `out` with the first field of each row, then the second, and so on.
fn transpose<const FIELD: usize, const LANES: usize>(rows: &[u8], row_bytes: usize, out: &mut [u8]) {
    let out = out.as_chunks_mut::<FIELD>().0.as_chunks_mut::<LANES>().0;
    let rows: [&[[u8; FIELD]]; LANES] =
        std::array::from_fn(|row| &rows[row * row_bytes..].as_chunks().0[..out.len()]);
    for (field, out) in out.iter_mut().enumerate() {
        for (out, row) in out.iter_mut().zip(rows) {
            *out = row[field];
        }
    }
}
