//! Flash attention over tensors: a block of queries meets a block of keys at a time.
//!
//! The query heads that share a KV head are taken together, so that they share its packing. Row `r` of
//! them is query `r / group` of their head `r % group`.

use std::ops::Range;

use pewter_graph::{Activation, Attention, Function, Result};

use super::matmul::{BLOCKS_PER_THREAD, FEW_ROWS, Factor, GRAIN_PRODUCTS, add_block, padded};
use super::norm::Softmax;
use super::strided::Plane;
use super::vectors::{Rows, TILE_ROWS, Vectors};
use super::{Ops, piece, pieces};
use crate::array::{Array, Strided, Target};
use crate::memory::carve;

const BLOCK_ROWS: usize = 192;
const BLOCK_KEYS: usize = 256;

pub struct Attend<'a> {
    pub q: Array<'a>,
    pub k: Array<'a>,
    pub v: Array<'a>,
    pub mask: Option<Array<'a>>,
    pub settings: &'a Attention,
    pub sinks: Option<Vec<f32>>,
    pub out: &'a Target<'a>,
}

impl Ops {
    pub(super) fn attend(&mut self, op: &Attend<'_>) -> Result<()> {
        let ([batch, heads, queries, size], [kv_heads, keys, value_size]) = (op.q.dims(), op.v.dims());
        let (all_rows, planes) = (heads / kv_heads * queries, batch * kv_heads);
        let wanted =
            (BLOCKS_PER_THREAD * self.pool.threads()).div_ceil(planes).min(all_rows / (4 * TILE_ROWS));
        let rows = all_rows.div_ceil(all_rows.div_ceil(BLOCK_ROWS).max(wanted)).next_multiple_of(TILE_ROWS);
        let (blocks, block_keys) = (all_rows.div_ceil(rows), keys.min(BLOCK_KEYS));
        let packed = (size * padded(block_keys)).max(block_keys * padded(value_size));
        let parts = [rows * size, packed, rows * padded(block_keys), rows * padded(value_size), block_keys];
        let grain = GRAIN_PRODUCTS.div_ceil((rows * keys).saturating_mul(size + value_size));
        self.share(planes * blocks, grain, &parts, &|v, tasks, room| {
            for task in tasks {
                // Under a causal mask the last queries take longest, so they start first.
                let (plane, rows) = (task / blocks, piece(blocks - 1 - task % blocks, rows, all_rows));
                let (item, kv_head, group) = (plane / kv_heads, plane % kv_heads, heads / kv_heads);
                Block { op, item, kv_head, group, rows }.compute(v, carve(room, parts));
            }
        })
    }
}

struct Block<'a> {
    op: &'a Attend<'a>,
    item: usize,
    kv_head: usize,
    group: usize,
    rows: Range<usize>,
}

