//! Each op as its definition reads, with sums in f64. Speed is no aim here.
//!
//! A page holds, for each of its tokens, the keys of all heads and then the values.

mod recurrent;
mod rows;

use std::cell::OnceCell;

use half::{bf16, f16};
use pewter_graph::{
    Attention, Cache, Capacity, DType, Function, Graph, Keys, Node, Op, PAGE_TOKENS, Result, Rope, RopePairs,
    Segment, StateId, Step, Tensor, blocks,
};

use crate::array::Operands;
use crate::memory::Region;
use crate::program::{Executor, Memory, has_work, shape_of, weight_of};
use crate::simd::Portable;
pub(crate) use recurrent::slot_values;
pub use rows::reference_row;
use rows::{Definition, attention_weights, is_in_sight};

/// Rows of a linear's result that share each decoding of its weight.
const LINEAR_ROWS: usize = 64;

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
            Some(output) if !op.depends_on_step() => {
                memory.with_operands(output, step, |operands| run(op, operands))?
            }
            Some(output) => {
                memory.produce(output, step, |memory, out| compute(op, step, memory, out, width))?
            }
            None => compute(op, step, memory, &mut [], width)?,
        }
        Ok(Some(op.name()))
    }
}

/// Runs an op that does not depend on a step.
pub fn run(op: &Op, operands: &Operands<'_>) -> Result<()> {
    let (graph, out) = (operands.graph, operands.out);
    let keeps_bits = matches!(op, Op::Map { function: Function::Copy, operands }
        if graph.info(operands[0]).dtype == out.dtype());
    let arrays: Vec<_> = op.inputs().into_iter().map(|tensor| (tensor, OnceCell::new())).collect();
    let read = |tensor: Tensor, at: usize| {
        let (_, array) = arrays.iter().find(|(input, _)| *input == tensor).expect("an op reads its inputs");
        // Found only when read, since finding a weight may load it.
        let array = array.get_or_init(|| operands.get(tensor));
        let at = at - array.info.offset;
        if keeps_bits { array.bits(at).into() } else { array.value(at) }
    };
    let round = |value: f64| match out.dtype() {
        _ if keeps_bits => value as u32,
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        _ => (value as f32).to_bits(),
    };
    let (definition, (width, stride)) = (Definition { graph, read: &read }, out.axis(0));
    let rows = out.count() / width;
    let index_of = |mut row: usize| {
        let mut index = vec![0; out.rank() - 1];
        for (back, at) in (1..).zip(index.iter_mut().rev()) {
            (row, *at) = (row / out.axis(back).0, row % out.axis(back).0);
        }
        index
    };
    // Nothing is stored until all is computed, since the result may take an operand's place.
    let mut results = Region::<u32>::new(out.count())?;
    let batch =
        if matches!(op, Op::Linear { options, .. } if options.ids.is_none()) { LINEAR_ROWS } else { 1 };
    for (first, results) in (0..).step_by(batch).zip(results.chunks_mut(batch * width)) {
        let values = match *op {
            Op::Linear { x, weight, bias, options } => {
                let indices = Vec::from_iter((first..rows.min(first + batch)).map(index_of));
                definition.linear([x, weight], bias, options, &indices, 0..width)?
            }
            _ => definition.row(op, &index_of(first), 0..width)?,
        };
        results.iter_mut().zip(values).for_each(|(result, value)| *result = round(value));
    }
    for (row, results) in results.chunks_exact(width).enumerate() {
        let start: usize = index_of(row).iter().zip(&out.info.strides).map(|(at, stride)| at * stride).sum();
        for (column, &bits) in results.iter().enumerate() {
            // SAFETY: there is no other thread.
            unsafe { out.set_bits(start + column * stride, bits) };
        }
    }
    Ok(())
}

