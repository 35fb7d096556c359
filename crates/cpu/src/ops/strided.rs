//! Finds the elements of tensors with any strides, and moves runs and blocks of them to and from f32.

use std::ops::Range;
use std::slice;

use super::vectors::{Rows, Vectors};
use crate::array::{Array, Strided, Target};
use crate::simd::LANES;

/// Elements that are gathered on the stack at a time.
const GATHERED: usize = 128;
/// The runs of a block are too short for the processor to foresee, so this many are fetched ahead.
const RUNS_AHEAD: usize = 4;

impl Array<'_> {
    /// Hints that `len` neighbouring elements from `at` on, which need not exist, will be loaded soon.
    fn fetch(&self, v: &dyn Vectors, at: usize, len: usize) {
        v.fetch(self.run(at, 0, 0), len * self.dtype().block_bytes());
    }

    /// Fills `out` with the elements from `at` on that lie `stride` apart.
    pub(super) fn load(&self, v: &dyn Vectors, at: usize, stride: usize, out: &mut [f32]) {
        let (dtype, first) = (self.dtype(), self.run(at, stride, out.len()));
        let size = dtype.block_bytes();
        // SAFETY: `run` checked that the elements are in the memory. If they are also the result's, only
        // this thread writes them.
        unsafe {
            match (out.len(), stride, size) {
                (0, _, _) => {}
                (len, 1, _) => v.widen(dtype, slice::from_raw_parts(first, len * size), out),
                (_, 0, _) => out.fill(self.value(at) as f32),
                (len, _, 4) => copy::<u32>(first, stride, out.as_mut_ptr().cast(), 1, len),
                _ => {
                    let mut halves = [0u16; GATHERED];
                    for (number, out) in out.chunks_mut(GATHERED).enumerate() {
                        let first = first.add(number * GATHERED * stride * size);
                        copy::<u16>(first, stride, halves.as_mut_ptr().cast(), 1, out.len());
                        v.widen(dtype, bytemuck::cast_slice(&halves[..out.len()]), out);
                    }
                }
            }
        }
    }
}

impl Target<'_> {
    /// Rounds `values` to the elements from `at` on that lie `stride` apart.
    ///
    /// # Safety
    /// No other thread may be using those elements.
    pub(super) unsafe fn store(&self, v: &dyn Vectors, at: usize, stride: usize, values: &[f32]) {
        let (dtype, first) = (self.dtype(), self.run(at, stride, values.len()));
        let size = dtype.block_bytes();
        // SAFETY: `run` checked that the elements are in the memory, and the caller has them alone.
        unsafe {
            match (values.len(), stride, size) {
                (0, _, _) => {}
                (len, 1, _) => v.narrow(dtype, values, slice::from_raw_parts_mut(first, len * size)),
                (len, _, 4) => copy::<u32>(values.as_ptr().cast(), 1, first, stride, len),
                _ => {
                    let mut halves = [0u16; GATHERED];
                    for (number, values) in values.chunks(GATHERED).enumerate() {
                        v.narrow(dtype, values, bytemuck::cast_slice_mut(&mut halves[..values.len()]));
                        let first = first.add(number * GATHERED * stride * size);
                        copy::<u16>(halves.as_ptr().cast(), 1, first, stride, values.len());
                    }
                }
            }
        }
    }

    /// Copies the bits of `len` elements of this type. In each pair this tensor comes first, and then `from`.
    ///
    /// # Safety
    /// No other thread may be using the elements here.
    pub(super) unsafe fn copy_from(&self, from: &Array<'_>, at: [usize; 2], strides: [usize; 2], len: usize) {
        assert_eq!(self.dtype(), from.dtype());
        let (to, from) = (self.run(at[0], strides[0], len), from.run(at[1], strides[1], len));
        // SAFETY: `run` checked that the elements are in their memory, and the caller has these alone.
        unsafe {
            match (strides, self.dtype().block_bytes()) {
                ([1, 1], size) => std::ptr::copy(from, to, len * size),
                (_, 4) => copy::<u32>(from, strides[1], to, strides[0], len),
                _ => copy::<u16>(from, strides[1], to, strides[0], len),
            }
        }
    }
}

/// # Safety
/// `len` elements of `T`, of any alignment, must be readable at `from` and writable at `to`.
unsafe fn copy<T>(from: *const u8, from_stride: usize, to: *mut u8, to_stride: usize, len: usize) {
    let (from, to) = (from.cast::<T>(), to.cast::<T>());
    for i in 0..len {
        // SAFETY: as the caller promises.
        unsafe { to.add(i * to_stride).write_unaligned(from.add(i * from_stride).read_unaligned()) };
    }
}

