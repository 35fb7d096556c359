//! Checks one op, with the maps that are fused after it, at its real size: the GPU runs it on made-up operands, and the
//! CPU's reference computes a sample of its result.

use std::collections::BTreeMap;

use half::{bf16, f16};
use pewter_gpu::{Buffer, Gpu, Plan, Queue};
use pewter_graph::blocks::Random;
use pewter_graph::{DType, Error, Function, Graph, Op, Origin, Result, Tensor};

use super::trial::{DENSE_LIMIT, QUANTIZED_LIMIT, decoded, is_close};

/// Each operand repeats with this period: a prime, so that no stride keeps in step with it.
const PERIOD: usize = 16_381;
/// Enough to meet every row and every column of a tile.
const SAMPLES: usize = 128;
const SAMPLE_LEN: usize = 17;
/// Fewer samples are taken once the reference has read this many elements.
const MAX_READS: u64 = 20_000_000;

pub(super) struct SpotCheck<'a> {
    graph: &'a Graph,
    out: Tensor,
    slots: BTreeMap<usize, Contents>,
    samples: Vec<Sample>,
    limit: f64,
}

/// What a slot is filled with.
struct Contents {
    dtype: DType,
    len: usize,
    pattern: Vec<f32>,
}

/// Neighbours in the result, from element `start` of its memory.
struct Sample {
    start: usize,
    expected: Vec<f32>,
}

fn slot_of(graph: &Graph, tensor: Tensor) -> Option<usize> {
    if let Origin::External(slot) = graph.info(tensor).origin { Some(slot) } else { None }
}

fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    match dtype {
        DType::U32 => values.iter().flat_map(|&id| (id as u32).to_le_bytes()).collect(),
        DType::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        DType::BF16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        _ => bytemuck::cast_slice(values).to_vec(),
    }
}

impl<'a> SpotCheck<'a> {
    pub fn new(graph: &'a Graph) -> Result<Self> {
        let out = graph.nodes().last().and_then(|node| node.output);
        let out = out.ok_or_else(|| Error::Invalid("a spot check needs a result".into()))?;
        let is_bound = |tensor: Tensor, place: usize| {
            let mut ops = graph.nodes().iter().map(|node| &node.op);
            ops.any(|op| matches!(op, Op::Map { function: Function::Clamp, operands } if operands[place] == tensor))
        };
        let mut slots: BTreeMap<usize, Contents> = BTreeMap::new();
        for tensor in graph.nodes().iter().flat_map(|node| node.op.inputs()).chain([out]) {
            let (Some(slot), info) = (slot_of(graph, tensor), graph.info(tensor)) else { continue };
            let mut random = Random(slot as u64 + 1);
            let bounds = [1, 2].map(|place| is_bound(tensor, place));
            let mut value = || match (&graph.nodes()[0].op, info.dtype) {
                // A kernel that writes nothing must not pass.
                _ if tensor == out => f32::NAN,
                (&Op::Embed { table, .. }, DType::U32) => random
                    .below(graph.info(table).shape.fixed_dims().map_or(1, |dims| dims[0].min(1 << 24)))
                    as f32,
                _ => {
                    // These are exact in every type. Only a mask wants zeros, which as factors would hide all else.
                    let value = (random.below(257) as f32 - 128.0) / 128.0;
                    let small = if matches!(graph.nodes()[0].op, Op::Attention(_)) { 0.0 } else { 0.5 };
                    // So would a clamp whose bounds cross.
                    match bounds {
                        [true, _] => -0.75,
                        [_, true] => 0.875,
                        _ if value.abs() > 0.05 => value,
                        _ => small,
                    }
                }
            };
            let fresh =
                || Contents { dtype: info.dtype, len: 0, pattern: (0..PERIOD).map(|_| value()).collect() };
            let dims = info.shape.fixed_dims().unwrap_or_default();
            let last: usize = dims.iter().zip(&info.strides).map(|(dim, stride)| (dim - 1) * stride).sum();
            let contents = slots.entry(slot).or_insert_with(fresh);
            contents.len = contents.len.max(info.offset + last + 1);
        }
        let quantized = graph.weights().any(|(_, weight)| weight.dtype().is_quantized());
        let limit = if quantized { QUANTIZED_LIMIT } else { DENSE_LIMIT };
        let mut check = Self { graph, out, slots, samples: Vec::new(), limit };
        check.samples = check.sample()?;
        Ok(check)
    }

