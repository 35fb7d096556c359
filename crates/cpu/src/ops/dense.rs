//! F32 activations times an F32, F16 or BF16 weight, which is read where it lies.
//!
//! The kernel is the dot products of a few rows with a few tokens, widening the rows as it goes. A
//! token's result does not depend on the others in its step, nor on the number of threads.

use std::array::from_fn;
use std::ops::Range;

use pewter_graph::{DType, Weight, blocks};

use super::pieces;
use crate::array::Strided;
use crate::pool::{Disjoint, Pool};
use crate::simd::{CACHE_LINE, MAX_LANES, Simd, enter};

/// Rows whose sums for [`Simd::DENSE_TOKENS`] tokens fill the registers.
const ROWS: usize = 4;
/// Columns of those tokens that stay in the first-level cache while rows pass.
const CACHED_COLUMNS: usize = 1024;
/// Rows of those columns that stay in the second-level cache while tokens pass.
const CACHED_ROWS: usize = 64;
/// Rows that are handed to a thread at a time: a cache line of results.
const GRAIN: usize = 16;

/// `count` dense vectors that begin `stride` bytes apart.
#[derive(Clone, Copy)]
pub struct Vectors<'a> {
    pub dtype: DType,
    pub bytes: &'a [u8],
    pub stride: usize,
    pub count: usize,
}

pub fn multiply<S: Simd>(
    s: S,
    pool: &Pool,
    x: Strided,
    weight: &Weight,
    bias: Option<&[f32]>,
    out: &mut [f32],
) {
    let (dtype, bytes, stride, width) = (weight.dtype(), weight.bytes(), weight.row_bytes(), weight.rows());
    let (tokens, out) = (out.len() / width, Disjoint::new(out));
    pool.run(width, GRAIN, &|range, _| {
        // When one pass serves all tokens, the weight is read in order.
        for rows in pieces(range, if tokens <= S::DENSE_TOKENS { ROWS } else { CACHED_ROWS }) {
            // SAFETY: the pool's ranges are disjoint, and each token's results are taken once at a time.
            let out =
                |token: usize| unsafe { out.slice(token * width + rows.start..token * width + rows.end) };
            for token in 0..tokens {
                match bias {
                    Some(bias) => out(token).copy_from_slice(&bias[rows.clone()]),
                    None => out(token).fill(0.0),
                }
            }
            for columns in pieces(0..x.width, CACHED_COLUMNS) {
                let bytes = &bytes[rows.start * stride + columns.start * dtype.block_bytes()..];
                let x = Strided { width: columns.len(), ..x.from(0, columns.start) };
                add_dots(s, tokens, x, Vectors { dtype, bytes, stride, count: rows.len() }, out);
            }
        }
    });
}

/// Adds the dot product of row `t` of `x` and vector `r` of `b` to `out(t)[r]`. It calls `out` for each token in order.
pub fn add_dots<'a, S: Simd>(
    s: S,
    tokens: usize,
    x: Strided,
    b: Vectors,
    out: impl FnMut(usize) -> &'a mut [f32],
) {
    match b.dtype {
        DType::F32 => add_tokens::<S, 0>(s, tokens, x, b, out),
        DType::F16 => add_tokens::<S, 1>(s, tokens, x, b, out),
        DType::BF16 => add_tokens::<S, 2>(s, tokens, x, b, out),
        dtype => unreachable!("{dtype} is not a dense type"),
    }
}

