//! Flash attention over a cache, a page at a time.
//!
//! A tile is the queries that read one KV head: those of its whole group, for a few tokens. A sequence's
//! pages are cut into spans at fixed places, each span gets a softmax of its own, and these are merged in
//! order. When there are too few tiles for the threads, as in decoding, each span is a task. A token's
//! result is the same either way, and does not depend on the others in its step.

use std::ops::Range;

use pewter_graph::{Cache, EXACT_TOKENS, PAGE_TOKENS, Result, Segment};

use super::GRAIN;
use super::cache::{BLOCK_LEN, Product, head_of, values_of};
use crate::array::Strided;
use crate::math::{exp_lanes, larger, tanh};
use crate::memory::{Pages, Region, carve, room_for};
use crate::pool::{Disjoint, Pool};
use crate::simd::{MAX_LANES, Simd, enter};

/// Queries in a tile, unless [`EXACT_TOKENS`] have more.
const TILE_QUERIES: usize = 48;
/// With fewer tiles than this for each thread, spans become tasks.
const TASKS_PER_THREAD: usize = 3;

pub struct Inputs<'a> {
    pub op: &'a pewter_graph::Attention,
    pub q: Strided<'a>,
    pub sinks: Option<&'a [f32]>,
    pub pages: &'a Pages,
    pub cache: Cache,
    pub segments: &'a [Segment],
}

impl Inputs<'_> {
    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.q.width / (self.cache.kv_heads * self.cache.key_dim)
    }

    /// The keys that any of these `tokens` of a tile sees.
    fn seen(&self, tile: &Tile, tokens: Range<usize>) -> Range<usize> {
        let (segment, first) = (&self.segments[tile.segment], tile.positions.start);
        self.op.seen_in(segment, first + tokens.start..first + tokens.end, self.cache.keys(segment))
    }

    /// The pages with the keys that any of its tokens sees.
    fn seen_pages(&self, tile: &Tile) -> Range<usize> {
        let seen = self.seen(tile, 0..tile.positions.len());
        seen.start / PAGE_TOKENS..seen.end.div_ceil(PAGE_TOKENS)
    }
}

/// Cuts `pages` into spans. Later ones are longer, so that a deep context has few to merge.
fn spans(mut pages: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let len = 1 << (pages.start / 8).clamp(2, 16).ilog2();
        let span = pages.start..pages.end.min((pages.start + 1).next_multiple_of(len));
        pages.start = span.end;
        (!span.is_empty()).then_some(span)
    })
}

struct Tile {
    segment: usize,
    kv_head: usize,
    first_row: usize,
    positions: Range<usize>,
    /// Its entries in [`Attention::tasks`], if spans are tasks.
    tasks: Range<usize>,
}

#[derive(Default)]
pub struct Attention {
    tiles: Vec<Tile>,
    /// A tile's number and one of its spans.
    tasks: Vec<(usize, Range<usize>)>,
    /// Each thread's room, and then each task's softmax.
    scratch: Region<f32>,
}

