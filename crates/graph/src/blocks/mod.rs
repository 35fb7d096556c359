//! Weights that are made from others each time they are read, so that neither they nor their sources stay resident.

mod affine;

use std::io;
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::{DType, Error, Result, Storage, Weight, ensure};
pub use affine::Affine;
pub use pewter_quant::{FP4_VALUES, GRID_ENTRIES, Grid, IQ4_VALUES, Random, Scale, decode};

/// Elements that a thread reads and converts at a time.
const PIECE: usize = 1 << 16;
const PIECE_BYTES: usize = 4 * PIECE;
/// With a lower peak, the weights that matter would be subnormal as F16.
const SOUND_PEAKS: RangeInclusive<f32> = 1.0 / 512.0..=65_000.0;

/// `weight` converted to `dtype`, which is Q8_0 or Q4_0. A value that `dtype` cannot hold is an error of the read.
pub fn quantize(weight: &Weight, dtype: DType) -> Result<Weight> {
    let (name, columns) = (weight.name(), weight.columns());
    let Some(encode) = dtype.format().encode else {
        return Err(Error::Unsupported(format!("cannot quantize to {dtype}; choose Q8_0 or Q4_0")));
    };
    ensure!(
        columns.is_multiple_of(dtype.block_len()),
        "cannot quantize tensor {name}: its rows hold {columns} elements, but {dtype} needs a multiple of {}; leave it as {}",
        dtype.block_len(),
        weight.dtype()
    );
    let source = weight.clone();
    converted(name, dtype, weight.dims(), PIECE, move |first, out| {
        let values = source.rows_to_f32(first, out.len() / dtype.bytes(columns))?;
        let blocks = out.chunks_exact_mut(dtype.block_bytes());
        for (values, block) in values.chunks_exact(dtype.block_len()).zip(blocks) {
            ensure!(
                values.iter().fold(encode(values, block), |finite, value| finite & value.is_finite()),
                "cannot quantize tensor {}: it holds a NaN or a value too large for {dtype}; load the model unquantized",
                source.name()
            );
        }
        Ok(())
    })
}

/// Whether rounding to F16 costs a dense weight no more than its last bits. It reads all of it.
pub fn fits_halves(weight: &Weight) -> Result<bool> {
    if !matches!(weight.dtype(), DType::F32 | DType::BF16) {
        return Ok(weight.dtype() == DType::F16);
    }
    let len = weight.byte_len();
    // Without their signs, the bits of floats are in the order of their sizes.
    let peak_of = |bytes: &mut Vec<u8>, start: usize| -> Result<u32> {
        bytes.resize(PIECE_BYTES.min(len - start), 0);
        weight.read_bytes(start, bytes)?;
        Ok(if weight.dtype() == DType::F32 {
            bytes.as_chunks().0.iter().map(|&bits| u32::from_le_bytes(bits) << 1 >> 1).max().unwrap_or(0)
        } else {
            let sizes = bytes.as_chunks().0.iter().map(|&bits| i16::from_le_bytes(bits) & i16::MAX);
            (sizes.fold(0, i16::max) as u32) << 16
        })
    };
    let peaks = (0..len).into_par_iter().step_by(PIECE_BYTES).map_init(Vec::new, peak_of);
    let peak = peaks.try_reduce(|| 0, |one, other| Ok(one.max(other)))?;
    Ok(SOUND_PEAKS.contains(&f32::from_bits(peak)))
}

/// The weight rounded to F16, which is all that a GPU's matrix units take.
pub fn as_halves(weight: &Weight) -> Result<Weight> {
    let source = weight.clone();
    converted(weight.name(), DType::F16, weight.dims(), PIECE, move |first, out| {
        let values = source.rows_to_f32(first, out.len() / 2 / source.columns())?;
        let mut halves = vec![f16::ZERO; values.len()];
        halves.convert_from_f32_slice(&values);
        out.copy_from_slice(bytemuck::cast_slice(halves.reinterpret_cast()));
        Ok(())
    })
}

