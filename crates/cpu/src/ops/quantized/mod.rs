//! Int8 activations times a repacked weight: how the work is cut up for threads and caches.

mod dots;
mod int8;
mod panels;
mod unpack;

use std::ops::Range;
use std::sync::Mutex;

use pewter_graph::{DType, Result, Weight};

use crate::array::Strided;
use crate::memory::LINE;
use crate::pool::{Disjoint, Pool, lock};
use crate::simd::{MAX_LANES, Simd, enter};
use dots::{Kernels, PANELS, PREFETCH_DISTANCE, Parts, STAGED_PARTS, Sums, TileKernels};
pub use int8::{BLOCK_LEN, Block, MAX_TOKENS};
pub use panels::Panels;
use unpack::{Part, WORDS};

/// Bytes of weights that stay in the second-level cache while every tile of tokens passes.
const CACHED_BYTES: usize = 192 << 10;
/// Bytes of weights that are worth handing to a thread.
const GRAIN_BYTES: usize = 16 << 10;

/// The product of some rows of input and a matrix.
pub struct Packed<'a> {
    pub x: &'a [Block],
    /// Those of the whole weight. If it has none, they are made from its file as they are needed.
    pub panels: &'a [u8],
    /// Where the matrix starts in the weight, which is at a panel.
    pub first_row: usize,
    pub bias: Option<&'a [f32]>,
    pub out: Disjoint<'a, f32>,
}

/// An instruction set's products with quantised weights.
pub trait Products: Send + Sync {
    fn panel_rows(&self) -> usize;

    /// Makes `x` ready for weights of `dtype`.
    fn quantize(&self, pool: &Pool, x: Strided<'_>, dtype: DType, out: &mut [Block]);

    /// Each matrix is `rows` of `weight`. The threads share out all the products at once.
    fn multiply(&self, pool: &Pool, weight: &Weight, rows: usize, products: &[Packed<'_>]) -> Result<()>;
}

impl<S: Simd> Products for S {
    fn panel_rows(&self) -> usize {
        S::LANES
    }

    fn quantize(&self, pool: &Pool, x: Strided<'_>, dtype: DType, out: &mut [Block]) {
        int8::quantize(*self, pool, x, Kernels::<S>::of(dtype).form, out);
    }

    fn multiply(&self, pool: &Pool, weight: &Weight, rows: usize, products: &[Packed<'_>]) -> Result<()> {
        let (blocks, each) = (weight.columns() / BLOCK_LEN, rows.div_ceil(S::LANES));
        let (kernels, panel_bytes) = (&Kernels::of(weight.dtype()), S::LANES * weight.row_bytes());
        // Two panels are multiplied together, or else fill a cache line of results.
        let grain = GRAIN_BYTES.div_ceil(panel_bytes).next_multiple_of(PANELS);
        let outcome = Mutex::new(Ok(()));
        pool.run(products.len() * each, grain, &|range, _| {
            for number in range.start / each..range.end.div_ceil(each) {
                let (&Packed { x, panels, first_row, bias, ref out }, start) =
                    (&products[number], number * each);
                let run = |panels: &[u8], first: usize, range: Range<usize>| {
                    let job =
                        &Job { s: *self, kernels, x, blocks, panels, first, panel_bytes, rows, bias, out };
                    let run = if job.x.len() == blocks { Job::one_token } else { Job::tiles };
                    // SAFETY: the pool's ranges are disjoint.
                    unsafe { run(job, range) };
                };
                let range = range.start.saturating_sub(start)..each.min(range.end - start);
                if !panels.is_empty() {
                    run(&panels[first_row * weight.row_bytes()..], 0, range);
                } else if let Err(error) = panels::page(S::LANES, weight, first_row, range, run) {
                    *lock(&outcome) = Err(error);
                }
            }
        });
        lock(&outcome).clone()
    }
}

struct Job<'a, S: Simd> {
    s: S,
    kernels: &'a Kernels<S>,
    x: &'a [Block],
    /// In a row of `x`.
    blocks: usize,
    /// From the `first` on. Those of other matrices may follow.
    panels: &'a [u8],
    first: usize,
    panel_bytes: usize,
    rows: usize,
    bias: Option<&'a [f32]>,
    out: &'a Disjoint<'a, f32>,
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
        let zero = s.load(&[0.0; MAX_LANES]);
        let part =
            Part { codes: [s.load_words(&[0; 4 * MAX_LANES]); WORDS], scales: [zero; 2], offsets: [zero; 2] };
        let (mut staged, mut sums) = ([[part; PANELS]; STAGED_PARTS], [[zero; PANELS]; MAX_TOKENS]);
        for first in panels.clone().step_by(cached) {
            for (tile, x) in self.x.chunks(S::TILE_TOKENS * self.blocks).enumerate() {
                let sums = &mut sums[..x.len() / self.blocks];
                for panel in (first..panels.end.min(first + cached)).step_by(together) {
                    let group = panel..panels.end.min(panel + together);
                    sums.fill([panel, group.end - 1].map(|panel| self.start(panel)));
                    self.add_group(group.clone(), tile * S::TILE_TOKENS, x, &mut staged, sums);
                    enter!(s, {
                        for (token, sums) in (tile * S::TILE_TOKENS..).zip(&*sums) {
                            for (panel, &sum) in group.clone().zip(sums) {
                                // SAFETY: the caller's promise.
                                unsafe { self.store(token, panel, sum) };
                            }
                        }
                    });
                }
            }
        }
    }

    /// If `group` is a panel short, what was staged before stands in for it, and its sums are of no use.
    fn add_group(
        &self,
        group: Range<usize>,
        first_token: usize,
        x: &[Block],
        staged: &mut [Parts<S>],
        sums: &mut [Sums<S>],
    ) {
        let (stage, add_staged) = match self.kernels.tile {
            TileKernels::Direct(add) => return add(self.s, self.panel(group.start), x, sums),
            TileKernels::Staged(stage, add_staged) => (stage, add_staged),
        };
        let (together, len) = (S::DOT_TILE[0], STAGED_PARTS * self.panel_bytes / self.blocks);
        let mut results = (first_token..first_token + sums.len()).map(|token| token * self.rows);
        let results_at_once = sums.len().div_ceil(self.blocks.div_ceil(STAGED_PARTS));
        for (x, start) in x.chunks(STAGED_PARTS * sums.len()).zip((0..).step_by(len)) {
            let staged = &mut staged[..x.len() / sums.len()];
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
                self.panels
                    .as_ptr()
                    .wrapping_add((group.start - self.first + place + skipped) * self.panel_bytes + next)
            });
            for (place, panel) in group.clone().enumerate() {
                stage(self.s, &self.panel(panel)[start..], ahead[place], place, staged);
            }
            add_staged(self.s, staged, ahead, x, sums);
        }
    }

    fn panel(&self, panel: usize) -> &[u8] {
        &self.panels[(panel - self.first) * self.panel_bytes..][..self.panel_bytes]
    }

    fn columns(&self, panel: usize) -> Range<usize> {
        panel * S::LANES..self.rows.min((panel + 1) * S::LANES)
    }

    fn start(&self, panel: usize) -> S::Floats {
        let (mut start, columns) = ([0.0; MAX_LANES], self.columns(panel));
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
            let mut whole = [0.0; MAX_LANES];
            self.s.store(sum, &mut whole);
            out.copy_from_slice(&whole[..out.len()]);
        }
    }
}
