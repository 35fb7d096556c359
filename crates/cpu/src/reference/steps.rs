//! The ops that depend on a step, a token at a time.
//!
//! A page holds, for each of its tokens, the keys of all heads and then the values.

use half::f16;
use pewter_graph::{
    Attention, Cache, CausalConv, DType, Delta, Graph, Keys, Op, PAGE_TOKENS, Result, Rope, RopePairs, Scan,
    ScanSizes, Segment, Tensor, blocks,
};

use super::experts;
use super::rows::{attention_weights, is_in_sight};
use crate::executor::{Call, weight_of};
use crate::memory::Pages;
use crate::sample::{Sampler, token_id};
use crate::simd::Portable;

pub fn run(call: Call, pages: &mut Pages, out: &mut [f32]) -> Result<()> {
    let (Call { graph, step, .. }, info) = (call, call.info());
    let segments = step.segments_of(info.shape.rows);
    let rows = out.chunks_exact_mut(info.shape.row_len()).zip(tokens_of(&segments)).enumerate();
    match call.node.op {
        Op::Embed { table, .. } | Op::HostRows { table } | Op::EmbedPositions { table } => {
            let (table, last) = (weight_of(graph, table), weight_of(graph, table).rows() - 1);
            for (row, (out, (segment, index))) in rows {
                let id = match call.node.op {
                    Op::EmbedPositions { .. } => last.min(segment.position + index),
                    _ => token_id(step.tokens[row], call.drawn),
                };
                out.copy_from_slice(&table.rows_to_f32(id, 1)?);
            }
        }
        Op::SelectOutputs { x } => {
            for (row, (out, _)) in rows {
                out.copy_from_slice(call.rows(x).row(step.outputs[row] as usize));
            }
        }
        Op::Rope { x, ref rope } => {
            for (row, (out, (segment, index))) in rows {
                out.copy_from_slice(call.rows(x).row(row));
                out.chunks_exact_mut(info.shape.last())
                    .for_each(|head| rotate(&mut head[rope.first..], rope, segment, index));
            }
        }
        Op::CacheWrite { k, v, state } => {
            for (row, (segment, index)) in tokens_of(&segments).enumerate() {
                let values = [call.rows(k).row(row), v.map_or(&[], |v| call.rows(v).row(row))].concat();
                store(&values, (graph.cache(state), pages), segment, segment.position + index);
            }
        }
        Op::Attention(ref op @ Attention { keys: Keys::Cached(state), .. }) => {
            for (row, (out, token)) in rows {
                attend(op, graph, (graph.cache(state), pages), call.rows(op.q).row(row), token, out)?;
            }
        }
        Op::CausalConv(ref op) => convolve(op, call, pages, out)?,
        Op::GatedDelta(ref op) => gated_delta(op, call, pages, out)?,
        Op::SelectiveScan(ref op) => selective_scan(op, call, pages, out)?,
        Op::HeadLinear { x, weight } => {
            let (stack, n) = (weight_of(graph, weight), info.shape.last());
            for (row, (out, _)) in rows {
                for (head, out) in out.chunks_exact_mut(n).enumerate() {
                    let (x, matrix) = (wide(call.head(x, row, head)), wide(&stack.rows_to_f32(head * n, n)?));
                    out.iter_mut()
                        .zip(matrix.chunks(x.len()))
                        .for_each(|(out, row)| *out = dot(row, &x) as f32);
                }
            }
        }
        Op::JoinHeads { a, b } => {
            for (row, (out, _)) in rows {
                for (head, out) in out.chunks_exact_mut(info.shape.last()).enumerate() {
                    out.copy_from_slice(&[a, b].map(|x| call.head(x, row, head)).concat());
                }
            }
        }
        Op::Route(ref op) => {
            for (row, (out, _)) in rows {
                experts::route(op, call, row, out)?;
            }
        }
        Op::Experts(ref op) => {
            for (row, (out, _)) in rows {
                experts::experts(op, call, row, out)?;
            }
        }
        Op::Sample { logits } => Sampler::default().run(Portable, call, logits, out),
        ref op => unreachable!("{} does not depend on a step", op.name()),
    }
    Ok(())
}

