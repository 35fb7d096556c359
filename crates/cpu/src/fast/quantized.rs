//! Int8 activations times a repacked weight.
//!
//! For one token, each part of a panel is unpacked into registers and used there. For more, a few parts
//! are unpacked into the first-level cache, and each then meets every token of a tile. The arithmetic is
//! the same, so a token's result does not depend on the others in its step, nor on the number of threads.

use std::ops::Range;

use pewter_graph::{DType, Weight};

use super::int8::{self, BLOCK_LEN, Form, TILE_TOKENS};
use super::unpack::{self, Block, Format, Part, WORDS};
use crate::math::ROUNDER;
use crate::memory::LINE;
use crate::pool::{Disjoint, Pool};
use crate::program::Strided;
use crate::simd::{CACHE_LINE, MOST_LANES, Simd};

/// Bytes of weights that stay in the second-level cache while every tile of tokens passes.
const CACHED_BYTES: usize = 192 << 10;
/// Bytes of weights that are worth handing to a thread.
const GRAIN_BYTES: usize = 16 << 10;
/// How far ahead weights are fetched, in bytes.
const PREFETCH_DISTANCE: usize = 4096;
/// Parts that are unpacked at a time: those of the largest block.
const STAGED_PARTS: usize = 8;
/// The most that [`Simd::DOT_TILE`] can be.
const PANELS: usize = 2;
const TOKENS: usize = 4;

/// An instruction set's products with quantised weights.
pub trait Products: Send + Sync {
    fn panel_rows(&self) -> usize;

    /// Makes `x` ready for weights of `dtype`.
    fn quantize(&self, pool: &Pool, x: Strided<'_>, dtype: DType, out: &mut [int8::Block]);

    /// `x` times a weight and its panels.
    fn multiply(
        &self,
        pool: &Pool,
        x: &[int8::Block],
        weight: (&Weight, &[u8]),
        bias: Option<&[f32]>,
        out: &mut [f32],
    );
}

impl<S: Simd> Products for S {
    fn panel_rows(&self) -> usize {
        S::LANES
    }

    fn quantize(&self, pool: &Pool, x: Strided<'_>, dtype: DType, out: &mut [int8::Block]) {
        int8::quantize(*self, pool, x, Kernels::<S>::of(dtype).form, out);
    }

    fn multiply(
        &self,
        pool: &Pool,
        x: &[int8::Block],
        (weight, panels): (&Weight, &[u8]),
        bias: Option<&[f32]>,
        out: &mut [f32],
    ) {
        let (rows, blocks) = (weight.rows(), weight.columns() / BLOCK_LEN);
        let (kernels, panel_bytes) = (Kernels::of(weight.dtype()), S::LANES * weight.row_bytes());
        let job =
            Job { s: *self, kernels, x, blocks, panels, panel_bytes, rows, bias, out: Disjoint::new(out) };
        // Two panels are multiplied together, or else fill a cache line of results.
        let grain = GRAIN_BYTES.div_ceil(panel_bytes).next_multiple_of(PANELS);
        let run = if x.len() == blocks { Job::one_token } else { Job::tiles };
        // SAFETY: the pool's ranges are disjoint.
        pool.run(rows.div_ceil(S::LANES), grain, &|panels, _| unsafe { run(&job, panels) });
    }
}

/// The same part of the panels that are multiplied together, and a token's sums for them.
type Parts<S> = [Part<S>; PANELS];
type Sums<S> = [<S as Simd>::Floats; PANELS];
/// Where to fetch from for each of those panels.
type Ahead = [*const u8; PANELS];

/// What depends on the type of the weight.
struct Kernels<S: Simd> {
    form: Form,
    add_panel: fn(S, &[u8], &[int8::Block], &mut S::Floats),
    stage: fn(S, &[u8], usize, &mut [Parts<S>]),
    #[allow(clippy::type_complexity)]
    add_staged: fn(S, &[Parts<S>], Ahead, &[int8::Block], &mut [Sums<S>]),
}

impl<S: Simd> Kernels<S> {
    fn of(dtype: DType) -> Self {
        match dtype {
            DType::Q4_0 => Self::new::<unpack::Q4_0>(),
            DType::Q4_1 => Self::new::<unpack::Q4_1>(),
            DType::Q5_0 => Self::new::<unpack::Q5_0>(),
            DType::Q5_1 => Self::new::<unpack::Q5_1>(),
            DType::Q8_0 => Self::new::<unpack::Q8_0>(),
            DType::Q2_K => Self::new::<unpack::Q2_K>(),
            DType::Q3_K => Self::new::<unpack::Q3_K>(),
            DType::Q4_K => Self::new::<unpack::Q4_K>(),
            DType::Q5_K => Self::new::<unpack::Q5_K>(),
            DType::Q6_K => Self::new::<unpack::Q6_K>(),
            DType::IQ4_NL => Self::new::<unpack::IQ4_NL>(),
            DType::IQ4_XS => Self::new::<unpack::IQ4_XS>(),
            DType::U32 | DType::F32 | DType::F16 | DType::BF16 => unreachable!("{dtype} is not repacked"),
        }
    }