    fn sample(&self) -> Result<Vec<Sample>> {
        let (info, reads) = (self.graph.info(self.out), std::cell::Cell::new(0));
        let read = |tensor: Tensor, at: usize| {
            reads.set(reads.get() + 1);
            slot_of(self.graph, tensor).map_or(f64::NAN, |slot| self.slots[&slot].pattern[at % PERIOD].into())
        };
        let dims = info.shape.fixed_dims().unwrap_or_default();
        let (outer, columns) = (&dims[..dims.len() - 1], info.shape.innermost());
        let (rows, len): (usize, _) = (outer.iter().product(), SAMPLE_LEN.min(columns));
        // From the end, where tiles are ragged, and in odd steps, which meet every remainder.
        let spread = |count: usize, sample: usize| count - 1 - sample * ((count / SAMPLES) | 1) % count;
        let stages = (0..self.graph.nodes().len()).map(|node| self.graph.stage(node..node + 1));
        let (stages, mut samples) = (stages.collect::<Result<Vec<_>>>()?, Vec::new());
        for sample in
            (0..SAMPLES.min(rows * columns.div_ceil(len) * 2)).take_while(|_| reads.get() < MAX_READS)
        {
            let (mut row, mut index) = (spread(rows, sample), vec![0; outer.len()]);
            for (coordinate, dim) in index.iter_mut().zip(outer).rev() {
                (*coordinate, row) = (row % dim, row / dim);
            }
            let first = spread(columns - len + 1, sample * 37 % SAMPLES);
            // A map needs only the same elements of the result before it.
            let (mut before, mut expected) = (None, Vec::<f32>::new());
            for (node, stage) in self.graph.nodes().iter().zip(&stages) {
                let read = |tensor: Tensor, at: usize| match before == Some(tensor) {
                    true => f64::from(expected[at % columns - first]),
                    false => read(tensor, at),
                };
                let exact = pewter_cpu::reference_row(stage, &read, &index, first..first + len)?;
                let dtype = self.graph.info(node.output.unwrap_or(self.out)).dtype;
                let rounded = encode(dtype, &Vec::from_iter(exact.into_iter().map(|value| value as f32)));
                (before, expected) = (node.output, decoded(dtype, &rounded));
            }
            let place = index.iter().chain([&first]).zip(&info.strides).map(|(index, stride)| index * stride);
            samples.push(Sample { start: info.offset + place.sum::<usize>(), expected });
        }
        Ok(samples)
    }

    /// It has a queue of its own, so that the caller's batch stays whole.
    pub fn passes_on(&self, gpu: &Gpu) -> Result<bool> {
        let ((plan, weights), mut queue, mut buffers) =
            (Plan::new(gpu, self.graph)?, Queue::new(gpu)?, BTreeMap::new());
        for (&slot, Contents { dtype, len, pattern }) in &self.slots {
            let bytes = dtype.bytes(*len);
            let buffer = Buffer::new(gpu, bytes.next_multiple_of(16))?;
            let periods = encode(*dtype, pattern).repeat(2 * len.div_ceil(2 * PERIOD).min(16));
            for start in (0..bytes).step_by(periods.len()) {
                queue.write(&buffer, start, &periods[..periods.len().min(bytes - start)])?;
            }
            buffers.insert(slot, buffer);
        }
        let weights = weights.pin(&mut queue)?;
        queue.run(&plan, &Vec::from_iter(buffers.values()), Some(&weights))?;

        let info = self.graph.info(self.out);
        let (size, step) = (info.dtype.block_bytes(), info.strides[info.strides.len() - 1]);
        let result = &buffers[&slot_of(self.graph, self.out).unwrap_or_default()];
        let (mut found, mut expected) = (Vec::new(), Vec::new());
        for sample in &self.samples {
            let mut bytes = vec![0; ((sample.expected.len() - 1) * step + 1) * size];
            queue.read(result, sample.start * size, &mut bytes)?;
            found.extend(decoded(info.dtype, &bytes).into_iter().step_by(step.max(1)));
            expected.extend(&sample.expected);
        }
        Ok(is_close(&found, &expected, self.limit))
    }
}
