//! Int8 activations times a repacked weight.
//!
//! A part of a panel is unpacked into registers once and then meets each token of a tile. A token's
//! result does not depend on the others in its step, nor on the number of threads.

use pewter_graph::{DType, Weight};

use super::int8::{self, BLOCK_LEN, TILE_TOKENS};
use super::unpack::{self, Block, Format, Part, Scaling, WORDS};
use crate::pool::{Disjoint, Pool};
use crate::simd::{CACHE_LINE, LANES, Simd};

/// Bytes of weights that stay in the second-level cache while every tile of tokens passes.
const CACHED_BYTES: usize = 192 << 10;
/// Bytes of weights that are worth handing to a thread.
const GRAIN_BYTES: usize = 16 << 10;
/// How far ahead weights are fetched, in bytes.
const PREFETCH_DISTANCE: usize = 4096;

type PanelKernel<S> = fn(S, &[u8], &[int8::Block], &mut [<S as Simd>::Floats]);

pub fn multiply<S: Simd>(
    simd: S,
    pool: &Pool,
    x: &[int8::Block],
    weight: &Weight,
    panels: &[u8],
    bias: Option<&[f32]>,
    out: &mut [f32],
) {
    let kernel = kernel_for::<S>(weight.dtype());
    let (rows, blocks, panel_bytes) =
        (weight.rows(), weight.columns() / BLOCK_LEN, LANES * weight.row_bytes());
    let cached = CACHED_BYTES.div_ceil(panel_bytes);
    // Two panels fill a cache line of results.
    let grain = GRAIN_BYTES.div_ceil(panel_bytes).next_multiple_of(2);
    let out = Disjoint::new(out);
    pool.run(rows.div_ceil(LANES), grain, &|range, _| {
        for first in range.clone().step_by(cached) {
            for (tile, x) in x.chunks(TILE_TOKENS * blocks).enumerate() {
                let mut sums = [simd.load(&[0.0; LANES]); TILE_TOKENS];
                let sums = &mut sums[..x.len() / blocks];
                for panel in first..range.end.min(first + cached) {
                    let columns = panel * LANES..rows.min((panel + 1) * LANES);
                    let mut start = [0.0; LANES];
                    if let Some(bias) = bias {
                        start[..columns.len()].copy_from_slice(&bias[columns.clone()]);
                    }
                    sums.fill(simd.load(&start));
                    kernel(simd, &panels[panel * panel_bytes..][..panel_bytes], x, sums);
                    for (token, &sum) in (tile * TILE_TOKENS..).zip(&*sums) {
                        // SAFETY: a panel's columns belong to the task whose range holds the panel.
                        let out =
                            unsafe { out.slice(token * rows + columns.start..token * rows + columns.end) };
                        match out.first_chunk_mut() {
                            Some(whole) => *whole = simd.to_array(sum),
                            None => out.copy_from_slice(&simd.to_array(sum)[..columns.len()]),
                        }
                    }
                }
            }
        }
    });
}

fn kernel_for<S: Simd>(dtype: DType) -> PanelKernel<S> {
    match dtype {
        DType::Q4_0 => add_panel::<S, unpack::Q4_0>,
        DType::Q4_1 => add_panel::<S, unpack::Q4_1>,
        DType::Q5_0 => add_panel::<S, unpack::Q5_0>,
        DType::Q5_1 => add_panel::<S, unpack::Q5_1>,
        DType::Q8_0 => add_panel::<S, unpack::Q8_0>,
        DType::Q2_K => add_panel::<S, unpack::Q2_K>,
        DType::Q3_K => add_panel::<S, unpack::Q3_K>,
        DType::Q4_K => add_panel::<S, unpack::Q4_K>,
        DType::Q5_K => add_panel::<S, unpack::Q5_K>,
        DType::Q6_K => add_panel::<S, unpack::Q6_K>,
        DType::IQ4_NL => add_panel::<S, unpack::IQ4_NL>,
        DType::IQ4_XS => add_panel::<S, unpack::IQ4_XS>,
        DType::U32 | DType::F32 | DType::F16 | DType::BF16 => unreachable!("{dtype} is not repacked"),
    }
}

