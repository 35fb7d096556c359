//! Flash attention, a page at a time.
//!
//! A tile is the queries that read one KV head: those of its whole group, for a few tokens. When there
//! are too few tiles for the threads, as in decoding, each tile's pages are split among several.

use std::ops::Range;
use std::sync::Mutex;

use pewter_graph::{PAGE_TOKENS, State, Step};

use super::cache::head_of;
use super::product::Product;
use crate::math::{exp, fold, larger};
use crate::memory::Pages;
use crate::pool::{Disjoint, Pool, lock};
use crate::program::Strided;
use crate::simd::{LANES, Simd};

/// Queries in a tile, unless one token has more.
const TILE_QUERIES: usize = 48;
/// Tiles are split until each thread has this many tasks.
const TASKS_PER_THREAD: usize = 3;
/// Fewer pages than this are not worth a task.
const PAGES_PER_SPLIT: usize = 2;

pub struct Inputs<'a> {
    pub q: Strided<'a>,
    pub pages: &'a Pages,
    pub state: State,
    pub scale: f32,
    pub window: Option<usize>,
    pub step: &'a Step,
}

impl Inputs<'_> {
    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.q.width / (self.state.kv_heads * self.state.head_dim)
    }

    /// The positions that any of the tokens at `positions` sees.
    fn seen(&self, positions: Range<usize>) -> Range<usize> {
        self.window.map_or(0, |window| (positions.start + 1).saturating_sub(window))..positions.end
    }

    /// Which of their sequence's pages those are in.
    fn seen_pages(&self, positions: Range<usize>) -> Range<usize> {
        let seen = self.seen(positions);
        seen.start / PAGE_TOKENS..seen.end.div_ceil(PAGE_TOKENS)
    }
}

struct Tile {
    segment: usize,
    kv_head: usize,
    first_row: usize,
    positions: Range<usize>,
}

/// A softmax in progress for each query of a tile.
#[derive(Default)]
struct Partial {
    queries: Vec<f32>,
    /// For the current page: scores, and then their weights.
    scores: Vec<f32>,
    /// The largest score so far. `totals` and `sums` are relative to it.
    tops: Vec<f32>,
    totals: Vec<f32>,
    sums: Vec<f32>,
}

pub struct Attention {
    tiles: Vec<Tile>,
    /// One for each task if tiles are split, else one for each thread.
    partials: Vec<Mutex<Partial>>,
}

impl Attention {
    pub fn new(threads: usize) -> Self {
        Self {
            tiles: Vec::new(),
            partials: (0..TASKS_PER_THREAD * threads).map(|_| Mutex::default()).collect(),
        }
    }

    pub fn run<S: Simd>(&mut self, simd: S, pool: &Pool, inputs: &Inputs<'_>, out: &mut [f32]) {
        self.cut_tiles(inputs);
        let Self { tiles, partials } = &*self;
        let most_pages = tiles.iter().map(|tile| inputs.seen_pages(tile.positions.clone()).len()).max();
        let splits = match pool.threads() {
            1 => 1,
            _ => (partials.len() / tiles.len()).min(most_pages.unwrap_or(0) / PAGES_PER_SPLIT).max(1),
        };
        let out = Disjoint::new(out);
        pool.run(tiles.len() * splits, 1, &|tasks, thread| {
            for task in tasks {
                let (tile, split) = (&tiles[task / splits], task % splits);
                let pages = inputs.seen_pages(tile.positions.clone());
                let boundary = |split: usize| pages.start + pages.len() * split / splits;
                let mut partial = lock(&partials[if splits > 1 { task } else { thread }]);
                partial.start(inputs, tile);
                (boundary(split)..boundary(split + 1))
                    .for_each(|page| partial.add_page(simd, inputs, tile, page));
                if splits == 1 {
                    // SAFETY: this is the tile's only task.
                    unsafe { partial.finish(inputs, tile, &out) };
                }
            }
        });
        if splits > 1 {
            for (tile, partials) in tiles.iter().zip(partials.chunks_exact(splits)) {
                let mut whole = lock(&partials[0]);
                partials[1..].iter().for_each(|partial| whole.merge(&lock(partial)));
                // SAFETY: the other threads have finished.
                unsafe { whole.finish(inputs, tile, &out) };
            }
        }
    }

    fn cut_tiles(&mut self, inputs: &Inputs<'_>) {
        let tokens = (TILE_QUERIES / inputs.group()).max(1);
        self.tiles.clear();
        for kv_head in 0..inputs.state.kv_heads {
            let mut first_row = 0;
            for (number, segment) in inputs.step.segments.iter().enumerate() {
                let end = segment.position + segment.len;
                for start in (segment.position..end).step_by(tokens) {
                    let positions = start..end.min(start + tokens);
                    self.tiles.push(Tile {
                        segment: number,
                        kv_head,
                        first_row,
                        positions: positions.clone(),
                    });
                    first_row += positions.len();
                }
            }
        }
    }
}