fn compute(op: &Op, step: &Step, memory: &mut Memory, out: &mut [f32], width: usize) -> Result<()> {
    let rows = out.chunks_exact_mut(width).enumerate();
    match *op {
        Op::Embed { table, .. } | Op::HostRows { table } => {
            for (row, out) in rows {
                let id = memory.token_ids[row];
                out.copy_from_slice(&weight_of(&memory.graph, table).slice_rows(id..id + 1)?.to_f32()?);
            }
        }
        Op::EmbedPositions { table } => {
            let table = weight_of(&memory.graph, table);
            for ((_, out), (_, position)) in rows.zip(step.positions()) {
                let id = position.min(table.rows() - 1);
                out.copy_from_slice(&table.slice_rows(id..id + 1)?.to_f32()?);
            }
        }
        Op::SelectOutputs { x } => {
            rows.for_each(|(row, out)| out.copy_from_slice(memory.rows(x).row(step.outputs[row] as usize)));
        }
        Op::Rope { x, ref rope } => {
            let shape = &memory.graph.info(x).shape;
            let (head_dim, segments) = (shape.last(), step.segments_of(shape.rows));
            for ((row, out), (segment, index)) in rows.zip(tokens_of(&segments)) {
                out.copy_from_slice(memory.rows(x).row(row));
                out.chunks_exact_mut(head_dim).for_each(|head| rotate(head, rope, segment, index));
            }
        }
        Op::CacheWrite { k, v, state } => cache_write(memory, k, v, state, step),
        Op::Attention(ref op @ Attention { keys: Keys::Cached(state), .. }) => {
            let segments = step.segments_of(memory.graph.info(op.q).shape.rows);
            for ((row, out), token) in rows.zip(tokens_of(&segments)) {
                attend(op, state, memory, memory.rows(op.q).row(row), token, out)?;
            }
        }
        Op::CausalConv(ref op) => {
            memory.with_pages(op.state, |memory, slots| recurrent::convolve(op, step, memory, slots, out))?
        }
        Op::GatedDelta(ref op) => memory
            .with_pages(op.state, |memory, slots| recurrent::gated_delta(op, step, memory, slots, out))?,
        Op::Sample { logits } => memory.sample(Portable, logits, step, out),
        _ => unreachable!("{} does not depend on a step", op.name()),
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

fn cache_write(memory: &mut Memory, k: Tensor, v: Tensor, state: StateId, step: &Step) {
    let segments = step.segments_of(memory.graph.info(k).shape.rows);
    for (row, (segment, index)) in tokens_of(&segments).enumerate() {
        let position = segment.position + index;
        let values = memory.rows(k).row(row).iter().chain(memory.rows(v).row(row));
        let values: Vec<f32> = values.map(|value| value.clamp(-65504.0, 65504.0)).collect();
        let entry: Vec<u8> = match memory.graph.cache(state).dtype {
            DType::Q8_0 => values.chunks_exact(DType::Q8_0.block_len()).flat_map(q8_0_block).collect(),
            _ => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        };
        let unit = memory.graph.cache(state).unit_of(segment, position / PAGE_TOKENS);
        let page = memory.pages[state.index()].page_mut(unit);
        let page: &mut [u8] = bytemuck::cast_slice_mut(page);
        page[position % PAGE_TOKENS * entry.len()..][..entry.len()].copy_from_slice(&entry);
    }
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
    state: StateId,
    memory: &Memory,
    q: &[f32],
    (segment, index): (&Segment, usize),
    out: &mut [f32],
) -> Result<()> {
    let cache @ Cache { kv_heads, key_dim, value_dim, .. } = memory.graph.cache(state);
    let entry = |at: usize| {
        let page: &[u8] =
            bytemuck::cast_slice(memory.pages[state.index()].page(cache.unit_of(segment, at / PAGE_TOKENS)));
        let (len, mut entry) = (cache.bytes_per_token(), vec![0.0; kv_heads * (key_dim + value_dim)]);
        blocks::decode(cache.dtype, &page[at % PAGE_TOKENS * len..][..len], &mut entry);
        entry
    };
    let position = segment.position + index;
    let seen = (0..cache.keys(segment)).filter(|&key| is_in_sight(op, position as isize, key));
    let (seen, group) = (Vec::from_iter(seen.map(entry)), q.len() / key_dim / kv_heads);
    for (head, (q, out)) in q.chunks_exact(key_dim).zip(out.chunks_exact_mut(value_dim)).enumerate() {
        let (key_at, value_at) = (head / group * key_dim, kv_heads * key_dim + head / group * value_dim);
        let product = |entry: &Vec<f32>| {
            q.iter().zip(&entry[key_at..]).map(|(&q, &key)| f64::from(q) * f64::from(key)).sum()
        };
        let weights = attention_weights(&memory.graph, op, head, seen.iter().map(product))?;
        for (i, out) in out.iter_mut().enumerate() {
            let terms =
                weights.iter().zip(&seen).map(|(weight, entry)| weight * f64::from(entry[value_at + i]));
            *out = terms.sum::<f64>() as f32;
        }
    }
    Ok(())
}
