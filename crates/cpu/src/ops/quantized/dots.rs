//! The kernels that multiply int8 activations with the panels of a quantised weight.
//!
//! A part of a panel is unpacked into registers once and then meets each token of a tile. Where several
//! sums are computed side by side, parts are staged in the first-level cache on the way, so that the large
//! kernel exists once for a type and not for each of its parts. The arithmetic is the same, so a token's
//! result does not depend on the others in its step, nor on the number of threads.

use std::ops::Range;

use super::int8::{self, Form};
use super::unpack::{Block, Format, Part, WORDS};
use crate::math::ROUNDER;
use crate::simd::{CACHE_LINE, Simd, enter};

/// How far ahead weights are fetched, in bytes.
pub const PREFETCH_DISTANCE: usize = 4096;
/// Parts that are unpacked at a time: those of the largest block.
pub const STAGED_PARTS: usize = 8;
/// The most that [`Simd::DOT_TILE`] can be.
pub const PANELS: usize = 2;
const TOKENS: usize = 4;

/// The same part of the panels that are multiplied together, and a token's sums for them.
pub type Parts<S> = [Part<S>; PANELS];
pub type Sums<S> = [<S as Simd>::Floats; PANELS];
/// Where to fetch from for each of those panels.
type Ahead = [*const u8; PANELS];

/// What depends on the type of the weight.
pub struct Kernels<S: Simd> {
    pub form: Form,
    pub add_panel: fn(S, &[u8], &[int8::Block], &mut S::Floats),
    pub tile: TileKernels<S>,
}

/// Those for several tokens.
pub enum TileKernels<S: Simd> {
    Direct(AddDirect<S>),
    Staged(Stage<S>, AddStaged<S>),
}

type AddDirect<S> = fn(S, &[u8], &[int8::Block], &mut [Sums<S>]);
type Stage<S> = fn(S, &[u8], *const u8, usize, &mut [Parts<S>]);
type AddStaged<S> = fn(S, &[Parts<S>], Ahead, &[int8::Block], &mut [Sums<S>]);

impl<S: Simd> Kernels<S> {
    pub fn new<F: Format>() -> Self {
        Self {
            form: Form {
                runs: F::RUNS,
                zero: F::ZERO.map(|zero| if F::BITS == 8 { S::SIGNED_BIAS } else { zero }),
            },
            add_panel: add_panel::<S, F>,
            tile: if const { S::DOT_TILE[0] * S::DOT_TILE[1] == 1 } {
                TileKernels::Direct(add_direct::<S, F>)
            } else {
                TileKernels::Staged(stage::<S, F>, add_staged::<S, F>)
            },
        }
    }
}

/// Runs `body` for each part of a block. Where it is unrolled, the index and all shifts are constants.
macro_rules! each_part {
    ($unrolled:expr, $format:ty, |$index:ident| $body:block) => {
        if const { $unrolled && <$format>::UNROLLS } {
            each_part!(@ $format, $index $body 0 1 2 3 4 5 6 7);
        } else {
            for $index in 0..<$format>::PARTS $body
        }
    };
    (@ $format:ty, $index:ident $body:block $($value:literal)*) => {$(
        if const { $value < <$format>::PARTS } {
            let $index: usize = $value;
            $body
        }
    )*};
}

/// Adds the product of a panel and one token to `total`.
fn add_panel<S: Simd, F: Format>(s: S, panel: &[u8], x: &[int8::Block], total: &mut S::Floats) {
    enter!(s, {
        // With a known count, the sum stays in a register.
        let mut sums = [[*total; PANELS]];
        add_blocks::<S, F, true>(s, panel, x, &mut sums);
        *total = sums[0][0];
    });
}

/// Adds the products of a panel and a tile to the first of each token's sums.
fn add_direct<S: Simd, F: Format>(s: S, panel: &[u8], x: &[int8::Block], sums: &mut [Sums<S>]) {
    enter!(s, { add_blocks::<S, F, false>(s, panel, x, sums) });
}

#[inline(always)]
fn add_blocks<S: Simd, F: Format, const LONE: bool>(
    s: S,
    panel: &[u8],
    x: &[int8::Block],
    sums: &mut [Sums<S>],
) {
    let blocks = panel.chunks_exact(const { S::LANES * F::DTYPE.block_bytes() });
    for (bytes, x) in blocks.zip(x.chunks_exact(F::PARTS * sums.len())) {
        let next = bytes.as_ptr_range().end.wrapping_add(PREFETCH_DISTANCE);
        let block = Block::new::<F>(s, bytes);
        each_part!(LONE || S::UNROLLS, F, |index| {
            fetch_part::<S, F>(s, next, index, 0..3);
            let (part, x) = (F::part(block, index), &x[index * sums.len()..][..sums.len()]);
            if const { S::PAIRS && !LONE } {
                add_pairs::<S, F>(s, part, x, sums);
            } else {
                add_singly::<S, F>(s, &part, x, sums);
            }
        });
    }
}

