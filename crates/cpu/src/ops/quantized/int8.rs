//! Activations as int8, the other operand of a quantised weight.

use bytemuck::{Pod, Zeroable};

use crate::array::Strided;
use crate::math::ROUNDER;
use crate::memory::LINE;
use crate::ops::GRAIN;
use crate::pool::Pool;
use crate::simd::{Simd, enter};

pub const BLOCK_LEN: usize = 32;
/// The most that [`Simd::TILE_TOKENS`] can be.
pub const MAX_TOKENS: usize = 64;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub codes: [[i8; 4]; BLOCK_LEN / 4],
    /// What a code of 1 stands for. It is not finite if any element is not.
    pub step: f32,
    /// For each of the weight's [`Form::runs`], what its [`Form::zero`] calls for.
    pub terms: [f32; 2],
}

/// What a type of weight needs to know of a block.
#[derive(Clone, Copy)]
pub struct Form {
    /// How many runs, 1 or 2, of a block's elements have a scale of their own.
    pub runs: usize,
    /// The code that stands for 0: a term is then [`ROUNDER`] less that code's dot product, which is where
    /// a sum starts. Without one the weight has offsets, and a term is the sum of the run's codes.
    pub zero: Option<i32>,
}

/// Fills `out` with tiles of [`Simd::TILE_TOKENS`] rows, the last perhaps fewer, each `[blocks, rows]`.
pub fn quantize<S: Simd>(simd: S, pool: &Pool, x: Strided<'_>, form: Form, out: &mut [Block]) {
    let blocks = x.width / BLOCK_LEN;
    let (tile_len, tokens) = (S::TILE_TOKENS * blocks, out.len() / blocks);
    let (whole, rest) = out.split_at_mut(tokens / S::TILE_TOKENS * tile_len);
    for (out, first_row, rows) in [
        (whole, 0, S::TILE_TOKENS),
        (rest, tokens / S::TILE_TOKENS * S::TILE_TOKENS, tokens % S::TILE_TOKENS),
    ] {
        if out.is_empty() {
            continue;
        }
        pool.run_on_rows(out, rows, GRAIN.div_ceil(rows * BLOCK_LEN), |mut first, mut out| {
            while !out.is_empty() {
                // A few blocks of each row in turn, so that both what is read and what is written stay cached.
                let (tile, block) = (first / blocks, first % blocks);
                let count = (blocks - block).min(out.len() / rows).min(8 * MAX_TOKENS / rows);
                let x = x.from(first_row + tile * S::TILE_TOKENS, block * BLOCK_LEN);
                let part;
                (part, out) = out.split_at_mut(count * rows);
                fill(simd, x, form, rows, part);
                first += count;
            }
        });
    }
}

/// `out` is `[blocks, rows]`.
fn fill<S: Simd>(simd: S, x: Strided<'_>, form: Form, rows: usize, out: &mut [Block]) {
    let blocks = out.len() / rows;
    enter!(simd, {
        for row in 0..rows {
            for (block, values) in x.row(row).as_chunks().0[..blocks].iter().enumerate() {
                for line in values.chunks(LINE) {
                    simd.prefetch(line.as_ptr().wrapping_add(x.stride).cast());
                }
                out[block * rows + row] = Block::new(simd, values, form);
            }
        }
    });
}

impl Block {
    #[inline(always)]
    fn new<S: Simd>(s: S, values: &[f32; BLOCK_LEN], form: Form) -> Self {
        // Compared as bits, a NaN is the largest.
        let largest =
            f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
        let inverse = 127.0 / largest;
        let inverse = if inverse.is_finite() { inverse } else { 0.0 };
        let (mut rounded, mut halves) = ([0.0; BLOCK_LEN], [s.splat(0.0); 2]);
        for vector in 0..BLOCK_LEN / S::LANES {
            let at = vector * S::LANES;
            let shifted = s.add(s.mul(s.load(&values[at..]), s.splat(inverse)), s.splat(ROUNDER));
            s.store(shifted, &mut rounded[at..]);
            let half = &mut halves[2 * at / BLOCK_LEN];
            *half = s.add(*half, s.add(shifted, s.splat(-ROUNDER)));
        }
        let mut codes = [0; BLOCK_LEN];
        for (code, shifted) in codes.iter_mut().zip(&rounded) {
            *code = shifted.to_bits() as i8;
        }
        // All of these are whole numbers, and exact.
        let sums = match form.runs {
            1 => [s.sum(s.add(halves[0], halves[1])), 0.0],
            _ => [s.sum(halves[0]), s.sum(halves[1])],
        };
        let terms = match form.zero {
            Some(zero) => [ROUNDER - zero as f32 * sums[0], ROUNDER - zero as f32 * sums[1]],
            None => sums,
        };
        Self { codes: bytemuck::cast(codes), step: largest / 127.0, terms }
    }
}