/// Here and below, `TYPE` is the place of the weight's type in [`DType::DENSE`].
fn add_tokens<'a, S: Simd, const TYPE: usize>(
    s: S,
    count: usize,
    x: Strided,
    b: Vectors,
    mut out: impl FnMut(usize) -> &'a mut [f32],
) {
    for tokens in pieces(0..count, S::DENSE_TOKENS) {
        let (x, mut out) = (|at| x.row(tokens.start + at), |at| out(tokens.start + at));
        let out = &mut out;
        match tokens.len() {
            1 => add::<S, TYPE, 1>(s, b, from_fn(x), from_fn(out)),
            2 => add::<S, TYPE, 2>(s, b, from_fn(x), from_fn(out)),
            3 => add::<S, TYPE, 3>(s, b, from_fn(x), from_fn(out)),
            more => {
                if const { S::DENSE_TOKENS > 3 } {
                    match more {
                        4 => add::<S, TYPE, 4>(s, b, from_fn(x), from_fn(out)),
                        5 => add::<S, TYPE, 5>(s, b, from_fn(x), from_fn(out)),
                        _ => add::<S, TYPE, 6>(s, b, from_fn(x), from_fn(out)),
                    }
                }
            }
        }
    }
}

/// [`add_dots`] for `T` tokens.
fn add<S: Simd, const TYPE: usize, const T: usize>(
    s: S,
    b: Vectors,
    x: [&[f32]; T],
    mut out: [&mut [f32]; T],
) {
    let Vectors { bytes: weight, stride, .. } = b;
    let (rows, columns) = (out[0].len(), x[0].len());
    let whole = columns / S::LANES * S::LANES;
    enter!(s, {
        for first in (0..rows).step_by(ROWS) {
            let mut group = [weight; ROWS];
            for (row, bytes) in group.iter_mut().enumerate() {
                // Past the last row, that one is computed again.
                *bytes = &weight[(first + row).min(rows - 1) * stride..]
                    [..whole * const { DType::DENSE[TYPE].block_bytes() }];
            }
            let sums = dots::<S, TYPE, T>(s, group, x, ROWS * stride);
            for (out, sums) in out.iter_mut().zip(sums) {
                out[first..].iter_mut().zip(sums).for_each(|(out, sum)| *out += sum);
            }
        }
    });
    if whole < columns {
        add_rest(b, whole..columns, &x, &mut out);
    }
}

/// As [`add`], for `columns` that do not fill a vector.
fn add_rest(b: Vectors, columns: Range<usize>, x: &[&[f32]], out: &mut [&mut [f32]]) {
    let mut rest = [0.0; MAX_LANES];
    let rest = &mut rest[..columns.len()];
    for row in 0..out[0].len() {
        let bytes = &b.bytes[row * b.stride..][b.dtype.bytes(columns.start)..b.dtype.bytes(columns.end)];
        blocks::decode(b.dtype, bytes, rest);
        for (out, x) in out.iter_mut().zip(x) {
            out[row] += rest.iter().zip(&x[columns.start..]).map(|(a, b)| a * b).sum::<f32>();
        }
    }
}

/// The rows hold whole vectors. The next rows to be read lie `ahead` bytes on.
#[inline(always)]
fn dots<S: Simd, const TYPE: usize, const T: usize>(
    s: S,
    rows: [&[u8]; ROWS],
    x: [&[f32]; T],
    ahead: usize,
) -> [[f32; ROWS]; T] {
    let vector_bytes = const { S::LANES * DType::DENSE[TYPE].block_bytes() };
    let len = x[0].len() / S::LANES;
    assert!(rows.iter().all(|row| len * vector_bytes <= row.len()));
    assert!(x.iter().all(|x| len * S::LANES <= x.len()));
    let mut sums = [[s.splat(0.0); ROWS]; T];
    let mut next = rows[0].as_ptr().wrapping_add(ahead);
    let (stride, mut turn) = (ahead / ROWS, 0);
    for i in 0..len {
        // The rows take turns, so that each of their cache lines is asked for about once.
        let lines = const { (ROWS * S::LANES * DType::DENSE[TYPE].block_bytes()).div_ceil(CACHE_LINE) };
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
            let bytes = unsafe { rows[row].get_unchecked(i * vector_bytes..).get_unchecked(..vector_bytes) };
            let weight = match const { DType::DENSE[TYPE] } {
                DType::F32 => s.reinterpret(s.load_words(bytes)),
                DType::F16 => s.load_f16(bytes),
                _ => s.reinterpret(s.shift_left(s.load_u16(bytes), 16)),
            };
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
