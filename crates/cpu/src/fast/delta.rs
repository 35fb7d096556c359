//! The gated delta rule, a head for each task.
//!
//! A slot holds the matrices, and then the latest inputs by their position modulo the number of taps. A
//! matrix is in strips of 32 columns, whose sums fit in registers.

use pewter_graph::{Delta, Graph, Result, Segment, State, Step};

use super::rows::EachRow;
use crate::math::{fold, sigmoid};
use crate::memory::Pages;
use crate::pool::Disjoint;
use crate::program::{Memory, Strided, weight_of};
use crate::simd::{LANES, Simd};

const STRIP: usize = 32;
/// The most vectors in a row of a strip.
const VECTORS: usize = STRIP / LANES;

pub struct Layer {
    op: Delta,
    state: State,
    /// `[taps, channels]`.
    taps: Vec<f32>,
    rate: Vec<f32>,
    a_bias: Vec<f32>,
    norm: Vec<f32>,
}

/// What one token does to one head.
struct Update<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    decay: f32,
    beta: f32,
}

impl Layer {
    pub fn new(graph: &Graph, op: &Delta) -> Result<Self> {
        let values = |tensor| weight_of(graph, tensor).to_f32();
        let (by_channel, count) = (values(op.convolution)?, weight_of(graph, op.convolution).columns());
        let taps = (0..count).flat_map(|tap| by_channel[tap..].iter().step_by(count).copied()).collect();
        let state = graph.states()[op.state.index()];
        Ok(Self {
            op: *op,
            state,
            taps,
            rate: values(op.rate)?,
            a_bias: values(op.a_bias)?,
            norm: values(op.norm)?,
        })
    }

    pub fn channels(&self) -> usize {
        (2 * self.op.key_heads + self.state.kv_heads) * self.state.head_dim
    }

    /// `mixed` has room for the channels of each token.
    pub fn run<S: Simd>(
        &self,
        each_row: EachRow<'_, S>,
        step: &Step,
        (memory, slots): (&Memory, &mut Pages),
        mixed: &mut [f32],
        out: &mut [f32],
    ) {
        let (channels, width, mut first_row) = (self.channels(), each_row.width, 0);
        for segment in &step.segments {
            let slot: &mut [f32] = bytemuck::cast_slice_mut(slots.page_mut(self.state.unit_of(segment, 0)));
            if segment.position == 0 {
                slot.fill(0.0);
            }
            let (matrices, history) = slot.split_at_mut(self.state.matrices_len());
            let [qkv, z, a, b] =
                [self.op.qkv, self.op.z, self.op.a, self.op.b].map(|x| memory.rows(x).from(first_row, 0));
            let mixed = &mut mixed[..segment.len * channels];
            self.convolve(EachRow { width: channels, ..each_row }, segment, qkv, history, mixed);
            let out = &mut out[first_row * width..][..segment.len * width];
            self.scan(each_row, [Strided::new(mixed, channels, channels), z, a, b], matrices, out);
            first_row += segment.len;
        }
    }

    /// Also gives queries and keys their lengths.
    fn convolve<S: Simd>(
        &self,
        each_row: EachRow<'_, S>,
        segment: &Segment,
        qkv: Strided<'_>,
        history: &mut [f32],
        mixed: &mut [f32],
    ) {
        let (channels, size, key_heads) = (self.channels(), self.state.head_dim, self.op.key_heads);
        let count = self.taps.len() / channels;
        each_row.run(
            mixed,
            #[inline(always)]
            |row, mixed| {
                mixed.fill(0.0);
                for (tap, weights) in self.taps.chunks_exact(channels).enumerate() {
                    let input = match (row + tap + 1).checked_sub(count) {
                        Some(earlier) => qkv.row(earlier),
                        None => &history[(segment.position + row + tap + 1) % count * channels..][..channels],
                    };
                    for ((sum, x), weight) in mixed.iter_mut().zip(input).zip(weights) {
                        *sum += x * weight;
                    }
                }
                for x in mixed.iter_mut() {
                    *x *= sigmoid(*x);
                }
                for (head, x) in mixed.chunks_exact_mut(size).take(2 * key_heads).enumerate() {
                    let squares = fold(x, 0.0, |x| x * x, |a, b| a + b) + Delta::LENGTH_EPS;
                    let factor = 1.0 / (squares * if head < key_heads { size as f32 } else { 1.0 }).sqrt();
                    x.iter_mut().for_each(|x| *x *= factor);
                }
            },
        );
        for row in segment.len.saturating_sub(count - 1)..segment.len {
            history[(segment.position + row) % count * channels..][..channels].copy_from_slice(qkv.row(row));
        }
    }

