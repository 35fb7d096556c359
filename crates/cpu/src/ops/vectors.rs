//! All that the ops on any strides need of an instruction set, behind one dynamic call for each row or block.

use pewter_graph::{Activation, DType, Function, RopePairs};

use super::{dense, rope};
use crate::array::Strided;
use crate::math::{self, exp, fold, larger};
use crate::simd::{CACHE_LINE, LANES, Narrow, enter};

/// The block of results that stays in registers.
pub const TILE_ROWS: usize = 6;
pub const TILE_COLUMNS: usize = 2 * LANES;

/// Rows of f32 that lie `stride` apart, to be written.
pub struct Rows<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
}

pub trait Vectors: Send + Sync {
    /// Hints that `len` bytes from `start`, which need not be valid, will be read soon.
    fn fetch(&self, start: *const u8, len: usize);

    fn widen(&self, dtype: DType, bytes: &[u8], out: &mut [f32]);

    /// Rounds to the nearest, and to even on a tie.
    fn narrow(&self, dtype: DType, values: &[f32], out: &mut [u8]);

    /// Writes element `i` of each of [`LANES`] `runs` to row `i` of `out`.
    fn transpose(&self, runs: Strided<'_>, out: Rows<'_>);

    /// Replaces `a` by the function of it, and of those of `b` and `c` that the function takes.
    fn apply(&self, function: Function, a: &mut [f32], b: &[f32], c: &[f32]);

    fn scale(&self, values: &mut [f32], factor: f32) {
        self.apply(Function::Scale(factor), values, &[], &[]);
    }

    /// The sum of each value less `pivot`, and that of their squares.
    fn sums(&self, values: &[f32], pivot: f64) -> [f64; 2];

    /// Replaces each `x` by `(x - mean) * factor + shift`.
    fn standardise(&self, values: &mut [f32], mean: f64, factor: f32, shift: f32);

    /// Raises `top` to the largest of `values`, replaces each `x` by `exp(x - top)` and returns their sum.
    fn weigh(&self, values: &mut [f32], top: &mut f32) -> f32;

    fn turn(&self, pairs: RopePairs, values: &mut [f32], cos: &[f32], sin: &[f32]);

