//! Each op as its definition reads, with sums in f64. Speed is no aim here.
//!
//! A page holds, for each of its tokens, the keys of all heads and then the values.

use half::f16;
use pewter_graph::{
    Activation, BinaryOp, Capacity, Graph, Node, Op, PAGE_TOKENS, Result, Rope, RopePairs, State, StateId,
    Step, Tensor, Weight,
};

use crate::program::{Executor, Memory, has_work, shape_of, weight_of};
use crate::simd::Portable;

/// Rows of a weight that are read at a time.
const DECODED_ROWS: usize = 16;

pub struct Reference {
    graph: Graph,
}

impl Reference {
    pub fn new(graph: &Graph) -> Self {
        Self { graph: graph.clone() }
    }
}

impl Executor for Reference {
    fn reserve(&mut self, _: Capacity) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, node: usize, step: &Step, memory: &mut Memory) -> Result<Option<&str>> {
        let node @ Node { op, output, .. } = &self.graph.nodes()[node];
        let shape = shape_of(&self.graph, node);
        if !has_work(op, shape, step) {
            return Ok(None);
        }
        let width = shape.row_len();
        match *output {
            Some(output) => {
                memory.produce(output, step, |memory, out| compute(op, step, memory, out, width))?
            }
            None => compute(op, step, memory, &mut [], width)?,
        }
        Ok(Some(op.name()))
    }
}

fn compute(op: &Op, step: &Step, memory: &mut Memory, out: &mut [f32], width: usize) -> Result<()> {
    let rows = out.chunks_exact_mut(width).enumerate();
    match *op {
        Op::Embed { table } => {
            for (row, out) in rows {
                let id = memory.token_ids[row];
                out.copy_from_slice(&weight_of(&memory.graph, table).slice_rows(id..id + 1)?.to_f32()?);
            }
        }
        Op::SelectOutputs { x } => {
            rows.for_each(|(row, out)| out.copy_from_slice(memory.rows(x).row(step.outputs[row] as usize)));
        }
        Op::Copy { x } => copy(memory, x, out),
        Op::RmsNorm { x, weight, eps } => {
            let weight = weight_of(&memory.graph, weight).to_f32()?;
            rows.for_each(|(row, out)| rms_norm(memory.rows(x).row(row), &weight, eps, out));
        }
        Op::Linear { x, weight, bias } => {
            let bias = bias.map(|bias| weight_of(&memory.graph, bias).to_f32()).transpose()?;
            linear(memory, x, weight_of(&memory.graph, weight), bias.as_deref(), out)?;
        }
        Op::Gated { gate, up, activation: Activation::Silu } => {
            let silu_times = |gate: f64, up: f64| gate / (1.0 + (-gate).exp()) * up;
            rows.for_each(|(row, out)| {
                pairwise(memory.rows(gate).row(row), memory.rows(up).row(row), out, silu_times)
            });
        }
        Op::Binary { op, a, b } => {
            let combine = |a: f64, b: f64| match op {
                BinaryOp::Add => a + b,
                BinaryOp::Mul => a * b,
            };
            rows.for_each(|(row, out)| {
                pairwise(memory.rows(a).row(row), memory.rows(b).row(row), out, combine)
            });
        }
        Op::Rope { x, ref rope } => {
            let head_dim = memory.graph.info(x).shape.last();
            for ((row, out), (_, position)) in rows.zip(step.positions()) {
                out.copy_from_slice(memory.rows(x).row(row));
                out.chunks_exact_mut(head_dim).for_each(|head| rotate(head, rope, position));
            }
        }
        Op::CacheWrite { k, v, state } => cache_write(memory, k, v, state, step),
        Op::Attention { q, state, scale, window } => {
            for ((row, out), (segment, position)) in rows.zip(step.positions()) {
                let first = window.map_or(0, |window| (position + 1).saturating_sub(window));
                let pages = &memory.pages[state.index()];
                let entry = |at: usize| {
                    let page = pages.page(segment.pages[at / PAGE_TOKENS]);
                    let len = page.len() / PAGE_TOKENS;
                    &page[at % PAGE_TOKENS * len..][..len]
                };
                let seen: Vec<&[f16]> = (first..=position).map(entry).collect();
                attend(memory.rows(q).row(row), &seen, memory.graph.states()[state.index()], scale, out);
            }
        }
        Op::Sample { logits } => memory.sample(Portable, logits, step, out),
    }
    Ok(())
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn pairwise(a: &[f32], b: &[f32], out: &mut [f32], combine: impl Fn(f64, f64) -> f64) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = combine(a.into(), b.into()) as f32;
    }
}