    fn scan<S: Simd>(
        &self,
        EachRow { simd, pool, width }: EachRow<'_, S>,
        [mixed, z, a, b]: [Strided<'_>; 4],
        matrices: &mut [f32],
        out: &mut [f32],
    ) {
        let (State { kv_heads: heads, head_dim: size, .. }, key_heads) = (self.state, self.op.key_heads);
        let (tokens, out) = (out.len() / width, Disjoint::new(out));
        pool.run_on_rows(matrices, size * size, 1, |first, matrices| {
            for (head, matrix) in (first..).zip(matrices.chunks_exact_mut(size * size)) {
                let key_head = self.op.key_head_of(head, heads);
                for row in 0..tokens {
                    let part = |index: usize| &mixed.row(row)[index * size..][..size];
                    let a = a.row(row)[head] + self.a_bias[head];
                    let update = Update {
                        q: part(key_head),
                        k: part(key_heads + key_head),
                        v: part(2 * key_heads + head),
                        decay: (self.rate[head] * (a.max(0.0) + (-a.abs()).exp().ln_1p())).exp(),
                        beta: sigmoid(b.row(row)[head]),
                    };
                    let at = row * width + head * size;
                    // SAFETY: these columns are this head's alone.
                    let out = unsafe { out.slice(at..at + size) };
                    simd.enter(
                        #[inline(always)]
                        || {
                            update.apply(simd, matrix, out);
                            self.gate(&z.row(row)[head * size..][..size], out);
                        },
                    );
                }
            }
        });
    }

    #[inline(always)]
    fn gate(&self, z: &[f32], out: &mut [f32]) {
        let squares = fold(out, 0.0, |x| x * x, |a, b| a + b);
        let factor = 1.0 / (squares / z.len() as f32 + self.op.eps).sqrt();
        for ((out, &z), weight) in out.iter_mut().zip(z).zip(&self.norm) {
            *out *= factor * weight * z * sigmoid(z);
        }
    }
}

impl Update<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, matrix: &mut [f32], out: &mut [f32]) {
        let (vectors, decay) = (STRIP / S::LANES, s.splat(self.decay));
        for (number, strip) in matrix.chunks_exact_mut(STRIP * self.k.len()).enumerate() {
            let (rows, _) = strip.as_chunks_mut::<STRIP>();
            let (mut change, mut read) = ([s.splat(0.0); VECTORS], [s.splat(0.0); VECTORS]);
            for (row, &k) in rows.iter().zip(self.k) {
                for i in 0..vectors {
                    change[i] = s.mul_add(s.load(&row[i * S::LANES..]), s.splat(k), change[i]);
                }
            }
            for (i, change) in change.iter_mut().enumerate().take(vectors) {
                let v = s.load(&self.v[number * STRIP + i * S::LANES..]);
                *change = s.mul(s.mul_add(*change, s.splat(-self.decay), v), s.splat(self.beta));
            }
            for ((row, &k), &q) in rows.iter_mut().zip(self.k).zip(self.q) {
                for i in 0..vectors {
                    let entries =
                        s.mul_add(change[i], s.splat(k), s.mul(s.load(&row[i * S::LANES..]), decay));
                    s.store(entries, &mut row[i * S::LANES..]);
                    read[i] = s.mul_add(entries, s.splat(q), read[i]);
                }
            }
            for (i, &read) in read.iter().enumerate().take(vectors) {
                s.store(read, &mut out[number * STRIP + i * S::LANES..]);
            }
        }
    }
}