/// Each matrix of a stack, or a lone one, with its rows and its columns exchanged. A quantised one becomes F16.
pub fn transposed(weight: &Weight) -> Result<Weight> {
    let source = if weight.dtype().is_quantized() { as_halves(weight)? } else { weight.clone() };
    let Some((outer, &[rows, columns])) = weight.dims().split_last_chunk() else {
        return Err(Error::Invalid(format!("cannot transpose {weight:?}, which is no matrix")));
    };
    let (dtype, size) = (source.dtype(), source.dtype().block_bytes());
    converted(weight.name(), dtype, &[outer, &[columns, rows]].concat(), PIECE, move |first, out| {
        let (bytes, count) = (source.bytes(), out.len() / (rows * size));
        // Along the source's rows, so that its cache lines are used up.
        for row in 0..rows {
            for (index, at) in (first..first + count).enumerate() {
                let from = (at / columns * rows + row) * columns + at % columns;
                out[(index * rows + row) * size..][..size].copy_from_slice(&bytes[from * size..][..size]);
            }
        }
        Ok(())
    })
}

impl Weight {
    /// The rows of `parts` in turn.
    pub fn join(name: &str, parts: Vec<Self>) -> Result<Self> {
        let form = |part: &Self| (part.dtype(), part.columns());
        ensure!(
            !parts.is_empty() && parts.iter().all(|part| form(part) == form(&parts[0])),
            "cannot make tensor {name} of {parts:?}, whose types or rows differ"
        );
        let ((dtype, columns), rows) = (form(&parts[0]), parts.iter().map(Self::rows).sum());
        // A read is one piece, since there is nothing to compute.
        converted(name, dtype, &[rows, columns], rows * columns, move |mut first, mut out| {
            for part in &parts {
                let len = (part.rows().saturating_sub(first) * part.row_bytes()).min(out.len());
                if let Some(share) = out.split_off_mut(..len).filter(|share| !share.is_empty()) {
                    part.read_rows(first, share)?;
                }
                first = first.saturating_sub(part.rows());
            }
            Ok(())
        })
    }
}

/// The weight whose whole rows `fill` writes, from a first one on. A thread is given about `piece` elements
/// at a time.
pub fn converted(
    name: &str,
    dtype: DType,
    dims: &[usize],
    piece: usize,
    fill: impl Fn(usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
) -> Result<Weight> {
    let (&columns, outer) = dims.split_last().unwrap_or((&1, &[]));
    let storage = Converted {
        rows: outer.iter().product(),
        row_bytes: dtype.bytes(columns),
        piece_rows: piece.div_ceil(columns),
        fill,
        whole: OnceLock::new(),
    };
    Weight::new(name, dtype, dims, Arc::new(storage), 0)
}

struct Converted<Fill> {
    rows: usize,
    row_bytes: usize,
    piece_rows: usize,
    fill: Fill,
    /// Made only if the bytes are wanted in place.
    whole: OnceLock<Vec<u8>>,
}

impl<Fill: Fn(usize, &mut [u8]) -> Result<()> + Send + Sync> Converted<Fill> {
    /// Fills `out` with whole rows.
    fn convert(&self, first_row: usize, out: &mut [u8]) -> Result<()> {
        let pieces = out.par_chunks_mut(self.piece_rows * self.row_bytes).enumerate();
        pieces.try_for_each(|(piece, out)| (self.fill)(first_row + piece * self.piece_rows, out))
    }
}

impl<Fill: Fn(usize, &mut [u8]) -> Result<()> + Send + Sync> Storage for Converted<Fill> {
    /// This has no way to report a failure, so every element is then NaN.
    fn bytes(&self) -> &[u8] {
        // Converted outside the lock, since a waiting rayon thread may take up another call of this.
        self.whole.get().unwrap_or_else(|| {
            let mut bytes = vec![0; self.len()];
            if self.convert(0, &mut bytes).is_err() {
                bytes.fill(0xff);
            }
            self.whole.get_or_init(|| bytes)
        })
    }

    fn len(&self) -> usize {
        self.rows * self.row_bytes
    }

    fn is_converted(&self) -> bool {
        true
    }

    fn read_at(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let row_bytes = self.row_bytes;
        let (first_row, skipped) = (offset / row_bytes, offset % row_bytes);
        if skipped == 0 && out.len().is_multiple_of(row_bytes) {
            return self.convert(first_row, out).map_err(io::Error::other);
        }
        let mut rows = vec![0; (skipped + out.len()).next_multiple_of(row_bytes)];
        self.convert(first_row, &mut rows).map_err(io::Error::other)?;
        out.copy_from_slice(&rows[skipped..][..out.len()]);
        Ok(())
    }
}