/// Adds the products of a panel and a tile to `sums`, which has a vector for each token.
fn add_panel<S: Simd, F: Format>(simd: S, panel: &[u8], x: &[int8::Block], sums: &mut [S::Floats]) {
    if let [sum] = sums {
        // With a known count, the sum stays in a register.
        simd.enter(
            #[inline(always)]
            || {
                let mut sums = [*sum];
                add_blocks::<S, F>(simd, panel, x, &mut sums);
                *sum = sums[0];
            },
        );
    } else {
        simd.enter(
            #[inline(always)]
            || add_blocks::<S, F>(simd, panel, x, sums),
        );
    }
}

#[inline(always)]
fn add_blocks<S: Simd, F: Format>(s: S, panel: &[u8], x: &[int8::Block], sums: &mut [S::Floats]) {
    let parts = const { F::DTYPE.block_len() / BLOCK_LEN };
    let blocks = panel.chunks_exact(const { LANES * F::DTYPE.block_bytes() });
    for (bytes, x) in blocks.zip(x.chunks_exact(parts * sums.len())) {
        let (block, next) = (Block::new::<F>(s, bytes), bytes.as_ptr().wrapping_add(PREFETCH_DISTANCE));
        add_part::<S, F, 0>(s, block, next, x, sums);
        if const { F::DTYPE.block_len() > BLOCK_LEN } {
            add_part::<S, F, 1>(s, block, next, x, sums);
            add_part::<S, F, 2>(s, block, next, x, sums);
            add_part::<S, F, 3>(s, block, next, x, sums);
            add_part::<S, F, 4>(s, block, next, x, sums);
            add_part::<S, F, 5>(s, block, next, x, sums);
            add_part::<S, F, 6>(s, block, next, x, sums);
            add_part::<S, F, 7>(s, block, next, x, sums);
        }
    }
}

#[inline(always)]
fn add_part<S: Simd, F: Format, const INDEX: usize>(
    s: S,
    block: Block<'_, S>,
    next: *const u8,
    x: &[int8::Block],
    sums: &mut [S::Floats],
) {
    let part_bytes = const { LANES * F::DTYPE.block_bytes() * BLOCK_LEN / F::DTYPE.block_len() };
    for line in 0..part_bytes.div_ceil(CACHE_LINE) {
        s.prefetch(next.wrapping_add(INDEX * part_bytes + line * CACHE_LINE));
    }
    let Part { codes, scaling } = F::part(block, INDEX);
    let x = &x[INDEX * sums.len()..][..sums.len()];
    for (sum, x) in sums.iter_mut().zip(x) {
        let steps = match scaling {
            Scaling::Scale(scale) => s.mul(s.convert(s.dot(&codes, &x.codes, F::BITS)), scale),
            Scaling::Affine(scale, offset) => {
                s.mul_add(s.convert(s.dot(&codes, &x.codes, F::BITS)), scale, s.mul(offset, s.splat(x.sum)))
            }
            Scaling::Halves([(low_scale, low_offset), (high_scale, high_offset)]) => {
                let low = s.convert(s.dot(&codes[..WORDS / 2], &x.codes[..WORDS / 2], F::BITS));
                let high = s.convert(s.dot(&codes[WORDS / 2..], &x.codes[WORDS / 2..], F::BITS));
                let steps = s.mul_add(low, low_scale, s.mul(low_offset, s.splat(x.half_sums[0])));
                s.mul_add(high, high_scale, s.mul_add(high_offset, s.splat(x.half_sums[1]), steps))
            }
        };
        *sum = s.settle(s.mul_add(steps, s.splat(x.step), *sum));
    }
}