/// Each token's segment, and its index there.
fn tokens_of(segments: &[Segment]) -> impl Iterator<Item = (&Segment, usize)> {
    segments.iter().flat_map(|segment| (0..segment.len).map(move |index| (segment, index)))
}

fn rotate(head: &mut [f32], rope: &Rope, segment: &Segment, index: usize) {
    for (pair, &frequency) in rope.frequencies.iter().enumerate() {
        let (first, second) = match rope.pairs {
            RopePairs::Halves => (pair, pair + rope.frequencies.len()),
            RopePairs::Adjacent => (2 * pair, 2 * pair + 1),
        };
        // The angle is an f32, as it was when the models were trained.
        let (sin, cos) = f64::from(rope.position(pair, segment, index) as f32 * frequency).sin_cos();
        let (a, b, scale) = (f64::from(head[first]), f64::from(head[second]), f64::from(rope.scale));
        head[first] = ((a * cos - b * sin) * scale) as f32;
        head[second] = ((a * sin + b * cos) * scale) as f32;
    }
}

/// Stores one token's keys and values.
fn store(values: &[f32], (cache, pages): (Cache, &mut Pages), segment: &Segment, position: usize) {
    let values = Vec::from_iter(values.iter().map(|value| value.clamp(-65504.0, 65504.0)));
    let entry: Vec<u8> = match cache.dtype {
        DType::Q8_0 => values.chunks_exact(DType::Q8_0.block_len()).flat_map(q8_0_block).collect(),
        _ => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
    };
    let page = bytemuck::cast_slice_mut(pages.page_mut(cache.unit_of(segment, position / PAGE_TOKENS)));
    page[position % PAGE_TOKENS * entry.len()..][..entry.len()].copy_from_slice(&entry);
}

fn q8_0_block(values: &[f32]) -> impl Iterator<Item = u8> {
    // In this order a NaN is the largest.
    let step = values.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap_or(0.0) / 127.0;
    let codes = values.iter().map(move |value| (value * step.recip()).round() as i8 as u8);
    f16::from_f32(step).to_le_bytes().into_iter().chain(codes)
}

/// One token's attention over a cache.
fn attend(
    op: &Attention,
    graph: &Graph,
    (cache, pages): (Cache, &Pages),
    q: &[f32],
    (segment, index): (&Segment, usize),
    out: &mut [f32],
) -> Result<()> {
    let Cache { kv_heads, key_dim, value_dim, .. } = cache;
    let entry = |at: usize| {
        let page: &[u8] = bytemuck::cast_slice(pages.page(cache.unit_of(segment, at / PAGE_TOKENS)));
        let (len, mut entry) =
            (cache.bytes_per_token(), vec![0.0; kv_heads * cache.stored_dims().iter().sum::<usize>()]);
        blocks::decode(cache.dtype, &page[at % PAGE_TOKENS * len..][..len], &mut entry);
        entry
    };
    let position = segment.position + index;
    let ahead = position + 1..=if op.two_way { segment.last_seen(position) } else { position };
    let seen = (0..cache.keys(segment)).filter(|&key| is_in_sight(op, position as isize, key)).chain(ahead);
    let (seen, group) = (Vec::from_iter(seen.map(entry)), q.len() / key_dim / kv_heads);
    for (head, (q, out)) in q.chunks_exact(key_dim).zip(out.chunks_exact_mut(value_dim)).enumerate() {
        let key_at = head / group * key_dim;
        let value_at = if cache.latent { key_at } else { kv_heads * key_dim + head / group * value_dim };
        let product = |entry: &Vec<f32>| {
            q.iter().zip(&entry[key_at..]).map(|(&q, &key)| f64::from(q) * f64::from(key)).sum()
        };
        let weights = attention_weights(graph, op, head, seen.iter().map(product))?;
        for (i, out) in out.iter_mut().enumerate() {
            let terms =
                weights.iter().zip(&seen).map(|(weight, entry)| weight * f64::from(entry[value_at + i]));
            *out = terms.sum::<f64>() as f32;
        }
    }
    Ok(())
}

