//! Where a matrix's bytes lie on the device. `kernels/linear/weights.wgsl` is the reading side.

use std::sync::LazyLock;

use pewter_graph::blocks::{GRID_ENTRIES, Grid};
use pewter_graph::{DType, Weight};
use serde::Serialize;

/// Weights in a unit, the amount that one thread decodes at a time.
pub const UNIT: usize = 32;
const VECTOR_BYTES: usize = 16;

/// Two words for each entry of each grid: a byte for each element, which is its code if its flag is not set.
pub static GRID_CODES: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let mut codes = vec![[0; 8]; GRID_ENTRIES.len()];
    for format in DType::WEIGHTS.map(DType::format) {
        let Some(grid @ Grid { start, count, .. }) = format.grid else { continue };
        for (index, entry) in codes[start..][..count].iter_mut().enumerate() {
            *entry = std::array::from_fn(|i| format.zero.wrapping_add_signed(grid.element(index, i)));
        }
    }
    bytemuck::pod_collect_to_vec(&codes)
});

/// A block, or a unit of a dense type, is a range of whole 16-byte vectors or words, and a narrow rest.
/// Repacking puts all the wide ranges first and all the rests after them, so that loads are aligned.
#[derive(Debug, Clone, Serialize)]
pub struct Layout {
    #[serde(rename = "type")]
    pub name: &'static str,
    pub quantized: bool,
    pub repacked: bool,
    /// Kernels read it as it lies in its file, whether it is wrapped or has to be copied.
    #[serde(skip)]
    pub in_place: bool,
    /// The widest load that every block's parts allow, unless it is repacked.
    alignment: usize,
    pub rows: usize,
    pub columns: usize,
    row_bytes: usize,
    row_blocks: usize,
    block_units: usize,
    pub block_bytes: usize,
    wide_start: usize,
    wide_bytes: usize,
    narrow_start: usize,
    narrow_bytes: usize,
    narrow_plane: usize,
    /// How many runs of 16 columns the second half of a unit lies after the first.
    pub run_gap: usize,
    /// What is taken from a byte before it is scaled.
    zero: u8,
    has_minimum: bool,
    /// Which of a unit's wide vectors holds its codes, if they are just the nibbles of one.
    pub nibbles: Option<u8>,
    /// The first entry of its grid in [`GRID_CODES`].
    pub grid: Option<usize>,
    pub scales: Option<Box<ScalePlane>>,
    pub stacked: Option<Stacked>,
}

/// How a kernel finds an expert's matrix in a stack.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Stacked {
    /// The rows of each expert, and where the matrix starts among them.
    pub pitch: usize,
    pub first_row: usize,
}

/// How a matrix finds its [`pewter_graph::Scales`].
#[derive(Debug, Clone, Serialize)]
pub struct ScalePlane {
    /// Where this piece starts in the whole weight.
    pub first_row: usize,
    /// The rows and the units that share a scale.
    pub block: [usize; 2],
    /// The scales in a row of the plane.
    pub across: usize,
}

impl Layout {
    pub fn new(weight: &Weight, repack: bool) -> Self {
        let (dtype, format) = (weight.dtype(), weight.dtype().format());
        let wide = if dtype.is_quantized() { format.wide.clone() } else { 0..dtype.bytes(UNIT) };
        let block_len = dtype.block_len().max(UNIT);
        let (rows, columns) = (weight.rows(), weight.columns());
        let row_blocks = columns.div_ceil(block_len);
        // What must be copied in any case may as well be aligned.
        let in_place = !repack && !weight.location().0.is_converted();
        let start = if in_place { weight.alignment() } else { VECTOR_BYTES };
        Self {
            name: dtype.name(),
            quantized: dtype.is_quantized(),
            repacked: !in_place && columns.is_multiple_of(UNIT),
            in_place,
            alignment: 1
                << (start | weight.row_bytes() | dtype.bytes(block_len) | wide.start).trailing_zeros(),
            rows,
            columns,
            row_bytes: weight.row_bytes(),
            row_blocks,
            block_units: block_len / UNIT,
            block_bytes: dtype.bytes(block_len),
            wide_start: wide.start,
            wide_bytes: wide.len(),
            narrow_start: if wide.start == 0 { wide.end } else { 0 },
            narrow_bytes: dtype.bytes(block_len) - wide.len(),
            narrow_plane: rows * row_blocks * wide.len(),
            run_gap: format.run_gap,
            grid: format.grid.map(|grid| grid.start),
            scales: None,
            stacked: None,
            zero: format.zero,
            has_minimum: format.has_minimum,
            // The codes follow whatever else is wide.
            nibbles: (dtype.is_quantized() && format.bits == 4)
                .then(|| ((wide.len() - block_len / 2) / VECTOR_BYTES) as u8),
        }
    }

    /// For whole rows of `weight` that were copied to the start of a buffer.
    pub fn of_rows(weight: &Weight) -> Self {
        Self { repacked: false, ..Self::new(weight, true) }
    }

    /// The byte of its buffer at which a copy starts. It keeps the file's misalignment, as its kernels expect.
    pub fn origin_of_copy(&self, weight: &Weight) -> usize {
        if self.in_place { weight.location().1.start % VECTOR_BYTES } else { 0 }
    }

    /// Whether it is best read 16 bits at a time.
    pub fn is_short_aligned(&self) -> bool {
        !self.repacked && self.alignment == 2
    }

    pub fn same_type(&self, other: &Self) -> bool {
        self.name == other.name
    }

    /// Whether the bytes on the device are in another order than in the file.
    pub fn reorders(&self) -> bool {
        self.repacked && self.narrow_bytes > 0
    }

    /// Where the wide and the narrow bytes of a repacked `row` start.
    pub fn row_offsets(&self, row: usize) -> [usize; 2] {
        let block = row * self.row_blocks;
        [block * self.wide_bytes, self.narrow_plane + block * self.narrow_bytes]
    }

    /// The wide and the narrow bytes of whole blocks.
    pub fn split(&self, blocks: &[u8]) -> [Vec<u8>; 2] {
        let count = blocks.len() / self.block_bytes;
        let mut wide = Vec::with_capacity(count * self.wide_bytes);
        let mut narrow = Vec::with_capacity(count * self.narrow_bytes);
        for block in blocks.chunks_exact(self.block_bytes) {
            // Copies of a fixed size compile to plain moves.
            let (vectors, words) = block[self.wide_start..][..self.wide_bytes].as_chunks::<VECTOR_BYTES>();
            vectors.iter().for_each(|vector| wide.extend_from_slice(vector));
            words.as_chunks::<4>().0.iter().for_each(|word| wide.extend_from_slice(word));
            let (pairs, odd) = block[self.narrow_start..][..self.narrow_bytes].as_chunks::<2>();
            pairs.iter().for_each(|pair| narrow.extend_from_slice(pair));
            narrow.extend(odd.first());
        }
        [wide, narrow]
    }
}