impl Attention {
    pub fn run<S: Simd>(&mut self, simd: S, pool: &Pool, inputs: &Inputs<'_>, out: &mut [f32]) -> Result<()> {
        self.cut_tiles(inputs);
        self.cut_tasks(inputs, pool.threads());
        let Self { tiles, tasks, scratch } = self;
        let most = tiles.iter().map(|tile| tile.positions.len()).max().unwrap_or(0) * inputs.group();
        let softmax_len = room_for(&Softmax::parts(most, inputs.cache.value_dim));
        let parts = [room_for(&Reader::parts(most, inputs.cache)), softmax_len, softmax_len];
        let (room, rooms) = (room_for(&parts), pool.threads() * room_for(&parts));
        let scratch = scratch.leading((rooms + tasks.len() * softmax_len).next_power_of_two())?;
        let (scratch, out) = (Disjoint::new(scratch), Disjoint::new(out));
        // SAFETY: a thread runs one range at a time.
        let room_of =
            |thread: usize| carve(unsafe { scratch.slice(thread * room..(thread + 1) * room) }, parts);
        // SAFETY: in each of the two rounds below, only one thread comes to a task.
        let softmax_of = |task: usize| unsafe {
            scratch.slice(rooms + task * softmax_len..rooms + (task + 1) * softmax_len)
        };
        pool.run(tasks.len(), 1, &|range, thread| {
            let [reader, ..] = room_of(thread);
            for task in range {
                let (tile, span) = tasks[task].clone();
                Reader::new(inputs, &tiles[tile], reader).read(simd, span, softmax_of(task));
            }
        });
        let grain =
            if tasks.is_empty() { 1 } else { (GRAIN * tiles.len()).div_ceil(tasks.len() * softmax_len) };
        pool.run(tiles.len(), grain, &|range, thread| {
            let [reader, whole, part] = room_of(thread);
            for tile in &tiles[range] {
                let mut whole = Softmax::empty(inputs, tile, whole);
                if tasks.is_empty() {
                    let mut reader = Reader::new(inputs, tile, reader);
                    spans(inputs.seen_pages(tile))
                        .for_each(|span| whole.merge(simd, &reader.read(simd, span, part)));
                } else {
                    tile.tasks
                        .clone()
                        .for_each(|task| whole.merge(simd, &Softmax::at(inputs, tile, softmax_of(task))));
                }
                // SAFETY: the pool's ranges of tiles are disjoint.
                unsafe { whole.finish(inputs, tile, &out) };
            }
        });
        Ok(())
    }

    fn cut_tiles(&mut self, inputs: &Inputs<'_>) {
        let tokens = (TILE_QUERIES / inputs.group()).max(EXACT_TOKENS);
        self.tiles.clear();
        for kv_head in 0..inputs.cache.kv_heads {
            let mut first_row = 0;
            for (number, segment) in inputs.segments.iter().enumerate() {
                let end = segment.position + segment.len;
                for start in (segment.position..end).step_by(tokens) {
                    let len = tokens.min(end - start);
                    let positions = start..start + len;
                    self.tiles.push(Tile { segment: number, kv_head, first_row, positions, tasks: 0..0 });
                    first_row += len;
                }
            }
        }
    }

    /// Leaves no tasks if whole tiles serve as well.
    fn cut_tasks(&mut self, inputs: &Inputs<'_>, threads: usize) {
        self.tasks.clear();
        if threads == 1 || self.tiles.len() >= TASKS_PER_THREAD * threads {
            return;
        }
        for (number, tile) in self.tiles.iter_mut().enumerate() {
            let first = self.tasks.len();
            self.tasks.extend(spans(inputs.seen_pages(tile)).map(|span| (number, span)));
            tile.tasks = first..self.tasks.len();
        }
        if self.tasks.len() == self.tiles.len() {
            self.tasks.clear();
        }
    }
}

/// A tile's queries, with room to meet a page in.
struct Reader<'a> {
    inputs: &'a Inputs<'a>,
    tile: &'a Tile,
    /// `[key_dim, queries]`, scaled.
    queries: &'a [f32],
    /// For the current page: scores, and then their weights.
    scores: &'a mut [f32],
    steps: &'a mut [f32],
    /// The page's values, if its cache is latent.
    values: &'a mut [u8],
}

impl<'a> Reader<'a> {
    fn parts(queries: usize, Cache { key_dim, value_dim, dtype, latent, .. }: Cache) -> [usize; 4] {
        let values = if latent { PAGE_TOKENS * dtype.bytes(value_dim) / size_of::<f32>() } else { 0 };
        [queries * key_dim, queries * PAGE_TOKENS, key_dim.max(value_dim) / BLOCK_LEN * PAGE_TOKENS, values]
    }

    fn new(inputs: &'a Inputs<'a>, tile: &'a Tile, room: &'a mut [f32]) -> Self {
        let (head_dim, group) = (inputs.cache.key_dim, inputs.group());
        let [queries, scores, steps, values] =
            carve(room, Self::parts(tile.positions.len() * group, inputs.cache));
        let count = tile.positions.len() * group;
        for token in 0..tile.positions.len() {
            let heads =
                &inputs.q.row(tile.first_row + token)[tile.kv_head * group * head_dim..][..group * head_dim];
            for (query, head) in (token * group..).zip(heads.chunks_exact(head_dim)) {
                for (queries, element) in queries.chunks_exact_mut(count).zip(head) {
                    queries[query] = element * inputs.op.scale;
                }
            }
        }
        Self { inputs, tile, queries, scores, steps, values: bytemuck::cast_slice_mut(values) }
    }