/// A slot holds the latest inputs, oldest first.
fn convolve(op: &CausalConv, call: Call, slots: &mut Pages, out: &mut [f32]) -> Result<()> {
    let Call { graph, step, .. } = call;
    let (weight, channels) = (weight(graph, op.weight)?, call.rows(op.x).width);
    let bias = op.bias.map_or_else(|| Ok(vec![0.0; channels]), |bias| self::weight(graph, bias))?;
    for ((row, (segment, position)), out) in step.positions().enumerate().zip(out.chunks_exact_mut(channels))
    {
        let history = slots.slot(segment, position);
        history.copy_within(channels.., 0);
        history[weight.len() - channels..].copy_from_slice(call.rows(op.x).row(row));
        for (channel, weight) in weight.chunks_exact(weight.len() / channels).enumerate() {
            let inputs = Vec::from_iter(history[channel..].iter().step_by(channels).copied().map(f64::from));
            let sum = dot(weight, &inputs) + bias[channel];
            out[channel] = if op.silu { sum * sigmoid(sum) } else { sum } as f32;
        }
    }
    Ok(())
}

/// A slot holds the matrices.
fn gated_delta(op: &Delta, call: Call, slots: &mut Pages, out: &mut [f32]) -> Result<()> {
    let (Delta { heads, size, .. }, Call { graph, step, .. }) = (*op, call);
    let (rate, a_bias, norm) = (weight(graph, op.rate)?, weight(graph, op.a_bias)?, weight(graph, op.norm)?);
    for ((row, (segment, position)), out) in
        step.positions().enumerate().zip(out.chunks_exact_mut(heads * size))
    {
        let matrices = slots.slot(segment, position);
        let [mixed, z, a, b] = [op.qkv, op.z, op.a, op.b].map(|x| wide(call.rows(x).row(row)));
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

/// A slot holds the matrices.
fn selective_scan(op: &Scan, call: Call, slots: &mut Pages, out: &mut [f32]) -> Result<()> {
    let (sizes @ ScanSizes { head_dim, state_size, .. }, Call { graph, step, .. }) = (op.sizes, call);
    let (rate, dt_bias, skip) =
        (weight(graph, op.rate)?, weight(graph, op.dt_bias)?, weight(graph, op.skip)?);
    for ((row, (segment, position)), out) in
        step.positions().enumerate().zip(out.chunks_exact_mut(sizes.width()))
    {
        let [xbc, z, dt] = [op.xbc, op.z, op.dt].map(|x| wide(call.rows(x).row(row)));
        for (at, entries) in slots.slot(segment, position).chunks_exact_mut(state_size).enumerate() {
            let head = at / head_dim;
            let ([_, b, c], step) = (sizes.starts(head), softplus(dt[head] + dt_bias[head]));
            for (entry, b) in entries.iter_mut().zip(&xbc[b..]) {
                *entry = (f64::from(*entry) * (rate[head] * step).exp() + step * xbc[at] * b) as f32;
            }
            out[at] =
                ((dot(&wide(entries), &xbc[c..]) + skip[head] * xbc[at]) * z[at] * sigmoid(z[at])) as f32;
        }
    }
    Ok(())
}

pub fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

pub fn weight(graph: &Graph, tensor: Tensor) -> Result<Vec<f64>> {
    Ok(wide(&weight_of(graph, tensor).to_f32()?))
}

/// `x` over the root of a function of its sum of squares.
fn over_root(x: &[f64], of_squares: impl Fn(f64) -> f64) -> Vec<f64> {
    let root = of_squares(dot(x, x)).sqrt();
    x.iter().map(|x| x / root).collect()
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
