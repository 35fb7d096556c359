//! The small matrix product that attention uses for scores and for values.
//!
//! Each result adds its terms one by one and in order, however many rows are computed with it.

use std::ops::Range;

use pewter_graph::PAGE_TOKENS;

use super::cache::BLOCK_LEN;
use crate::simd::{CACHE_LINE, LANES, Simd};

/// How the keys or the values of a head lie in a page.
pub trait Stored {
    const ELEMENT_BYTES: usize;

    /// The vector whose bytes are at `elements`, which is that of `column` in row `term`.
    ///
    /// # Safety
    /// The vector and its steps must be readable.
    unsafe fn load<S: Simd>(s: S, elements: *const u8, steps: *const f32, at: [usize; 2]) -> S::Floats;
}

pub struct Halves;
pub struct KeyCodes;
pub struct ValueCodes;

impl Stored for Halves {
    const ELEMENT_BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, elements: *const u8, _: *const f32, _: [usize; 2]) -> S::Floats {
        // SAFETY: the caller's promise.
        s.load_f16(unsafe { &*elements.cast() })
    }
}

impl Stored for KeyCodes {
    const ELEMENT_BYTES: usize = 1;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, codes: *const u8, steps: *const f32, at: [usize; 2]) -> S::Floats {
        let step = at[0] / BLOCK_LEN * PAGE_TOKENS + at[1];
        // SAFETY: the caller's promise.
        unsafe { s.mul(s.load_i8(&*codes.cast()), s.load(&*steps.add(step).cast())) }
    }
}

impl Stored for ValueCodes {
    const ELEMENT_BYTES: usize = 1;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, codes: *const u8, steps: *const f32, at: [usize; 2]) -> S::Floats {
        let step = at[1] / BLOCK_LEN * PAGE_TOKENS + at[0];
        // SAFETY: the caller's promise.
        unsafe { s.mul(s.load_i8(&*codes.cast()), s.splat(*steps.add(step))) }
    }
}

/// `a[.., terms] · b[terms, columns]`, where rows of `a` are `depth` long and those of `b` `width`.
pub struct Product<'a> {
    pub a: &'a [f32],
    pub b: &'a [u8],
    /// What will be `b` in the next product. It is fetched meanwhile.
    pub next: &'a [u8],
    pub depth: usize,
    pub terms: Range<usize>,
    pub width: usize,
    /// Whole vectors.
    pub columns: Range<usize>,
}

/// Where the fetching of the next product's operand has got to, and the bytes that it moves for a vector.
struct Ahead {
    at: *const u8,
    pace: usize,
}

/// Rows that share each widening of `b`.
const ROWS: usize = 6;

impl Product<'_> {
    /// `steps` is room for those of `b`, if it is made of codes.
    pub fn add_to<S: Simd, B: Stored>(&self, s: S, steps: &mut [f32], out: &mut [f32]) {
        let len = self.depth * self.width;
        assert!(self.terms.end <= self.depth && self.columns.end <= self.width);
        assert!(self.columns.len().is_multiple_of(LANES) && len * B::ELEMENT_BYTES <= self.b.len());
        if B::ELEMENT_BYTES == 1 {
            self.widen_steps(s, &mut steps[..len / BLOCK_LEN]);
        }
        let passes = self.a.len().div_ceil(ROWS * self.depth);
        let ahead = &mut Ahead { at: self.next.as_ptr(), pace: (LANES * B::ELEMENT_BYTES).div_ceil(passes) };
        for (a, out) in self.a.chunks(ROWS * self.depth).zip(out.chunks_mut(ROWS * self.width)) {
            let add_rows = match a.len() / self.depth {
                1 => Self::add_rows::<S, B, 1, 8>,
                2 => Self::add_rows::<S, B, 2, 4>,
                3 => Self::add_rows::<S, B, 3, 2>,
                4 => Self::add_rows::<S, B, 4, 2>,
                5 => Self::add_rows::<S, B, 5, 2>,
                _ => Self::add_rows::<S, B, 6, 2>,
            };
            add_rows(self, s, a, steps, ahead, out);
        }
    }

    fn widen_steps<S: Simd>(&self, s: S, steps: &mut [f32]) {
        let [ours, next] = [self.b, self.next].map(|part| &part[self.depth * self.width..]);
        s.enter(
            #[inline(always)]
            || {
                next.chunks(CACHE_LINE).for_each(|line| s.prefetch(line.as_ptr()));
                for (steps, halves) in steps.as_chunks_mut().0.iter_mut().zip(ours.as_chunks().0) {
                    *steps = s.to_array(s.load_f16(halves));
                }
            },
        );
    }

    fn add_rows<S: Simd, B: Stored, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        a: &[f32],
        steps: &[f32],
        ahead: &mut Ahead,
        out: &mut [f32],
    ) {
        s.enter(
            #[inline(always)]
            || {
                let mut column = self.columns.start;
                while column + VECTORS * LANES <= self.columns.end {
                    self.add_block::<S, B, ROWS, VECTORS>(s, a, steps, column, ahead, out);
                    column += VECTORS * LANES;
                }
                for column in (column..self.columns.end).step_by(LANES) {
                    self.add_block::<S, B, ROWS, 1>(s, a, steps, column, ahead, out);
                }
            },
        );
    }

    #[inline(always)]
    fn add_block<S: Simd, B: Stored, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        a: &[f32],
        steps: &[f32],
        column: usize,
        ahead: &mut Ahead,
        out: &mut [f32],
    ) {
        let Range { start, end } = self.terms;
        let mut factors = [a; ROWS];
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            factors[row] = &a[row * self.depth..][..end];
            let out = out[row * self.width + column..][..VECTORS * LANES].as_chunks().0;
            for vector in 0..VECTORS {
                sums[row][vector] = s.load(&out[vector]);
            }
        }
        let (mut next, pace) = (ahead.at, VECTORS * ahead.pace);
        let (mut b, stride) = (self.b.as_ptr(), self.width * B::ELEMENT_BYTES);
        b = b.wrapping_add(start * stride + column * B::ELEMENT_BYTES);
        for term in start..end {
            for line in 0..(VECTORS * LANES * B::ELEMENT_BYTES).div_ceil(CACHE_LINE) {
                s.prefetch(next.wrapping_add(line * CACHE_LINE));
            }
            let mut widened = [s.splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                let elements = b.wrapping_add(vector * LANES * B::ELEMENT_BYTES);
                // SAFETY: `add_to` found that `b` and `steps` have these terms and columns.
                widened[vector] =
                    unsafe { B::load(s, elements, steps.as_ptr(), [term, column + vector * LANES]) };
            }
            (next, b) = (next.wrapping_add(pace), b.wrapping_add(stride));
            for row in 0..ROWS {
                let factor = s.splat(factors[row][term]);
                for vector in 0..VECTORS {
                    sums[row][vector] = s.mul_add(factor, widened[vector], sums[row][vector]);
                }
            }
        }
        ahead.at = next;
        for row in 0..ROWS {
            let out = out[row * self.width + column..][..VECTORS * LANES].as_chunks_mut().0;
            for vector in 0..VECTORS {
                out[vector] = s.to_array(sums[row][vector]);
            }
        }
    }
}