    /// Adds `a · b` to `rows` rows of `out`. The width of `b` is a multiple of [`TILE_COLUMNS`].
    fn add_product(&self, rows: usize, a: Strided<'_>, b: Strided<'_>, out: Rows<'_>);

    /// Adds to `rows` rows of `out` the dot products of those of `a` with the vectors of `b`.
    fn add_dots(&self, rows: usize, a: Strided<'_>, b: dense::Vectors<'_>, out: Rows<'_>);
}

impl<S: Narrow> Vectors for S {
    fn fetch(&self, start: *const u8, len: usize) {
        (0..len.div_ceil(CACHE_LINE)).for_each(|line| self.prefetch(start.wrapping_add(line * CACHE_LINE)));
    }

    fn widen(&self, dtype: DType, bytes: &[u8], out: &mut [f32]) {
        let (s, halves) = (*self, bytes.as_chunks::<2>().0);
        match dtype {
            DType::F16 => enter!(s, {
                let ((whole, rest), (out, out_rest)) =
                    (bytes.as_chunks::<{ 2 * LANES }>(), out.as_chunks_mut());
                for (out, bytes) in out.iter_mut().zip(whole) {
                    *out = s.to_array(s.load_f16(bytes));
                }
                if !rest.is_empty() {
                    let mut last = [0; 2 * LANES];
                    last[..rest.len()].copy_from_slice(rest);
                    out_rest.copy_from_slice(&s.to_array(s.load_f16(&last))[..rest.len() / 2]);
                }
            }),
            DType::BF16 => enter!(s, {
                for (out, &half) in out.iter_mut().zip(halves) {
                    *out = f32::from_bits(u32::from(u16::from_le_bytes(half)) << 16);
                }
            }),
            _ => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
        }
    }

    fn narrow(&self, dtype: DType, values: &[f32], out: &mut [u8]) {
        let s = *self;
        match dtype {
            DType::F16 => enter!(s, {
                let ((whole, rest), (out, out_rest)) = (values.as_chunks::<LANES>(), out.as_chunks_mut());
                for (out, values) in out.iter_mut().zip(whole) {
                    *out = s.to_f16(s.load(values));
                }
                if !rest.is_empty() {
                    let mut last = [0.0; LANES];
                    last[..rest.len()].copy_from_slice(rest);
                    out_rest.copy_from_slice(&s.to_f16(s.load(&last))[..2 * rest.len()]);
                }
            }),
            DType::BF16 => enter!(s, {
                for (out, value) in out.as_chunks_mut().0.iter_mut().zip(values) {
                    let bits = value.to_bits();
                    // Rounding could carry a NaN into an infinity.
                    let rounded = if value.is_nan() {
                        bits | 1 << 22
                    } else {
                        bits.wrapping_add(0x7fff + (bits >> 16 & 1))
                    };
                    *out = ((rounded >> 16) as u16).to_le_bytes();
                }
            }),
            _ => out.copy_from_slice(bytemuck::cast_slice(values)),
        }
    }

    fn transpose(&self, runs: Strided<'_>, out: Rows<'_>) {
        let s = *self;
        enter!(s, {
            let runs: [&[f32]; LANES] = std::array::from_fn(|run| runs.row(run));
            let whole = runs[0].len() / LANES;
            for block in 0..whole {
                let mut square = [s.splat(0.0); LANES];
                for run in 0..LANES {
                    square[run] = s.load(&runs[run].as_chunks::<LANES>().0[block]);
                }
                for (row, vector) in (block * LANES..).zip(s.transpose(square)) {
                    out.values[row * out.stride..][..LANES].copy_from_slice(&s.to_array(vector));
                }
            }
            for row in whole * LANES..runs[0].len() {
                out.values[row * out.stride..][..LANES].copy_from_slice(&runs.map(|run| run[row]));
            }
        });
    }

    fn apply(&self, function: Function, a: &mut [f32], b: &[f32], c: &[f32]) {
        enter!(*self, {
            match function.activation() {
                None => {}
                Some(Activation::Silu) => a.iter_mut().for_each(|a| *a *= math::sigmoid(*a)),
                Some(Activation::Gelu) => {
                    for a in a.iter_mut() {
                        *a *= math::normal_below(*a);
                    }
                }
                Some(Activation::GeluTanh) => {
                    for a in a.iter_mut() {
                        *a *= math::rough_normal_below(*a);
                    }
                }
                Some(Activation::Sigmoid) => a.iter_mut().for_each(|a| *a = math::sigmoid(*a)),
                Some(Activation::Tanh) => {
                    for a in a.iter_mut() {
                        *a = math::tanh(*a);
                    }
                }
                Some(Activation::ReluSquared) => {
                    a.iter_mut().for_each(|a| *a = if *a < 0.0 { 0.0 } else { *a * *a })
                }
                Some(Activation::LeakyRelu(slope)) => {
                    a.iter_mut().for_each(|a| *a = if *a < 0.0 { slope * *a } else { *a });
                }
            }
            let pairs = a.iter_mut().zip(b);
            match function {
                Function::Copy | Function::Activate(_) => {}
                Function::Scale(amount) => a.iter_mut().for_each(|a| *a *= amount),
                Function::Mul | Function::Gate(_) => pairs.for_each(|(a, b)| *a *= b),
                Function::Add => pairs.for_each(|(a, b)| *a += b),
                Function::AddScaled(amount) => pairs.for_each(|(a, b)| *a += amount * b),
                Function::AddProduct => pairs.zip(c).for_each(|((a, b), c)| *a += b * c),
                Function::Rsqrt(amount) => a.iter_mut().for_each(|a| *a = (a.abs() + amount).sqrt().recip()),
                Function::Clamp => pairs.zip(c).for_each(|((a, &low), &high)| {
                    let raised = math::larger(*a, low);
                    *a = if raised > high { high } else { raised };
                }),
            }
        });
    }

    fn sums(&self, values: &[f32], pivot: f64) -> [f64; 2] {
        enter!(*self, {
            let (whole, rest) = values.as_chunks::<16>();
            let mut lanes = [[0.0; 16]; 2];
            for chunk in whole {
                for lane in 0..16 {
                    let distance = f64::from(chunk[lane]) - pivot;
                    lanes[0][lane] += distance;
                    lanes[1][lane] += distance * distance;
                }
            }
            // As in `fold`, this keeps the loop above in whole vectors.
            let sums = std::hint::black_box(lanes).map(|lanes| lanes.iter().sum());
            let distances = rest.iter().map(|&value| f64::from(value) - pivot);
            distances.fold(sums, |[sum, squares], distance| [sum + distance, squares + distance * distance])
        })
    }

    fn standardise(&self, values: &mut [f32], mean: f64, factor: f32, shift: f32) {
        // What an f32 loses of a large mean may be much of the spread about it.
        let (high, low) = (mean as f32, (mean - f64::from(mean as f32)) as f32);
        enter!(*self, { values.iter_mut().for_each(|x| *x = (*x - high - low) * factor + shift) });
    }

    fn weigh(&self, values: &mut [f32], top: &mut f32) -> f32 {
        enter!(*self, {
            let largest = fold(values, *top, |value| value, larger);
            for value in values.iter_mut() {
                *value = exp(*value - largest);
            }
            *top = largest;
            fold(values, 0.0, |weight| weight, |a, b| a + b)
        })
    }

    fn turn(&self, pairs: RopePairs, values: &mut [f32], cos: &[f32], sin: &[f32]) {
        enter!(*self, { rope::turn(pairs, values, cos, sin) });
    }

    fn add_product(&self, rows: usize, a: Strided<'_>, b: Strided<'_>, out: Rows<'_>) {
        let step = S::TILE_VECTORS * LANES;
        for column in (0..b.width).step_by(step) {
            for row in (0..rows).step_by(TILE_ROWS) {
                let tile = match rows - row {
                    1 => add_tile::<S, 1>,
                    2 => add_tile::<S, 2>,
                    3 | 4 => add_tile::<S, 4>,
                    _ => add_tile::<S, TILE_ROWS>,
                };
                let out = Rows { values: &mut out.values[row * out.stride + column..], stride: out.stride };
                tile(*self, rows - row, a.from(row, 0), b.from(0, column), out);
            }
        }
    }

    fn add_dots(&self, rows: usize, a: Strided<'_>, b: dense::Vectors<'_>, out: Rows<'_>) {
        let mut results = out.values.chunks_mut(out.stride);
        dense::add_dots(*self, rows, a, b, |_| {
            &mut results.next().expect("each row has a result")[..b.count]
        });
    }
}

/// Adds the first [`Narrow::TILE_VECTORS`] vectors of up to `ROWS` rows of `a · b` to `out`.
fn add_tile<S: Narrow, const ROWS: usize>(s: S, rows: usize, a: Strided<'_>, b: Strided<'_>, out: Rows<'_>) {
    enter!(s, {
        let depth = a.width;
        let mut factors = [&[][..]; ROWS];
        for row in 0..ROWS {
            // Past the last row, that one is computed again.
            factors[row] = &a.row(row.min(rows - 1))[..depth];
            s.prefetch(out.values.as_ptr().wrapping_add(row * out.stride).cast());
        }
        let Strided { values, stride, .. } = b;
        assert!(depth > 0 && (depth - 1) * stride + S::TILE_VECTORS * LANES <= values.len());
        let mut sums = [[s.splat(0.0); 2]; ROWS];
        for term in 0..depth {
            let mut loaded = [s.splat(0.0); 2];
            for vector in 0..S::TILE_VECTORS {
                // SAFETY: the last term's vectors were found to lie within `values`.
                loaded[vector] = s.load(unsafe {
                    &*values.as_ptr().add(term * stride + vector * LANES).cast::<[f32; LANES]>()
                });
            }
            for row in 0..ROWS {
                let factor = s.splat(factors[row][term]);
                for vector in 0..S::TILE_VECTORS {
                    sums[row][vector] = s.mul_add(factor, loaded[vector], sums[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            if row < rows {
                let out =
                    out.values[row * out.stride..][..S::TILE_VECTORS * LANES].as_chunks_mut::<LANES>().0;
                for vector in 0..S::TILE_VECTORS {
                    out[vector] =
                        s.to_array(s.mul_add(s.splat(1.0), sums[row][vector], s.load(&out[vector])));
                }
            }
        }
    });
}
