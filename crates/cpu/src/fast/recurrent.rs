//! Causal convolution, and the gated delta rule.

use pewter_graph::{CausalConv, Delta, Graph, Result, Step};

use super::rows::EachRow;
use crate::math::{fold, sigmoid};
use crate::memory::Pages;
use crate::pool::Disjoint;
use crate::program::{Memory, Strided, weight_of};
use crate::reference::slot_values;
use crate::simd::{LANES, Simd};

const STRIP: usize = 32;
/// The most vectors in a row of a strip.
const VECTORS: usize = STRIP / LANES;

/// A slot holds the latest inputs, by their position modulo the kernel's size.
pub struct Convolution {
    op: CausalConv,
    /// `[kernel_size, channels]`.
    weights: Vec<f32>,
    bias: Vec<f32>,
}

impl Convolution {
    pub fn new(graph: &Graph, op: &CausalConv) -> Result<Self> {
        let (weights, bias) = op.planes(graph)?;
        Ok(Self { op: *op, weights, bias })
    }

    pub fn run<S: Simd>(
        &self,
        each_row: EachRow<'_, S>,
        step: &Step,
        (memory, slots): (&Memory, &mut Pages),
        out: &mut [f32],
    ) {
        let (channels, mut first_row) = (each_row.width, 0);
        let count = self.weights.len() / channels;
        for segment in &step.segments {
            let history = slot_values(slots, segment, segment.position);
            let x = memory.rows(self.op.x).from(first_row, 0);
            each_row.run(
                &mut out[first_row * channels..][..segment.len * channels],
                #[inline(always)]
                |row, out| {
                    out.copy_from_slice(&self.bias);
                    for (column, weights) in self.weights.chunks_exact(channels).enumerate() {
                        let input = match (row + column + 1).checked_sub(count) {
                            Some(earlier) => x.row(earlier),
                            None => {
                                &history[(segment.position + row + column + 1) % count * channels..]
                                    [..channels]
                            }
                        };
                        for ((sum, x), weight) in out.iter_mut().zip(input).zip(weights) {
                            *sum += x * weight;
                        }
                    }
                    if self.op.silu {
                        for x in out {
                            *x *= sigmoid(*x);
                        }
                    }
                },
            );
            for row in segment.len.saturating_sub(count - 1)..segment.len {
                history[(segment.position + row) % count * channels..][..channels]
                    .copy_from_slice(x.row(row));
            }
            first_row += segment.len;
        }
    }
}

/// A head is a task. Its matrix lies in strips of 32 columns, whose sums fit in registers.
pub struct DeltaRule {
    op: Delta,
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

impl DeltaRule {
    pub fn new(graph: &Graph, op: &Delta) -> Result<Self> {
        let values = |tensor| weight_of(graph, tensor).to_f32();
        Ok(Self { op: *op, rate: values(op.rate)?, a_bias: values(op.a_bias)?, norm: values(op.norm)? })
    }

    pub fn run<S: Simd>(
        &self,
        each_row: EachRow<'_, S>,
        step: &Step,
        (memory, slots): (&Memory, &mut Pages),
        out: &mut [f32],
    ) {
        let (Delta { qkv, z, a, b, .. }, width, mut first_row) = (self.op, each_row.width, 0);
        for segment in &step.segments {
            let inputs = [qkv, z, a, b].map(|x| memory.rows(x).from(first_row, 0));
            let out = &mut out[first_row * width..][..segment.len * width];
            self.scan(each_row, inputs, slot_values(slots, segment, segment.position), out);
            first_row += segment.len;
        }
    }

    fn scan<S: Simd>(
        &self,
        EachRow { simd, pool, width }: EachRow<'_, S>,
        [mixed, z, a, b]: [Strided<'_>; 4],
        matrices: &mut [f32],
        out: &mut [f32],
    ) {
        let Delta { size, key_heads, .. } = self.op;
        let (tokens, out) = (out.len() / width, Disjoint::new(out));
        pool.run_on_rows(matrices, size * size, 1, |first, matrices| {
            for (head, matrix) in (first..).zip(matrices.chunks_exact_mut(size * size)) {
                let key_head = self.op.key_head_of(head);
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
        // The query and the key get their lengths through the sums that they are part of.
        let squares = |x: &[f32]| fold(x, 0.0, |x| x * x, |a, b| a + b) + Delta::LENGTH_EPS;
        let q_factor = 1.0 / (squares(self.q) * self.q.len() as f32).sqrt();
        let k_factor = 1.0 / squares(self.k).sqrt();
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
                *change = s.mul(
                    s.mul_add(*change, s.splat(-self.decay * k_factor), v),
                    s.splat(self.beta * k_factor),
                );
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
                s.store(s.mul(read, s.splat(q_factor)), &mut out[number * STRIP + i * S::LANES..]);
            }
        }
    }
}