    fn new<F: Format>() -> Self {
        Self {
            form: Form { runs: F::RUNS, zero: if F::BITS == 8 { Some(S::SIGNED_BIAS) } else { F::ZERO } },
            add_panel: add_panel::<S, F>,
            stage: stage::<S, F>,
            add_staged: add_staged::<S, F>,
        }
    }
}

struct Job<'a, S: Simd> {
    s: S,
    kernels: Kernels<S>,
    x: &'a [int8::Block],
    /// In a row of `x`.
    blocks: usize,
    panels: &'a [u8],
    panel_bytes: usize,
    rows: usize,
    bias: Option<&'a [f32]>,
    out: Disjoint<'a, f32>,
}

impl<S: Simd> Job<'_, S> {
    /// # Safety
    /// No other thread may be computing any of these `panels`.
    unsafe fn one_token(&self, panels: Range<usize>) {
        for panel in panels {
            let mut sum = self.start(panel);
            (self.kernels.add_panel)(self.s, self.panel(panel), self.x, &mut sum);
            // SAFETY: the caller's promise.
            unsafe { self.store(0, panel, sum) };
        }
    }

    /// # Safety
    /// As for [`Job::one_token`].
    unsafe fn tiles(&self, panels: Range<usize>) {
        let (s, together) = (self.s, S::DOT_TILE[0]);
        let cached = CACHED_BYTES.div_ceil(self.panel_bytes).next_multiple_of(together);
        let zero = s.load(&[0.0; MOST_LANES]);
        let part = Part {
            codes: [s.load_words(&[0; 4 * MOST_LANES]); WORDS],
            scales: [zero; 2],
            offsets: [zero; 2],
        };
        let (mut staged, mut sums) = ([[part; PANELS]; STAGED_PARTS], [[zero; PANELS]; TILE_TOKENS]);
        for first in panels.clone().step_by(cached) {
            for (tile, x) in self.x.chunks(TILE_TOKENS * self.blocks).enumerate() {
                let sums = &mut sums[..x.len() / self.blocks];
                for panel in (first..panels.end.min(first + cached)).step_by(together) {
                    let group = panel..panels.end.min(panel + together);
                    sums.fill([panel, group.end - 1].map(|panel| self.start(panel)));
                    self.add_group(group.clone(), tile * TILE_TOKENS, x, &mut staged, sums);
                    s.enter(
                        #[inline(always)]
                        || {
                            for (token, sums) in (tile * TILE_TOKENS..).zip(&*sums) {
                                for (panel, &sum) in group.clone().zip(sums) {
                                    // SAFETY: the caller's promise.
                                    unsafe { self.store(token, panel, sum) };
                                }
                            }
                        },
                    );
                }
            }
        }
    }

    /// If `group` is a panel short, what was staged before stands in for it, and its sums are of no use.
    fn add_group(
        &self,
        group: Range<usize>,
        first_token: usize,
        x: &[int8::Block],
        staged: &mut [Parts<S>],
        sums: &mut [Sums<S>],
    ) {
        let (together, len) = (S::DOT_TILE[0], STAGED_PARTS * self.panel_bytes / self.blocks);
        let mut results = (first_token..first_token + sums.len()).map(|token| token * self.rows);
        let results_at_once = sums.len().div_ceil(self.blocks.div_ceil(STAGED_PARTS));
        for (x, start) in x.chunks(STAGED_PARTS * sums.len()).zip((0..).step_by(len)) {
            let staged = &mut staged[..x.len() / sums.len()];
            for (place, panel) in group.clone().enumerate() {
                (self.kernels.stage)(self.s, &self.panel(panel)[start..], place, staged);
            }
            // The results lie far apart, and to fetch their places all at once would stall.
            for row in results.by_ref().take(results_at_once) {
                for line in 0..(together * S::LANES).div_ceil(LINE) {
                    self.s.prefetch(self.out.address(row + group.start * S::LANES + line * LINE));
                }
            }
            // Past the end of its panel, each goes on with the one that takes its place in the next group.
            let next = start + len.max(PREFETCH_DISTANCE / together);
            let skipped = if next < self.panel_bytes { 0 } else { together - 1 };
            let ahead = [0, 1].map(|place| {
                self.panels.as_ptr().wrapping_add((group.start + place + skipped) * self.panel_bytes + next)
            });
            (self.kernels.add_staged)(self.s, staged, ahead, x, sums);
        }
    }

    fn panel(&self, panel: usize) -> &[u8] {
        &self.panels[panel * self.panel_bytes..][..self.panel_bytes]
    }

    fn columns(&self, panel: usize) -> Range<usize> {
        panel * S::LANES..self.rows.min((panel + 1) * S::LANES)
    }

    fn start(&self, panel: usize) -> S::Floats {
        let (mut start, columns) = ([0.0; MOST_LANES], self.columns(panel));
        if let Some(bias) = self.bias {
            start[..columns.len()].copy_from_slice(&bias[columns]);
        }
        self.s.load(&start)
    }

    /// # Safety
    /// No other thread may be storing the results of `panel`.
    #[inline(always)]
    unsafe fn store(&self, token: usize, panel: usize, sum: S::Floats) {
        let (first, columns) = (token * self.rows, self.columns(panel));
        // SAFETY: the caller's promise.
        let out = unsafe { self.out.slice(first + columns.start..first + columns.end) };
        if out.len() == S::LANES {
            self.s.store(sum, out);
        } else {
            let mut whole = [0.0; MOST_LANES];
            self.s.store(sum, &mut whole);
            out.copy_from_slice(&whole[..out.len()]);
        }
    }
}

