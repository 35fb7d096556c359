//! Activations as int8, the other operand of a quantised weight.

use std::array;

use bytemuck::{Pod, Zeroable};

use super::rows::GRAIN;
use crate::math::ROUNDER;
use crate::pool::Pool;
use crate::program::Strided;
use crate::simd::Simd;

pub const BLOCK_LEN: usize = 32;
/// Tokens that share each unpacking of a weight.
pub const TILE_TOKENS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub codes: [[i8; 4]; BLOCK_LEN / 4],
    /// What a code of 1 stands for. It is not finite if any element is not.
    pub step: f32,
    /// Of all codes, and of each half of them.
    pub sum: f32,
    pub half_sums: [f32; 2],
}

/// Fills `out` with tiles of [`TILE_TOKENS`] rows, the last perhaps fewer, each `[blocks, rows]`.
pub fn quantize<S: Simd>(simd: S, pool: &Pool, x: Strided<'_>, out: &mut [Block]) {
    let blocks = x.width / BLOCK_LEN;
    let tile_len = TILE_TOKENS * blocks;
    pool.run_on_rows(out, tile_len, GRAIN.div_ceil(tile_len * BLOCK_LEN), |first_tile, tiles| {
        simd.enter(
            #[inline(always)]
            || {
                for (tile, out) in (first_tile..).zip(tiles.chunks_mut(tile_len)) {
                    let rows = out.len() / blocks;
                    for row in 0..rows {
                        for (block, values) in
                            x.row(tile * TILE_TOKENS + row).as_chunks().0.iter().enumerate()
                        {
                            out[block * rows + row] = Block::new(values);
                        }
                    }
                }
            },
        );
    });
}

impl Block {
    #[inline(always)]
    fn new(values: &[f32; BLOCK_LEN]) -> Self {
        // Compared as bits, a NaN is the largest.
        let largest =
            f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
        let inverse = 127.0 / largest;
        let inverse = if inverse.is_finite() { inverse } else { 0.0 };
        let mut codes = [0; BLOCK_LEN];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse + ROUNDER).to_bits() as i8;
        }
        let half_sums: [f32; 2] = array::from_fn(|half| {
            codes[half * BLOCK_LEN / 2..][..BLOCK_LEN / 2]
                .iter()
                .fold(0i16, |sum, &code| sum.wrapping_add(code.into()))
                .into()
        });
        Self {
            codes: bytemuck::cast(codes),
            step: largest / 127.0,
            sum: half_sums[0] + half_sums[1],
            half_sums,
        }
    }
}
