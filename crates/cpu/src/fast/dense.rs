//! F32 activations times an F32, F16 or BF16 weight, which is read where it lies.
//!
//! The kernel is the dot products of a few rows with a few tokens, widening the rows as it goes. A
//! token's result does not depend on the others in its step, nor on the number of threads.

use std::array::from_fn;
use std::ops::Range;

use pewter_graph::{DType, Weight, blocks};

use crate::pool::{Disjoint, Pool};
use crate::program::Strided;
use crate::simd::{CACHE_LINE, MAX_LANES, Simd};

/// Rows whose sums for [`Simd::DENSE_TOKENS`] tokens fill the registers.
const ROWS: usize = 4;
/// Columns of those tokens that stay in the first-level cache while rows pass.
const CACHED_COLUMNS: usize = 1024;
/// Rows of those columns that stay in the second-level cache while tokens pass.
const CACHED_ROWS: usize = 64;
/// Rows that are handed to a thread at a time: a cache line of results.
const GRAIN: usize = 16;

trait Element {
    const DTYPE: DType;

    fn widen<S: Simd>(s: S, vector: &[u8]) -> S::Floats;
}

struct F32;
struct F16;
struct Bf16;

impl Element for F32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn widen<S: Simd>(s: S, vector: &[u8]) -> S::Floats {
        s.reinterpret(s.load_words(vector))
    }
}

impl Element for F16 {
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    fn widen<S: Simd>(s: S, vector: &[u8]) -> S::Floats {
        s.load_f16(vector)
    }
}

impl Element for Bf16 {
    const DTYPE: DType = DType::BF16;

    #[inline(always)]
    fn widen<S: Simd>(s: S, vector: &[u8]) -> S::Floats {
        s.reinterpret(s.shift_left(s.load_u16(vector), 16))
    }
}

struct Matmul<'a> {
    x: Strided<'a>,
    tokens: usize,
    weight: &'a [u8],
    rows: usize,
    bias: Option<&'a [f32]>,
    out: Disjoint<'a, f32>,
}

pub fn multiply<S: Simd>(
    simd: S,
    pool: &Pool,
    x: Strided<'_>,
    weight: &Weight,
    bias: Option<&[f32]>,
    out: &mut [f32],
) {
    let kernel = match weight.dtype() {
        DType::F32 => Matmul::compute::<S, F32>,
        DType::F16 => Matmul::compute::<S, F16>,
        DType::BF16 => Matmul::compute::<S, Bf16>,
        dtype => unreachable!("{dtype} is not a dense weight"),
    };
    let (rows, tokens) = (weight.rows(), out.len() / weight.rows());
    let matmul = Matmul { x, tokens, weight: weight.bytes(), rows, bias, out: Disjoint::new(out) };
    // SAFETY: the pool's ranges are disjoint.
    pool.run(rows, GRAIN, &|range, _| unsafe { kernel(&matmul, simd, range) });
}

/// `count` dense vectors that begin `stride` bytes apart.
pub struct Vectors<'a> {
    pub dtype: DType,
    pub bytes: &'a [u8],
    pub stride: usize,
    pub count: usize,
}

/// Adds the dot product of row `t` of `x` and vector `r` of `b` to `out[t * stride + r]`, on this thread.
pub fn add_dots<S: Simd>(
    simd: S,
    tokens: usize,
    x: Strided<'_>,
    b: Vectors<'_>,
    out: &mut [f32],
    stride: usize,
) {
    fn typed<S: Simd, E: Element>(
        simd: S,
        tokens: usize,
        x: Strided<'_>,
        b: Vectors<'_>,
        out: &mut [f32],
        stride: usize,
    ) {
        let mut rows = out.chunks_mut(stride);
        let out = |_| &mut rows.next().expect("there is a row for each token")[..b.count];
        add_tokens::<S, E>(simd, b.bytes, b.stride, tokens, |token| x.row(token), out);
    }
    let kernel = match b.dtype {
        DType::F16 => typed::<S, F16>,
        DType::BF16 => typed::<S, Bf16>,
        _ => typed::<S, F32>,
    };
    kernel(simd, tokens, x, b, out, stride);
}

fn pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

impl Matmul<'_> {
    /// # Safety
    /// No other thread may be computing any of these `rows` of the weight.
    unsafe fn compute<S: Simd, E: Element>(&self, simd: S, rows: Range<usize>) {
        // When one pass serves all tokens, the weight is read in order.
        for rows in pieces(rows, if self.tokens <= S::DENSE_TOKENS { ROWS } else { CACHED_ROWS }) {
            // SAFETY: the caller has these rows' results alone, and each token's are taken once at a time.
            let out = |token: usize| unsafe {
                self.out.slice(token * self.rows + rows.start..token * self.rows + rows.end)
            };
            for token in 0..self.tokens {
                match self.bias {
                    Some(bias) => out(token).copy_from_slice(&bias[rows.clone()]),
                    None => out(token).fill(0.0),
                }
            }
            for columns in pieces(0..self.x.width, CACHED_COLUMNS) {
                let x = |token: usize| &self.x.row(token)[columns.clone()];
                let weight = &self.weight[E::DTYPE.bytes(rows.start * self.x.width + columns.start)..];
                add_tokens::<S, E>(simd, weight, E::DTYPE.bytes(self.x.width), self.tokens, x, out);
            }
        }
    }
}