/// Runs `body` for each part of a block. Where it is unrolled, the index and all shifts are constants.
macro_rules! each_part {
    ($simd:ty, $format:ty, |$index:ident| $body:block) => {
        if const { <$simd>::UNROLLS && <$format>::PARTS > 1 } {
            each_part!(@ $index $body 0 1 2 3 4 5 6 7);
        } else {
            for $index in 0..<$format>::PARTS $body
        }
    };
    (@ $index:ident $body:block $($value:literal)*) => {$({
        let $index: usize = $value;
        $body
    })*};
}

/// Adds the product of a panel and one token to `total`.
fn add_panel<S: Simd, F: Format>(s: S, panel: &[u8], x: &[int8::Block], total: &mut S::Floats) {
    s.enter(
        #[inline(always)]
        || {
            let mut sum = *total;
            let blocks = panel.chunks_exact(const { S::LANES * F::DTYPE.block_bytes() });
            for (bytes, x) in blocks.zip(x.chunks_exact(F::PARTS)) {
                let (block, next) =
                    (Block::new::<F>(s, bytes), bytes.as_ptr().wrapping_add(PREFETCH_DISTANCE));
                each_part!(S, F, |index| {
                    fetch_part::<S, F>(s, next, index);
                    let (part, x) = (F::part(block, index), &x[index]);
                    for run in 0..F::RUNS {
                        let mut dots = start_dots::<S, F>(s, x, run);
                        for turn in 0..turns::<S, F>() {
                            dots = add_turn::<S, F>(s, dots, &part, x, run, turn);
                        }
                        sum = add_run::<S, F>(s, sum, dots, &part, x, run);
                    }
                    sum = s.settle(sum);
                });
            }
            *total = sum;
        },
    );
}

/// Unpacks the start of `bytes` into `place` of each of `staged`.
fn stage<S: Simd, F: Format>(s: S, bytes: &[u8], place: usize, staged: &mut [Parts<S>]) {
    s.enter(
        #[inline(always)]
        || {
            let blocks = bytes.chunks_exact(const { S::LANES * F::DTYPE.block_bytes() });
            for (bytes, staged) in blocks.zip(staged.chunks_exact_mut(F::PARTS)) {
                let block = Block::new::<F>(s, bytes);
                each_part!(S, F, |index| {
                    let (part, staged) = (F::part(block, index), &mut staged[index][place]);
                    staged.codes = part.codes;
                    for run in 0..F::RUNS {
                        staged.scales[run] = part.scales[run];
                        if F::ZERO.is_none() {
                            staged.offsets[run] = part.offsets[run];
                        }
                    }
                });
            }
        },
    );
}