    fn read<'r, S: Simd>(&mut self, simd: S, span: Range<usize>, room: &'r mut [f32]) -> Softmax<'r> {
        let mut softmax = Softmax::empty(self.inputs, self.tile, room);
        span.for_each(|page| self.add_page(simd, page, &mut softmax));
        softmax
    }

    fn add_page<S: Simd>(&mut self, simd: S, page: usize, softmax: &mut Softmax<'_>) {
        let Self { inputs, tile, .. } = *self;
        let (cache @ Cache { key_dim, value_dim, dtype, .. }, group) = (inputs.cache, inputs.group());
        let segment = &inputs.segments[tile.segment];
        let stored = |page| head_of(inputs.pages.page(cache.unit_of(segment, page)), tile.kv_head, cache);
        let last_page = inputs.seen_pages(tile).end - 1;
        let ((keys, values), (next_keys, _)) = (stored(page), stored((page + 1).min(last_page)));
        let slot = |position: usize| position.saturating_sub(page * PAGE_TOKENS).min(PAGE_TOKENS);
        let slots_seen = |first_token: usize, tokens: usize| {
            let seen = inputs.seen(tile, first_token..first_token + tokens);
            slot(seen.start)..slot(seen.end)
        };
        let tokens = tile.positions.len();
        let slots = slots_seen(0, tokens);
        Product { dtype, head_dim: key_dim, stored: keys, next: values, slots, steps: self.steps }.score(
            simd,
            self.queries,
            self.scores,
        );
        let Softmax { tops, totals, sums } = softmax;
        enter!(simd, {
            if let Some(cap) = inputs.op.logit_cap {
                for score in self.scores.iter_mut() {
                    *score = cap * tanh(*score / cap);
                }
            }
            let scores = self.scores.as_chunks_mut().0;
            for token in 0..tokens {
                let seen = slots_seen(token, 1);
                for query in token * group..(token + 1) * group {
                    let sums = &mut sums[query * value_dim..][..value_dim];
                    weigh(simd, &mut scores[query], seen.clone(), &mut tops[query], &mut totals[query], sums);
                }
            }
        });
        if cache.latent {
            values_of(keys, cache, slots_seen(0, tokens), self.values);
        }
        let values = if cache.latent { &*self.values } else { values };
        // Values of slots that no query sees are left out, since 0 times NaN is NaN. In a short step, so
        // are those that only other tokens see.
        let is_uneven = slots_seen(0, 1) != slots_seen(tokens - 1, 1);
        let together = if is_uneven && segment.len <= EXACT_TOKENS { 1 } else { tokens };
        let weights = self.scores.chunks_exact(together * group * PAGE_TOKENS);
        for (first, (weights, sums)) in weights.zip(sums.chunks_mut(together * group * value_dim)).enumerate()
        {
            let slots = slots_seen(first, together);
            Product { dtype, head_dim: value_dim, stored: values, next: next_keys, slots, steps: self.steps }
                .add_values(simd, weights, sums);
        }
    }
}

/// A softmax in progress for each query of a tile.
struct Softmax<'a> {
    /// The largest score so far. `totals` and `sums` are relative to it.
    tops: &'a mut [f32],
    /// The sums of the weights, in lanes that are added up at the end.
    totals: &'a mut [[f32; MAX_LANES]],
    sums: &'a mut [f32],
}

impl<'a> Softmax<'a> {
    fn parts(queries: usize, head_dim: usize) -> [usize; 3] {
        [queries, queries * MAX_LANES, queries * head_dim]
    }