/// A matrix within a tensor.
#[derive(Clone, Copy)]
pub struct Plane<'a> {
    pub array: Array<'a>,
    pub start: usize,
    /// From row to row, and from column to column.
    pub strides: [usize; 2],
}

impl<'a> Plane<'a> {
    /// The last two dimensions of `array`, from position `start`.
    pub fn new(array: Array<'a>, start: usize) -> Self {
        Self { array, start, strides: array.strides() }
    }

    pub fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    pub fn at(&self, row: usize, column: usize) -> usize {
        self.start + row * self.strides[0] + column * self.strides[1]
    }

    pub fn load(&self, v: &dyn Vectors, rows: Range<usize>, columns: Range<usize>, out: Rows<'_>) {
        let [down, across] = self.strides;
        let mut done = 0;
        if down == 1 && across > 1 && rows.len() >= LANES {
            let mut runs = [[0.0; GATHERED]; LANES];
            done = columns.len() / LANES * LANES;
            for column in (0..done).step_by(LANES) {
                for row in (0..rows.len()).step_by(GATHERED) {
                    let len = GATHERED.min(rows.len() - row);
                    for (lane, run) in runs.iter_mut().enumerate() {
                        let at = self.at(rows.start + row, columns.start + column + lane);
                        self.array.fetch(v, at + LANES * across, len);
                        self.array.load(v, at, 1, &mut run[..len]);
                    }
                    let out =
                        Rows { values: &mut out.values[row * out.stride + column..], stride: out.stride };
                    v.transpose(Strided::new(runs.as_flattened(), GATHERED, len), out);
                }
            }
        }
        if done < columns.len() {
            for (row, values) in rows.clone().zip(out.values.chunks_mut(out.stride)) {
                if across == 1 && row + RUNS_AHEAD < rows.end {
                    self.array.fetch(v, self.at(row + RUNS_AHEAD, columns.start), columns.len());
                }
                let values = &mut values[done..columns.len()];
                self.array.load(v, self.at(row, columns.start + done), across, values);
            }
        }
    }
}

/// A result has fewer than 2³¹ elements in a row, so no more of its dimensions than this exceed 1.
const MAX_AXES: usize = 32;

/// A number for the result and then one for each operand.
pub type Places = [usize; 4];

#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    pub strides: Places,
}

impl Axis {
    const UNIT: Self = Self { len: 1, strides: [0; 4] };

    pub fn advance(&self, places: Places, steps: usize) -> Places {
        std::array::from_fn(|at| places[at] + steps * self.strides[at])
    }
}

/// Finds the elements of a result's operands that belong to each of its indices.
pub struct Walk {
    /// Innermost first. None has a length of 1, and those that every tensor allows are merged.
    axes: [Axis; MAX_AXES],
    rank: usize,
}

impl Walk {
    /// Over all dimensions of `out` but the innermost `skipped`.
    pub fn new(out: &Array<'_>, operands: [Option<Array<'_>>; 3], skipped: usize) -> Self {
        let mut walk = Self { axes: [Axis::UNIT; MAX_AXES], rank: 0 };
        for back in skipped..out.rank() {
            let [a, b, c] = operands.map(|operand| operand.map_or(0, |operand| operand.axis(back).1));
            let (len, stride) = out.axis(back);
            let strides = [stride, a, b, c];
            match walk.axes[..walk.rank].last_mut() {
                _ if len == 1 => {}
                Some(inner) if inner.advance([0; 4], inner.len) == strides => inner.len *= len,
                _ => (walk.axes[walk.rank], walk.rank) = (Axis { len, strides }, walk.rank + 1),
            }
        }
        walk
    }

    pub fn count(&self) -> usize {
        self.axes[..self.rank].iter().map(|axis| axis.len).product()
    }

    pub fn at(&self, mut index: usize) -> Places {
        self.axes[..self.rank].iter().fold([0; 4], |places, axis| {
            let steps = index % axis.len;
            index /= axis.len;
            axis.advance(places, steps)
        })
    }

    /// Takes out the innermost dimension of at least `least` elements, or else the longest.
    pub fn take(&mut self, least: usize) -> Axis {
        let best = (0..self.rank).rev().max_by_key(|&axis| self.axes[axis].len.min(least));
        let Some(best) = best else { return Axis::UNIT };
        self.axes[best..self.rank].rotate_left(1);
        self.rank -= 1;
        self.axes[self.rank]
    }
}