/// Adds the products of `staged` and `x`, which is `[parts, tokens]`, to each token's sums.
fn add_staged<S: Simd, F: Format>(
    s: S,
    staged: &[Parts<S>],
    ahead: Ahead,
    x: &[int8::Block],
    sums: &mut [Sums<S>],
) {
    s.enter(
        #[inline(always)]
        || {
            let ([panels, tokens], count) = (S::DOT_TILE, sums.len());
            for (index, &parts) in staged.iter().enumerate() {
                for panel in 0..panels {
                    fetch_part::<S, F>(s, ahead[panel], index);
                }
                let (mut x, mut sums) = (&x[index * count..][..count], &mut sums[..]);
                while sums.len() >= tokens {
                    add_tokens::<S, F>(s, &parts, tokens, x, sums);
                    (x, sums) = (&x[tokens..], &mut sums[tokens..]);
                }
                if const { S::DOT_TILE[1] > 1 } {
                    for token in 0..sums.len() {
                        add_tokens::<S, F>(s, &parts, 1, &x[token..], &mut sums[token..]);
                    }
                }
            }
        },
    );
}

/// The sums take turns, since each waits several cycles for its last dot product.
#[inline(always)]
fn add_tokens<S: Simd, F: Format>(
    s: S,
    parts: &Parts<S>,
    tokens: usize,
    x: &[int8::Block],
    sums: &mut [Sums<S>],
) {
    let (panels, x, sums) = (S::DOT_TILE[0], &x[..tokens], &mut sums[..tokens]);
    for run in 0..F::RUNS {
        let mut dots = [[s.bits(s.splat(0.0)); PANELS]; TOKENS];
        for token in 0..tokens {
            dots[token] = [start_dots::<S, F>(s, &x[token], run); PANELS];
        }
        for turn in 0..turns::<S, F>() {
            for token in 0..tokens {
                for panel in 0..panels {
                    let dots = &mut dots[token][panel];
                    *dots = add_turn::<S, F>(s, *dots, &parts[panel], &x[token], run, turn);
                }
            }
        }
        for token in 0..tokens {
            for panel in 0..panels {
                let sum = &mut sums[token][panel];
                *sum = add_run::<S, F>(s, *sum, dots[token][panel], &parts[panel], &x[token], run);
            }
        }
    }
}

#[inline(always)]
fn fetch_part<S: Simd, F: Format>(s: S, start: *const u8, index: usize) {
    let len = const { S::LANES * F::DTYPE.block_bytes() / F::PARTS };
    for line in 0..len.div_ceil(CACHE_LINE) {
        s.prefetch(start.wrapping_add(index * len + line * CACHE_LINE));
    }
}

/// How many calls of [`Simd::dot`] a run takes.
#[inline(always)]
fn turns<S: Simd, F: Format>() -> usize {
    const { (WORDS / F::RUNS).div_ceil(S::DOT_WORDS) }
}

#[inline(always)]
fn start_dots<S: Simd, F: Format>(s: S, x: &int8::Block, run: usize) -> S::Words {
    s.bits(s.splat(if F::ZERO.is_some() { x.terms[run] } else { ROUNDER }))
}

#[inline(always)]
fn add_turn<S: Simd, F: Format>(
    s: S,
    dots: S::Words,
    part: &Part<S>,
    x: &int8::Block,
    run: usize,
    turn: usize,
) -> S::Words {
    let len = WORDS / F::RUNS / turns::<S, F>();
    let first = run * WORDS / F::RUNS + turn * len;
    s.dot(dots, &part.codes[first..first + len], &x.codes[first..first + len], F::BITS)
}

#[inline(always)]
fn add_run<S: Simd, F: Format>(
    s: S,
    sum: S::Floats,
    dots: S::Words,
    part: &Part<S>,
    x: &int8::Block,
    run: usize,
) -> S::Floats {
    let mut steps = s.scale_sums(dots, part.scales[run]);
    if F::ZERO.is_none() {
        steps = s.mul_add(part.offsets[run], s.splat(x.terms[run]), steps);
    }
    s.mul_add(steps, s.splat(x.step), sum)
}