/// As [`add`], for any number of tokens. It calls `out` for each of them in order.
fn add_tokens<'a, S: Simd, E: Element>(
    s: S,
    weight: &[u8],
    stride: usize,
    count: usize,
    x: impl Fn(usize) -> &'a [f32],
    mut out: impl FnMut(usize) -> &'a mut [f32],
) {
    for tokens in pieces(0..count, S::DENSE_TOKENS) {
        let (x, mut out) = (|at| x(tokens.start + at), |at| out(tokens.start + at));
        let out = &mut out;
        match tokens.len() {
            1 => add::<S, E, 1>(s, weight, stride, from_fn(x), from_fn(out)),
            2 => add::<S, E, 2>(s, weight, stride, from_fn(x), from_fn(out)),
            3 => add::<S, E, 3>(s, weight, stride, from_fn(x), from_fn(out)),
            more => {
                if const { S::DENSE_TOKENS > 3 } {
                    match more {
                        4 => add::<S, E, 4>(s, weight, stride, from_fn(x), from_fn(out)),
                        5 => add::<S, E, 5>(s, weight, stride, from_fn(x), from_fn(out)),
                        _ => add::<S, E, 6>(s, weight, stride, from_fn(x), from_fn(out)),
                    }
                }
            }
        }
    }
}

/// Adds to `out[t][r]` the dot product of `x[t]` and the row at `r * stride` in `weight`.
fn add<S: Simd, E: Element, const T: usize>(
    s: S,
    weight: &[u8],
    stride: usize,
    x: [&[f32]; T],
    mut out: [&mut [f32]; T],
) {
    let (rows, columns) = (out[0].len(), x[0].len());
    let whole = columns / S::LANES * S::LANES;
    s.enter(
        #[inline(always)]
        || {
            for first in (0..rows).step_by(ROWS) {
                let mut group = [weight; ROWS];
                for (row, bytes) in group.iter_mut().enumerate() {
                    // Past the last row, that one is computed again.
                    *bytes = &weight[(first + row).min(rows - 1) * stride..][..E::DTYPE.bytes(whole)];
                }
                let sums = dots::<S, E, T>(s, group, x, ROWS * stride);
                for (out, sums) in out.iter_mut().zip(sums) {
                    out[first..].iter_mut().zip(sums).for_each(|(out, sum)| *out += sum);
                }
            }
        },
    );
    if whole < columns {
        add_rest(E::DTYPE, weight, stride, whole..columns, &x, &mut out);
    }
}

/// As [`add`], for `columns` that do not fill a vector.
fn add_rest(
    dtype: DType,
    weight: &[u8],
    stride: usize,
    columns: Range<usize>,
    x: &[&[f32]],
    out: &mut [&mut [f32]],
) {
    let mut rest = [0.0; MAX_LANES];
    let rest = &mut rest[..columns.len()];
    for row in 0..out[0].len() {
        blocks::decode(
            dtype,
            &weight[row * stride..][dtype.bytes(columns.start)..dtype.bytes(columns.end)],
            rest,
        );
        for (out, x) in out.iter_mut().zip(x) {
            out[row] += rest.iter().zip(&x[columns.start..]).map(|(a, b)| a * b).sum::<f32>();
        }
    }
}

/// The rows hold whole vectors. The next rows to be read lie `ahead` bytes on.
#[inline(always)]
fn dots<S: Simd, E: Element, const T: usize>(
    s: S,
    rows: [&[u8]; ROWS],
    x: [&[f32]; T],
    ahead: usize,
) -> [[f32; ROWS]; T] {
    let vector_bytes = const { S::LANES * E::DTYPE.block_bytes() };
    let len = x[0].len() / S::LANES;
    assert!(rows.iter().all(|row| len * vector_bytes <= row.len()));
    assert!(x.iter().all(|x| len * S::LANES <= x.len()));
    let mut sums = [[s.splat(0.0); ROWS]; T];
    let mut next = rows[0].as_ptr().wrapping_add(ahead);
    let (stride, mut turn) = (ahead / ROWS, 0);
    for i in 0..len {
        // The rows take turns, so that each of their cache lines is asked for about once.
        let lines = const { (ROWS * S::LANES * E::DTYPE.block_bytes()).div_ceil(CACHE_LINE) };
        for line in 0..lines {
            s.prefetch(next.wrapping_add(turn + line * stride));
        }
        turn = if turn + lines * stride < ahead { turn + lines * stride } else { 0 };
        next = next.wrapping_add(vector_bytes);
        let mut loaded = [s.splat(0.0); T];
        for token in 0..T {
            // SAFETY: each token was found to have `len` vectors.
            loaded[token] =
                s.load(unsafe { x[token].get_unchecked(i * S::LANES..).get_unchecked(..S::LANES) });
        }
        for row in 0..ROWS {
            // SAFETY: so was each row.
            let weight = E::widen(s, unsafe {
                rows[row].get_unchecked(i * vector_bytes..).get_unchecked(..vector_bytes)
            });
            for token in 0..T {
                sums[token][row] = s.mul_add(weight, loaded[token], sums[token][row]);
            }
        }
    }
    let mut totals = [[0.0; ROWS]; T];
    for token in 0..T {
        for row in 0..ROWS {
            totals[token][row] = s.sum(sums[token][row]);
        }
    }
    totals
}
