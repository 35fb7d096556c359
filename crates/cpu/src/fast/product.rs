//! The small matrix product that attention uses for scores and for values.

use std::ops::Range;

use half::f16;

use crate::simd::{CACHE_LINE, LANES, Simd};

/// `a[.., terms] · b[terms, columns]`, where rows of `a` are `depth` long and those of `b` `width`.
pub struct Product<'a> {
    pub a: &'a [f32],
    pub b: &'a [f16],
    /// What will be `b` in the next product. It is fetched meanwhile.
    pub next: &'a [f16],
    pub depth: usize,
    pub terms: Range<usize>,
    pub width: usize,
    /// Whole vectors.
    pub columns: Range<usize>,
}

impl Product<'_> {
    pub fn add_to<S: Simd>(&self, simd: S, out: &mut [f32]) {
        for (a, out) in self.a.chunks(6 * self.depth).zip(out.chunks_mut(6 * self.width)) {
            match a.len() / self.depth {
                1 => self.add_rows::<S, 1, 8>(simd, a, out),
                2 => self.add_rows::<S, 2, 4>(simd, a, out),
                3 => self.add_rows::<S, 3, 2>(simd, a, out),
                4 => self.add_rows::<S, 4, 2>(simd, a, out),
                5 => self.add_rows::<S, 5, 2>(simd, a, out),
                _ => self.add_rows::<S, 6, 2>(simd, a, out),
            }
        }
    }

    fn add_rows<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        a: &[f32],
        out: &mut [f32],
    ) {
        simd.enter(
            #[inline(always)]
            || {
                let mut column = self.columns.start;
                while column + VECTORS * LANES <= self.columns.end {
                    self.add_block::<S, ROWS, VECTORS>(simd, a, column, out);
                    column += VECTORS * LANES;
                }
                for column in (column..self.columns.end).step_by(LANES) {
                    self.add_block::<S, ROWS, 1>(simd, a, column, out);
                }
            },
        );
    }

    #[inline(always)]
    fn add_block<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        a: &[f32],
        column: usize,
        out: &mut [f32],
    ) {
        let terms = self.terms.len();
        let mut factors = [a; ROWS];
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            factors[row] = &a[row * self.depth + self.terms.start..][..terms];
            let out = out[row * self.width + column..][..VECTORS * LANES].as_chunks().0;
            for vector in 0..VECTORS {
                sums[row][vector] = s.load(&out[vector]);
            }
        }
        let mut rest = &self.b[self.terms.start * self.width..];
        let mut next = self.next[self.terms.start * self.width + column..].as_ptr();
        for term in 0..terms {
            for line in 0..size_of::<[[f16; LANES]; VECTORS]>().div_ceil(CACHE_LINE) {
                s.prefetch(next.wrapping_byte_add(line * CACHE_LINE).cast());
            }
            next = next.wrapping_add(self.width);
            let b;
            (b, rest) = rest.split_at(self.width);
            let b = bytemuck::cast_slice::<f16, u8>(&b[column..][..VECTORS * LANES]).as_chunks().0;
            let mut widened = [s.splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                widened[vector] = s.load_f16(&b[vector]);
            }
            for row in 0..ROWS {
                let factor = s.splat(factors[row][term]);
                for vector in 0..VECTORS {
                    sums[row][vector] = s.mul_add(factor, widened[vector], sums[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            let out = out[row * self.width + column..][..VECTORS * LANES].as_chunks_mut().0;
            for vector in 0..VECTORS {
                out[vector] = s.to_array(sums[row][vector]);
            }
        }
    }
}