impl Block<'_> {
    fn compute(&self, v: &dyn Vectors, [queries, packed, scores, sums, shown]: [&mut [f32]; 5]) {
        let Attend { q, settings: &Attention { scale, logit_cap, .. }, out, .. } = *self.op;
        let ([query_count, size], value_size, count) = (q.dims(), out.axis(0).0, self.rows.len());
        let (is_few, score_stride, sum_stride) =
            (self.group * query_count <= FEW_ROWS, padded(shown.len()), padded(value_size));
        let [keys, values] = [self.op.k, self.op.v].map(|array| {
            let [item, head, _, _] = array.strides();
            Plane::new(array, self.item * item + self.kv_head * head)
        });
        for (row, query) in self.rows.clone().zip(queries.chunks_exact_mut(size)) {
            q.load(v, self.start(&q, row), q.axis(0).1, query);
        }
        v.scale(&mut queries[..count * size], scale / logit_cap.unwrap_or(1.0));
        sums.fill(0.0);
        let mut softmaxes = [Softmax::START; BLOCK_ROWS];
        if let Some(sinks) = &self.op.sinks {
            for (row, softmax) in self.rows.clone().zip(&mut softmaxes) {
                softmax.weigh(v, &mut [sinks[self.head(row)]]);
            }
        }
        let (start, end) = (self.seen(self.rows.start).start, self.seen(self.rows.end - 1).end);
        for block in pieces(start..end, BLOCK_KEYS) {
            scores.fill(0.0);
            let (a, to) = (Strided::new(queries, size, size), Rows { values: scores, stride: score_stride });
            add_block(v, (count, a), (&keys.transposed(), 0, block.clone()), is_few, packed, to);
            let mut is_seen = [self.op.mask.is_none(); BLOCK_KEYS];
            for (number, row) in self.rows.clone().enumerate() {
                let scores = &mut scores[number * score_stride..][..block.len()];
                let seen = self.seen(row);
                let [from, to] =
                    [seen.start, seen.end].map(|key| key.clamp(block.start, block.end) - block.start);
                scores[..from].fill(0.0);
                scores[to..].fill(0.0);
                let scores = &mut scores[from..to];
                if let Some(cap) = logit_cap {
                    v.apply(Function::Activate(Activation::Tanh), scores, &[], &[]);
                    v.scale(scores, cap);
                }
                if let Some(mask) = &self.op.mask {
                    let (stride, shown) = (mask.axis(0).1, &mut shown[..scores.len()]);
                    mask.load(v, self.start(mask, row) + (block.start + from) * stride, stride, shown);
                    for ((score, is_seen), &shown) in scores.iter_mut().zip(&mut is_seen[from..]).zip(&*shown)
                    {
                        *score = if shown == 0.0 { f32::NEG_INFINITY } else { *score };
                        *is_seen |= shown != 0.0;
                    }
                }
                let shrink = softmaxes[number].weigh(v, scores);
                if shrink != 1.0 {
                    v.scale(&mut sums[number * sum_stride..][..value_size], shrink);
                }
            }
            let a = Strided::new(scores, score_stride, block.len());
            let values = Seen { values, is_seen: &is_seen };
            let to = Rows { values: sums, stride: sum_stride };
            add_block(v, (count, a), (&values, block.start, 0..value_size), is_few, packed, to);
        }
        for ((row, sums), softmax) in self.rows.clone().zip(sums.chunks_exact_mut(sum_stride)).zip(softmaxes)
        {
            softmax.divide(v, &mut sums[..value_size]);
            // SAFETY: a row is in one block, and the pool's ranges are disjoint.
            unsafe { out.store(v, self.start(out, row), out.axis(0).1, &sums[..value_size]) };
        }
    }

    /// Where a row begins in a tensor that has a vector for each query.
    fn start(&self, array: &Array<'_>, row: usize) -> usize {
        let [item, head, query, _] = array.strides();
        self.item * item + self.head(row) * head + row / self.group * query
    }

    fn head(&self, row: usize) -> usize {
        self.kv_head * self.group + row % self.group
    }

    /// The keys that a row sees, but for the mask.
    fn seen(&self, row: usize) -> Range<usize> {
        let (queries, keys) = (self.op.q.axis(1).0, self.op.k.axis(1).0);
        let position = (row / self.group + keys) as isize - queries as isize;
        self.op.settings.seen(position..position + 1, keys)
    }
}

/// A block's values, with zeros for the keys that none of its queries sees: padding may hold NaN, which a
/// weight of 0 would not cancel.
struct Seen<'a> {
    values: Plane<'a>,
    is_seen: &'a [bool],
}

impl Factor for Seen<'_> {
    fn pack(&self, v: &dyn Vectors, keys: Range<usize>, columns: Range<usize>, out: Rows<'_>) {
        self.values.load(v, keys, columns, Rows { values: out.values, stride: out.stride });
        let rows = out.values.chunks_mut(out.stride).zip(self.is_seen);
        rows.filter(|(_, is_seen)| !**is_seen).for_each(|(row, _)| row.fill(0.0));
    }
}