#[inline(always)]
fn add_singly<S: Simd, F: Format>(s: S, part: &Part<S>, x: &[int8::Block], sums: &mut [Sums<S>]) {
    for ([sum, _], x) in sums.iter_mut().zip(x) {
        let mut total = *sum;
        for run in 0..F::RUNS {
            let mut dots = start_dots::<S, F>(s, x, run);
            for turn in 0..turns::<S, F>() {
                dots = add_turn::<S, F>(s, dots, part, x, run, turn);
            }
            total = add_run::<S, F>(s, total, dots, part, x, run);
        }
        *sum = s.settle(total);
    }
}

/// Integer sums are exact in any order, so this gives the bits of [`add_singly`].
#[inline(always)]
fn add_pairs<S: Simd, F: Format>(s: S, mut part: Part<S>, x: &[int8::Block], sums: &mut [Sums<S>]) {
    for codes in part.codes.as_chunks_mut().0 {
        *codes = s.interleave(*codes);
    }
    for (sums, x) in sums.chunks_mut(2).zip(x.chunks(2)) {
        // A token that is left over is its own partner.
        let last = sums.len() - 1;
        let (x, mut totals) = ([&x[0], &x[last]], [sums[0][0], sums[last][0]]);
        for run in 0..F::RUNS {
            let words = run * WORDS / F::RUNS..(run + 1) * WORDS / F::RUNS;
            let codes = [&x[0].codes[words.clone()], &x[1].codes[words.clone()]];
            let dots = s.dot_pair(
                [start::<F>(x[0], run), start::<F>(x[1], run)],
                &part.codes[words],
                codes,
                F::BITS,
            );
            for token in 0..2 {
                totals[token] = add_run::<S, F>(s, totals[token], dots[token], &part, x[token], run);
            }
        }
        (sums[0][0], sums[last][0]) = (s.settle(totals[0]), s.settle(totals[1]));
    }
}

/// Unpacks the start of `bytes` into `place` of each of `staged`.
fn stage<S: Simd, F: Format>(s: S, bytes: &[u8], ahead: *const u8, place: usize, staged: &mut [Parts<S>]) {
    enter!(s, {
        let blocks = bytes.chunks_exact(const { S::LANES * F::DTYPE.block_bytes() });
        for (number, (bytes, staged)) in blocks.zip(staged.chunks_exact_mut(F::PARTS)).enumerate() {
            let block = Block::new::<F>(s, bytes);
            each_part!(true, F, |index| {
                fetch_part::<S, F>(s, ahead, number * F::PARTS + index, 0..1);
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
    });
}

/// Adds the products of `staged` and `x`, which is `[parts, tokens]`, to each token's sums.
fn add_staged<S: Simd, F: Format>(
    s: S,
    staged: &[Parts<S>],
    ahead: Ahead,
    x: &[int8::Block],
    sums: &mut [Sums<S>],
) {
    enter!(s, {
        let ([panels, tokens], count) = (S::DOT_TILE, sums.len());
        for (index, &parts) in staged.iter().enumerate() {
            for panel in 0..panels {
                fetch_part::<S, F>(s, ahead[panel], index, 1..3);
            }
            let (mut x, mut sums) = (&x[index * count..][..count], &mut sums[..]);
            while sums.len() >= tokens {
                add_tokens::<S, F>(s, &parts, tokens, x, sums);
                (x, sums) = (&x[tokens..], &mut sums[tokens..]);
            }
            for token in 0..sums.len() {
                add_tokens::<S, F>(s, &parts, 1, &x[token..], &mut sums[token..]);
            }
        }
    });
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

/// Fetches some `thirds` of part `index`. Staging and multiplying share the work, or the memory would idle
/// during one of them.
#[inline(always)]
fn fetch_part<S: Simd, F: Format>(s: S, start: *const u8, index: usize, thirds: Range<usize>) {
    let len = const { S::LANES * F::DTYPE.block_bytes() / F::PARTS };
    let lines = len.div_ceil(CACHE_LINE);
    for line in (thirds.start * lines).div_ceil(3)..(thirds.end * lines).div_ceil(3) {
        s.prefetch(start.wrapping_add(index * len + line * CACHE_LINE));
    }
}

/// How many calls of [`Simd::dot`] a run takes.
#[inline(always)]
fn turns<S: Simd, F: Format>() -> usize {
    const { (WORDS / F::RUNS).div_ceil(S::DOT_WORDS) }
}

/// The float whose bits a run's integer sum starts at.
#[inline(always)]
fn start<F: Format>(x: &int8::Block, run: usize) -> f32 {
    if F::ZERO.is_some() { x.terms[run] } else { ROUNDER }
}

#[inline(always)]
fn start_dots<S: Simd, F: Format>(s: S, x: &int8::Block, run: usize) -> S::Words {
    s.bits(s.splat(start::<F>(x, run)))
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