    /// The one that was left in `room`.
    fn at(inputs: &Inputs<'_>, tile: &Tile, room: &'a mut [f32]) -> Self {
        let parts = Self::parts(tile.positions.len() * inputs.group(), inputs.cache.value_dim);
        let [tops, totals, sums] = carve(room, parts);
        Self { tops, totals: totals.as_chunks_mut().0, sums }
    }

    /// Merging it with another leaves that as it is, so a span that a query does not see changes nothing.
    fn empty(inputs: &Inputs<'_>, tile: &Tile, room: &'a mut [f32]) -> Self {
        let softmax = Self::at(inputs, tile, room);
        // A finite top keeps a query that sees nothing in its first page free of NaN.
        softmax.tops.fill(f32::MIN);
        softmax.totals.fill([0.0; MAX_LANES]);
        softmax.sums.fill(0.0);
        softmax
    }

    fn merge<S: Simd>(&mut self, s: S, other: &Softmax<'_>) {
        let head_dim = self.sums.len() / self.tops.len();
        let rows = self.sums.chunks_exact_mut(head_dim).zip(other.sums.chunks_exact(head_dim));
        enter!(s, {
            for (query, (sums, others)) in rows.enumerate() {
                let top = larger(self.tops[query], other.tops[query]);
                let ours = exp_lanes(s, s.splat(self.tops[query] - top));
                let theirs = exp_lanes(s, s.splat(other.tops[query] - top));
                self.tops[query] = top;
                let totals = (&mut self.totals[query][..], &other.totals[query][..]);
                for (sums, others) in [(sums, others), totals] {
                    for (sum, other) in sums.chunks_exact_mut(S::LANES).zip(others.chunks_exact(S::LANES)) {
                        s.store(s.mul_add(s.load(other), theirs, s.mul(s.load(sum), ours)), sum);
                    }
                }
            }
        });
    }

    /// # Safety
    /// No other thread may be writing this tile's results.
    unsafe fn finish(&self, inputs: &Inputs<'_>, tile: &Tile, out: &Disjoint<'_, f32>) {
        let (head_dim, group) = (inputs.cache.value_dim, inputs.group());
        for (query, (sums, total)) in self.sums.chunks_exact(head_dim).zip(&*self.totals).enumerate() {
            let (row, head) = (tile.first_row + query / group, tile.kv_head * group + query % group);
            let start = (row * inputs.cache.kv_heads * group + head) * head_dim;
            // SAFETY: a head of a row belongs to one tile, which the caller has alone.
            let out = unsafe { out.slice(start..start + head_dim) };
            let sink = inputs.sinks.map_or(0.0, |sinks| (sinks[head] - self.tops[query]).exp());
            let scale = (total.iter().sum::<f32>() + sink).recip();
            // Terms of no weight can change the sign of a zero, which adding one settles.
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * scale + 0.0);
        }
    }
}

/// Turns one query's scores into weights, and rescales what it has summed to its new top.
#[inline(always)]
fn weigh<S: Simd>(
    s: S,
    scores: &mut [f32; PAGE_TOKENS],
    seen: Range<usize>,
    top: &mut f32,
    totals: &mut [f32; MAX_LANES],
    sums: &mut [f32],
) {
    let mut tops = s.splat(*top);
    if seen.len() < PAGE_TOKENS {
        let (first, len) = (seen.start as u32, seen.len() as u32);
        for (slot, score) in (0u32..).zip(scores.iter_mut()) {
            *score = if slot.wrapping_sub(first) < len { *score } else { f32::NEG_INFINITY };
        }
    }
    for scores in scores.chunks_exact(S::LANES) {
        tops = s.max(tops, s.load(scores));
    }
    let new_top = s.largest(tops);
    // It is exactly 1 unless the top has risen, which a branch would often guess wrongly.
    let shrink = exp_lanes(s, s.splat(*top - new_top));
    for sums in sums.chunks_exact_mut(S::LANES) {
        s.store(s.mul(s.load(sums), shrink), sums);
    }
    let mut total = s.mul(s.load(totals), shrink);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = exp_lanes(s, s.add(s.load(scores), s.splat(-new_top)));
        s.store(weights, scores);
        total = s.add(total, weights);
    }
    s.store(total, totals);
    *top = new_top;
}