fn copy(memory: &Memory, x: Tensor, out: &mut [f32]) {
    let (info, values) = (memory.graph.info(x), memory.values(x));
    let dense = info.shape.dense_strides();
    for (index, out) in out.iter_mut().enumerate() {
        let (mut rest, mut at) = (index, 0);
        for (dense, stride) in dense.iter().zip(&info.strides) {
            at += rest / dense * stride;
            rest %= dense;
        }
        *out = values[at];
    }
}

fn rms_norm(x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    for (x, out) in x.chunks_exact(weight.len()).zip(out.chunks_exact_mut(weight.len())) {
        let rms = (dot(x, x) / x.len() as f64 + f64::from(eps)).sqrt();
        pairwise(x, weight, out, |x, weight| x / rms * weight);
    }
}

fn linear(memory: &Memory, x: Tensor, weight: &Weight, bias: Option<&[f32]>, out: &mut [f32]) -> Result<()> {
    for first in (0..weight.rows()).step_by(DECODED_ROWS) {
        let decoded = weight.slice_rows(first..weight.rows().min(first + DECODED_ROWS))?.to_f32()?;
        for (n, decoded) in (first..).zip(decoded.chunks_exact(weight.columns())) {
            let bias = bias.map_or(0.0, |bias| f64::from(bias[n]));
            for (row, out) in out.chunks_exact_mut(weight.rows()).enumerate() {
                out[n] = (dot(memory.rows(x).row(row), decoded) + bias) as f32;
            }
        }
    }
    Ok(())
}

fn rotate(head: &mut [f32], rope: &Rope, position: usize) {
    for (pair, &frequency) in rope.frequencies.iter().enumerate() {
        let (first, second) = match rope.pairs {
            RopePairs::Halves => (pair, pair + rope.frequencies.len()),
            RopePairs::Adjacent => (2 * pair, 2 * pair + 1),
        };
        // The angle is an f32, as it was when the models were trained.
        let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
        let (a, b, scale) = (f64::from(head[first]), f64::from(head[second]), f64::from(rope.scale));
        head[first] = ((a * cos - b * sin) * scale) as f32;
        head[second] = ((a * sin + b * cos) * scale) as f32;
    }
}

fn cache_write(memory: &mut Memory, k: Tensor, v: Tensor, state: StateId, step: &Step) {
    for (row, (segment, position)) in step.positions().enumerate() {
        let values = memory.rows(k).row(row).iter().chain(memory.rows(v).row(row));
        let entry: Vec<f16> = values.map(|value| f16::from_f32(value.clamp(-65504.0, 65504.0))).collect();
        let page = memory.pages[state.index()].page_mut(segment.pages[position / PAGE_TOKENS]);
        page[position % PAGE_TOKENS * entry.len()..][..entry.len()].copy_from_slice(&entry);
    }
}

/// One token's attention over the cache entries that it sees.
fn attend(q: &[f32], seen: &[&[f16]], state: State, scale: f32, out: &mut [f32]) {
    let State { kv_heads, head_dim } = state;
    let group = q.len() / head_dim / kv_heads;
    for (head, (q, out)) in q.chunks_exact(head_dim).zip(out.chunks_exact_mut(head_dim)).enumerate() {
        let key_at = head / group * head_dim;
        let value_at = key_at + kv_heads * head_dim;
        let score = |entry: &&[f16]| {
            let products = q.iter().zip(&entry[key_at..]).map(|(&q, key)| f64::from(q) * key.to_f64());
            products.sum::<f64>() * f64::from(scale)
        };
        let scores: Vec<f64> = seen.iter().map(score).collect();
        let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - top).exp()).collect();
        let total: f64 = weights.iter().sum();
        for (i, out) in out.iter_mut().enumerate() {
            let terms = weights.iter().zip(seen).map(|(weight, entry)| weight * entry[value_at + i].to_f64());
            *out = (terms.sum::<f64>() / total) as f32;
        }
    }
}