impl Partial {
    fn start(&mut self, inputs: &Inputs<'_>, tile: &Tile) {
        let count = tile.positions.len() * inputs.group();
        let group_len = inputs.group() * inputs.state.head_dim;
        self.queries.clear();
        for row in tile.first_row..tile.first_row + tile.positions.len() {
            let queries = &inputs.q.row(row)[tile.kv_head * group_len..][..group_len];
            self.queries.extend(queries.iter().map(|element| element * inputs.scale));
        }
        // A finite top keeps a query that sees nothing in its first page free of NaN.
        for (values, len, value) in [
            (&mut self.scores, count * PAGE_TOKENS, 0.0),
            (&mut self.tops, count, f32::MIN),
            (&mut self.totals, count, 0.0),
            (&mut self.sums, self.queries.len(), 0.0),
        ] {
            values.clear();
            values.resize(len, value);
        }
    }

    fn add_page<S: Simd>(&mut self, simd: S, inputs: &Inputs<'_>, tile: &Tile, page: usize) {
        let (head_dim, group) = (inputs.state.head_dim, inputs.group());
        let pages = &inputs.step.segments[tile.segment].pages;
        let stored = |&page: &u32| head_of(inputs.pages.page(page), tile.kv_head, head_dim);
        let (keys, values) = stored(&pages[page]);
        let (next_keys, _) = pages.get(page + 1).map_or((keys, values), stored);
        let slot = |position: usize| position.saturating_sub(page * PAGE_TOKENS).min(PAGE_TOKENS);
        let slots_seen = |positions: Range<usize>| {
            let seen = inputs.seen(positions);
            slot(seen.start)..slot(seen.end)
        };
        let slots = slots_seen(tile.positions.clone());

        // Scores come in whole vectors. Those of unseen slots may be NaN, and are overwritten.
        let columns = slots.start / LANES * LANES..slots.end.next_multiple_of(LANES);
        self.scores.fill(0.0);
        Product {
            a: &self.queries,
            b: keys,
            next: values,
            depth: head_dim,
            terms: 0..head_dim,
            width: PAGE_TOKENS,
            columns,
        }
        .add_to(simd, &mut self.scores);
        simd.enter(
            #[inline(always)]
            || {
                let rows = self.scores.as_chunks_mut().0.iter_mut().zip(self.sums.chunks_exact_mut(head_dim));
                for (query, (scores, sums)) in rows.enumerate() {
                    let position = tile.positions.start + query / group;
                    let seen = slots_seen(position..position + 1);
                    weigh(scores, seen, &mut self.tops[query], &mut self.totals[query], sums);
                }
            },
        );
        // Values of slots that no query sees are left out, since 0 times NaN is NaN.
        Product {
            a: &self.scores,
            b: values,
            next: next_keys,
            depth: PAGE_TOKENS,
            terms: slots,
            width: head_dim,
            columns: 0..head_dim,
        }
        .add_to(simd, &mut self.sums);
    }

    fn merge(&mut self, other: &Self) {
        let head_dim = self.sums.len() / self.tops.len();
        let rows = self.sums.chunks_exact_mut(head_dim).zip(other.sums.chunks_exact(head_dim));
        for (query, (sums, other_sums)) in rows.enumerate() {
            let top = larger(self.tops[query], other.tops[query]);
            let (ours, theirs) = (exp(self.tops[query] - top), exp(other.tops[query] - top));
            self.tops[query] = top;
            self.totals[query] = self.totals[query] * ours + other.totals[query] * theirs;
            sums.iter_mut().zip(other_sums).for_each(|(sum, other)| *sum = *sum * ours + other * theirs);
        }
    }

    /// # Safety
    /// No other thread may be writing this tile's results.
    unsafe fn finish(&self, inputs: &Inputs<'_>, tile: &Tile, out: &Disjoint<'_, f32>) {
        let (head_dim, group) = (inputs.state.head_dim, inputs.group());
        for (query, (sums, total)) in self.sums.chunks_exact(head_dim).zip(&self.totals).enumerate() {
            let (row, head) = (tile.first_row + query / group, tile.kv_head * group + query % group);
            let start = row * inputs.q.width + head * head_dim;
            // SAFETY: a head of a row belongs to one tile, which the caller has alone.
            let out = unsafe { out.slice(start..start + head_dim) };
            let scale = total.recip();
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * scale);
        }
    }
}

/// Turns one query's scores into weights, and rescales what it has summed if its top has risen.
#[inline(always)]
fn weigh(
    scores: &mut [f32; PAGE_TOKENS],
    seen: Range<usize>,
    top: &mut f32,
    total: &mut f32,
    sums: &mut [f32],
) {
    if seen.len() < PAGE_TOKENS {
        scores[..seen.start].fill(f32::NEG_INFINITY);
        scores[seen.end..].fill(f32::NEG_INFINITY);
    }
    let new_top = fold(scores, *top, |score| score, larger);
    if new_top > *top {
        let shrink = exp(*top - new_top);
        sums.iter_mut().for_each(|sum| *sum *= shrink);
        (*top, *total) = (new_top, *total * shrink);
    }
    for score in scores.iter_mut() {
        *score = exp(*score - new_top);
    }
    *total += fold(scores, 0.0, |weight| weight, |a, b| a + b);
}
