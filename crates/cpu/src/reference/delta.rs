//! [`Delta`], a token at a time. A slot holds the matrices, and then the latest inputs, oldest first.

use pewter_graph::{Delta, Result, State, Step};

use crate::memory::Pages;
use crate::program::{Memory, weight_of};

pub fn run(op: &Delta, step: &Step, memory: &Memory, slots: &mut Pages, out: &mut [f32]) -> Result<()> {
    let state @ State { kv_heads: heads, head_dim: size, .. } = memory.graph.states()[op.state.index()];
    let wide = |values: &[f32]| Vec::from_iter(values.iter().copied().map(f64::from));
    let weight = |tensor| weight_of(&memory.graph, tensor).to_f32().map(|values| wide(&values));
    let (taps, rate, a_bias, norm) =
        (weight(op.convolution)?, weight(op.rate)?, weight(op.a_bias)?, weight(op.norm)?);
    for ((row, (segment, position)), out) in
        step.positions().enumerate().zip(out.chunks_exact_mut(heads * size))
    {
        let slot: &mut [f32] = bytemuck::cast_slice_mut(slots.page_mut(state.unit_of(segment, 0)));
        if position == 0 {
            slot.fill(0.0);
        }
        let (matrices, history) = slot.split_at_mut(state.matrices_len());
        let mixed = convolve(history, memory.rows(op.qkv).row(row), &taps);
        let [z, a, b] = [op.z, op.a, op.b].map(|x| wide(memory.rows(x).row(row)));
        for (head, matrix) in matrices.chunks_exact_mut(size * size).enumerate() {
            let (key_head, part) =
                (op.key_head_of(head, heads), |index: usize| &mixed[index * size..][..size]);
            let q =
                over_root(part(key_head), |squares| (squares + f64::from(Delta::LENGTH_EPS)) * size as f64);
            let k =
                over_root(part(op.key_heads + key_head), |squares| squares + f64::from(Delta::LENGTH_EPS));
            let decay = (rate[head] * softplus(a[head] + a_bias[head])).exp();
            let mut read = Vec::new();
            for (column, v) in part(2 * op.key_heads + head).iter().enumerate() {
                let mut entries =
                    Vec::from_iter((0..size).map(|at| decay * f64::from(matrix[at * size + column])));
                let change = (v - dot(&k, &entries)) * sigmoid(b[head]);
                for (at, entry) in entries.iter_mut().enumerate() {
                    *entry += k[at] * change;
                    matrix[at * size + column] = *entry as f32;
                }
                read.push(dot(&q, &entries));
            }
            let normed = over_root(&read, |squares| squares / size as f64 + f64::from(op.eps));
            for (column, at) in (head * size..(head + 1) * size).enumerate() {
                out[at] = (normed[column] * norm[column] * z[at] * sigmoid(z[at])) as f32;
            }
        }
    }
    Ok(())
}

fn convolve(history: &mut [f32], input: &[f32], taps: &[f64]) -> Vec<f64> {
    let (channels, kept) = (input.len(), history.len() - input.len());
    history.copy_within(channels.., 0);
    history[kept..].copy_from_slice(input);
    let channel = |(channel, taps): (usize, &[f64])| {
        let sum =
            dot(taps, &Vec::from_iter(history[channel..].iter().step_by(channels).copied().map(f64::from)));
        sum * sigmoid(sum)
    };
    taps.chunks_exact(taps.len() / channels).enumerate().map(channel).collect()
}

/// `x` over the root of a function of its sum of squares.
fn over_root(x: &[f64], of_squares: impl Fn(f64) -> f64) -> Vec<f64> {
    let root = of_squares(dot(x, x)).sqrt();
    x.iter().map(|x| x / root).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
