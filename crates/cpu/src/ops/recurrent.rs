//! Causal convolution, the gated delta rule and the selective scan.

use pewter_graph::{CausalConv, Delta, Scan, ScanSizes};

use super::rows::EachRow;
use crate::math::{fold, sigmoid};
use crate::memory::Pages;
use crate::pool::Disjoint;
use crate::simd::{LANES, Simd, enter};

const STRIP: usize = 32;
/// The most vectors in a row of a strip.
const VECTORS: usize = STRIP / LANES;

impl<S: Simd> EachRow<'_, S> {
    /// The constants are the weights as `[kernel_size, channels]`, and the bias. A slot holds the latest inputs, by their
    /// position modulo the kernel's size.
    pub fn convolve(self, op: &CausalConv, constants: &[Vec<f32>], slots: &mut Pages, out: &mut [f32]) {
        let (call, weights, bias) = (self.call, &constants[0], &constants[1]);
        let (channels, count, mut first_row) = (self.width, weights.len() / self.width, 0);
        for segment in &call.step.segments {
            let (history, x) = (slots.slot(segment, segment.position), call.rows(op.x).from(first_row, 0));
            let place = |row: usize| (segment.position + row) % count * channels;
            self.run(
                &mut out[first_row * channels..][..segment.len * channels],
                #[inline(always)]
                |row, out| {
                    out.copy_from_slice(bias);
                    for (column, weights) in weights.chunks_exact(channels).enumerate() {
                        let input = match (row + column + 1).checked_sub(count) {
                            Some(earlier) => x.row(earlier),
                            None => &history[place(row + column + 1)..][..channels],
                        };
                        for ((sum, x), weight) in out.iter_mut().zip(input).zip(weights) {
                            *sum += x * weight;
                        }
                    }
                    if op.silu {
                        for x in out {
                            *x *= sigmoid(*x);
                        }
                    }
                },
            );
            for row in segment.len.saturating_sub(count - 1)..segment.len {
                history[place(row)..][..channels].copy_from_slice(x.row(row));
            }
            first_row += segment.len;
        }
    }

    /// A head is a task. Its matrix lies in strips of 32 columns, whose sums fit in registers.
    pub fn gated_delta(self, op: &Delta, constants: &[Vec<f32>], slots: &mut Pages, out: &mut [f32]) {
        let (call, Delta { size, key_heads, .. }) = (self.call, *op);
        let ([rate, a_bias, norm], out) = ([0, 1, 2].map(|at| &constants[at]), Disjoint::new(out));
        let ([mixed, z, a, b], mut rows) = ([op.qkv, op.z, op.a, op.b].map(|x| call.rows(x)), 0..0);
        for segment in &call.step.segments {
            rows = rows.end..rows.end + segment.len;
            self.pool.run_on_rows(
                slots.slot(segment, segment.position),
                size * size,
                1,
                |first, matrices| {
                    for (head, matrix) in (first..).zip(matrices.chunks_exact_mut(size * size)) {
                        let key_head = op.key_head_of(head);
                        for row in rows.clone() {
                            let part = |index: usize| &mixed.row(row)[index * size..][..size];
                            let a = a.row(row)[head] + a_bias[head];
                            let update = Update {
                                q: part(key_head),
                                k: part(key_heads + key_head),
                                v: part(2 * key_heads + head),
                                decay: (rate[head] * softplus(a)).exp(),
                                beta: sigmoid(b.row(row)[head]),
                            };
                            let at = row * self.width + head * size;
                            // SAFETY: these columns are this head's alone.
                            let out = unsafe { out.slice(at..at + size) };
                            enter!(self.simd, {
                                update.apply(self.simd, matrix, out);
                                gate(&z.row(row)[head * size..][..size], norm, op.eps, out);
                            });
                        }
                    }
                },
            );
        }
    }

    /// A head is a task. Its matrix lies by columns, in strips of a row for each lane, so that no sum goes across lanes.
    pub fn selective_scan(self, op: &Scan, constants: &[Vec<f32>], slots: &mut Pages, out: &mut [f32]) {
        let (Self { simd: s, call, .. }, sizes @ ScanSizes { head_dim, state_size, .. }) = (self, op.sizes);
        let ([rate, dt_bias, skip], out) = ([0, 1, 2].map(|at| &constants[at]), Disjoint::new(out));
        let ([xbc, z, dt], mut rows) = ([op.xbc, op.z, op.dt].map(|x| call.rows(x)), 0..0);
        for segment in &call.step.segments {
            rows = rows.end..rows.end + segment.len;
            let (matrices, len) = (slots.slot(segment, segment.position), head_dim * state_size);
            self.pool.run_on_rows(matrices, len, 1, |first, matrices| {
                for (head, matrix) in (first..).zip(matrices.chunks_exact_mut(len)) {
                    for row in rows.clone() {
                        let [x, b, c] = sizes.starts(head).map(|start| &xbc.row(row)[start..]);
                        let (step, at) = (softplus(dt.row(row)[head] + dt_bias[head]), head * head_dim);
                        // SAFETY: these columns are this head's alone.
                        let out =
                            unsafe { out.slice(row * self.width + at..row * self.width + at + head_dim) };
                        let decay = (rate[head] * step).exp();
                        enter!(s, {
                            for (number, strip) in matrix.chunks_exact_mut(S::LANES * state_size).enumerate()
                            {
                                let taken = s.mul(s.load(&x[number * S::LANES..]), s.splat(step));
                                let read = scan_strip(s, strip, [b, c], taken, s.splat(decay));
                                s.store(read, &mut out[number * S::LANES..]);
                            }
                            for ((out, x), &z) in out.iter_mut().zip(x).zip(&z.row(row)[at..]) {
                                *out = (*out + skip[head] * x) * z * sigmoid(z);
                            }
                        });
                    }
                }
            });
        }
    }
}

/// Lets a strip decay, adds `taken ⊗ b`, and gives its product with `c`.
#[inline(always)]
fn scan_strip<S: Simd>(
    s: S,
    strip: &mut [f32],
    [b, c]: [&[f32]; 2],
    taken: S::Floats,
    decay: S::Floats,
) -> S::Floats {
    // Several sums, so that none waits for its last term.
    let mut sums = [s.splat(0.0); 4];
    let factors = b.as_chunks::<4>().0.iter().zip(c.as_chunks::<4>().0);
    for (columns, (b, c)) in strip.chunks_exact_mut(4 * S::LANES).zip(factors) {
        for i in 0..4 {
            let column = &mut columns[i * S::LANES..];
            let entries = s.mul_add(s.load(column), decay, s.mul(taken, s.splat(b[i])));
            s.store(entries, column);
            sums[i] = s.mul_add(entries, s.splat(c[i]), sums[i]);
        }
    }
    s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

#[inline(always)]
fn gate(z: &[f32], norm: &[f32], eps: f32, out: &mut [f32]) {
    let squares = fold(out, 0.0, |x| x * x, |a, b| a + b);
    let factor = 1.0 / (squares / z.len() as f32 + eps).sqrt();
    for ((out, &z), weight) in out.iter_mut().zip(z).zip(norm) {
        *out *= factor * weight * z * sigmoid(z);
    }
}

/// What one token does to one head.
struct Update<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    decay: f32,
    beta: f32,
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
                let error = s.mul_add(*change, s.splat(-self.decay * k_factor), v);
                *change = s.mul(error, s.splat(self.beta * k_factor));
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
