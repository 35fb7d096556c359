//! Ops that treat each row by itself. They are plain loops, which the compiler vectorises.

use crate::math::{fold, sigmoid};
use crate::pool::Pool;
use crate::program::Strided;
use crate::simd::Simd;

/// Fewer elements than this are not worth handing to another thread.
pub const GRAIN: usize = 8192;

#[derive(Clone, Copy)]
pub struct EachRow<'a, S> {
    pub simd: S,
    pub pool: &'a Pool,
    pub width: usize,
}

impl<S: Simd> EachRow<'_, S> {
    /// Calls `kernel`, a closure marked `#[inline(always)]`, with each row of `out` and its number.
    pub fn run(self, out: &mut [f32], kernel: impl Fn(usize, &mut [f32]) + Sync) {
        self.pool.run_on_rows(out, self.width, GRAIN.div_ceil(self.width), |first, rows| {
            self.simd.enter(
                #[inline(always)]
                || {
                    for (row, out) in rows.chunks_exact_mut(self.width).enumerate() {
                        kernel(first + row, out);
                    }
                },
            );
        });
    }

    pub fn select(self, x: Strided<'_>, rows: &[u32], out: &mut [f32]) {
        self.run(out, |row, out| out.copy_from_slice(x.row(rows[row] as usize)));
    }

    pub fn rms_norm(self, x: Strided<'_>, weight: &[f32], eps: f32, out: &mut [f32]) {
        let len = weight.len();
        self.run(
            out,
            #[inline(always)]
            |row, out| {
                for (x, out) in x.row(row).chunks_exact(len).zip(out.chunks_exact_mut(len)) {
                    let squares = fold(x, 0.0, |x| x * x, |a, b| a + b);
                    let scale = 1.0 / (squares / len as f32 + eps).sqrt();
                    for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                        *out = x * scale * weight;
                    }
                }
            },
        );
    }

    pub fn gated_silu(self, gate: Strided<'_>, up: Strided<'_>, out: &mut [f32]) {
        self.pairwise(gate, up, out, |gate, up| gate * sigmoid(gate) * up);
    }

    pub fn pairwise(
        self,
        a: Strided<'_>,
        b: Strided<'_>,
        out: &mut [f32],
        combine: impl Fn(f32, f32) -> f32 + Sync,
    ) {
        self.run(
            out,
            #[inline(always)]
            |row, out| {
                for ((out, &a), &b) in out.iter_mut().zip(a.row(row)).zip(b.row(row)) {
                    *out = combine(a, b);
                }
            },
        );
    }
}
