//! Tensors in memory, of any dense type, strides and alignment.
//!
//! They hold pointers rather than slices, because a result may be the very elements of an operand, and
//! the elements that different threads write may be interleaved.

use std::marker::PhantomData;

use half::{bf16, f16};
use pewter_graph::{DType, TensorInfo};

/// Elements that can be read. A position counts elements from the tensor's first.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    pub info: &'a TensorInfo,
    /// Its outermost dimension in this step.
    rows: usize,
    memory: *mut u8,
    memory_len: usize,
    /// Whether a [`Target`] writes this memory.
    is_written: bool,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: only a `Target` writes, and its callers keep other threads from the elements concerned.
unsafe impl Sync for Array<'_> {}

/// Elements that can be written, all of them distinct.
pub struct Target<'a>(Array<'a>);

impl<'a> Array<'a> {
    /// `memory` is that of the root tensor.
    pub fn new(info: &'a TensorInfo, rows: usize, memory: &'a [u8]) -> Self {
        let (memory, memory_len) = (memory.as_ptr().cast_mut(), memory.len());
        Self { info, rows, memory, memory_len, is_written: false, borrow: PhantomData }
    }

    pub fn dtype(&self) -> DType {
        self.info.dtype
    }

    pub fn rank(&self) -> usize {
        1 + self.info.shape.inner.len()
    }

    pub fn count(&self) -> usize {
        self.rows * self.info.shape.row_len()
    }

    /// The size and the stride of the dimension that lies `back` before the innermost, as it is broadcast.
    pub fn axis(&self, back: usize) -> (usize, usize) {
        let Some(axis) = self.rank().checked_sub(back + 1) else { return (1, 0) };
        let len = if axis == 0 { self.rows } else { self.info.shape.inner[axis - 1] };
        (len, if len == 1 { 0 } else { self.info.strides[axis] })
    }

    /// The last `N` dimensions.
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|axis| self.axis(N - 1 - axis).0)
    }

    /// The strides of the last `N` dimensions, as it is broadcast.
    pub fn strides<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|axis| self.axis(N - 1 - axis).1)
    }

    /// The address of the first of `len` elements that lie `stride` apart. It panics unless all are in
    /// the memory.
    #[inline]
    pub fn run(&self, at: usize, stride: usize, len: usize) -> *mut u8 {
        let size = self.dtype().block_bytes();
        let first = self.info.offset.saturating_add(at);
        let end = first.saturating_add(stride.saturating_mul(len.saturating_sub(1))).saturating_add(1);
        assert!(len == 0 || end.saturating_mul(size) <= self.memory_len, "elements outside their memory");
        self.memory.wrapping_add(first.wrapping_mul(size))
    }

    /// The memory from a position on, unless the result is in it.
    pub fn bytes_from(&self, at: usize) -> Option<&'a [u8]> {
        // SAFETY: these are the parts of a shared slice.
        let memory =
            (!self.is_written).then(|| unsafe { std::slice::from_raw_parts(self.memory, self.memory_len) });
        Some(&memory?[self.dtype().bytes(self.info.offset + at)..])
    }

    pub fn bits(&self, at: usize) -> u32 {
        let element = self.run(at, 0, 1);
        // SAFETY: `run` checked that the element is in the memory.
        unsafe {
            match self.dtype().block_bytes() {
                2 => element.cast::<u16>().read_unaligned().into(),
                _ => element.cast::<u32>().read_unaligned(),
            }
        }
    }

    pub fn value(&self, at: usize) -> f64 {
        let bits = self.bits(at);
        match self.dtype() {
            DType::F16 => f16::from_bits(bits as u16).to_f64(),
            DType::BF16 => bf16::from_bits(bits as u16).to_f64(),
            DType::U32 => bits.into(),
            _ => f32::from_bits(bits).into(),
        }
    }
}

impl<'a> Target<'a> {
    /// # Safety
    /// No two indices of `info` may name one element.
    pub unsafe fn new(info: &'a TensorInfo, rows: usize, memory: &'a mut [u8]) -> Self {
        let (memory_len, memory) = (memory.len(), memory.as_mut_ptr());
        Self(Array { info, rows, memory, memory_len, is_written: true, borrow: PhantomData })
    }

    /// # Safety
    /// No other thread may be using this element.
    pub unsafe fn set_bits(&self, at: usize, bits: u32) {
        let element = self.run(at, 0, 1);
        // SAFETY: `run` checked that the element is in the memory, and the caller has it alone.
        unsafe {
            match self.dtype().block_bytes() {
                2 => element.cast::<u16>().write_unaligned(bits as u16),
                _ => element.cast::<u32>().write_unaligned(bits),
            }
        }
    }
}

impl<'a> std::ops::Deref for Target<'a> {
    type Target = Array<'a>;

    fn deref(&self) -> &Array<'a> {
        &self.0
    }
}

/// Dense rows that lie `stride` apart.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub width: usize,
}

impl<'a> Strided<'a> {
    pub fn new(values: &'a [f32], stride: usize, width: usize) -> Self {
        Self { values, stride, width }
    }

    /// What lies from this row and column on.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { values: &self.values[row * self.stride + column..], width: self.width - column, ..self }
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.width]
    }
}
