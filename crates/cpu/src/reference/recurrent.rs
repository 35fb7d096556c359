//! The ops that carry a state from token to token, a token at a time.

use pewter_graph::{CausalConv, Delta, Result, Segment, Step, Tensor};

use crate::memory::Pages;
use crate::program::{Memory, weight_of};

/// A slot holds the latest inputs, oldest first.
pub fn convolve(
    op: &CausalConv,
    step: &Step,
    memory: &Memory,
    slots: &mut Pages,
    out: &mut [f32],
) -> Result<()> {
    let (weight, channels) = (weight(memory, op.weight)?, memory.rows(op.x).width);
    let bias = op.bias.map_or_else(|| Ok(vec![0.0; channels]), |bias| self::weight(memory, bias))?;
    for ((row, (segment, position)), out) in step.positions().enumerate().zip(out.chunks_exact_mut(channels))
    {
        let history = slot_values(slots, segment, position);
        history.copy_within(channels.., 0);
        history[weight.len() - channels..].copy_from_slice(memory.rows(op.x).row(row));
        for (channel, weight) in weight.chunks_exact(weight.len() / channels).enumerate() {
            let inputs = Vec::from_iter(history[channel..].iter().step_by(channels).copied().map(f64::from));
            let sum = dot(weight, &inputs) + bias[channel];
            out[channel] = if op.silu { sum * sigmoid(sum) } else { sum } as f32;
        }
    }
    Ok(())
}

/// A slot holds the matrices.
pub fn gated_delta(
    op: &Delta,
    step: &Step,
    memory: &Memory,
    slots: &mut Pages,
    out: &mut [f32],
) -> Result<()> {
    let Delta { heads, size, .. } = *op;
    let (rate, a_bias, norm) =
        (weight(memory, op.rate)?, weight(memory, op.a_bias)?, weight(memory, op.norm)?);
    for ((row, (segment, position)), out) in
        step.positions().enumerate().zip(out.chunks_exact_mut(heads * size))
    {
        let matrices = slot_values(slots, segment, position);
        let [mixed, z, a, b] = [op.qkv, op.z, op.a, op.b].map(|x| wide(memory.rows(x).row(row)));
        for (head, matrix) in matrices.chunks_exact_mut(size * size).enumerate() {
            let (key_head, part) = (op.key_head_of(head), |index: usize| &mixed[index * size..][..size]);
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

/// A sequence's state before its token at `position`.
pub fn slot_values<'a>(slots: &'a mut Pages, segment: &Segment, position: usize) -> &'a mut [f32] {
    let values = bytemuck::cast_slice_mut(slots.page_mut(segment.slot.expect("the step was validated")));
    if position == 0 {
        values.fill(0.0);
    }
    values
}

fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn weight(memory: &Memory, tensor: Tensor) -> Result<Vec<f64>> {
    Ok(wide(&weight_of(&memory.graph, tensor).to_f32()?))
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
