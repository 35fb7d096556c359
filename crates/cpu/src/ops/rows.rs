//! The nodes that language models record have F32 rows, and kernels that are compiled for the widest vectors and read
//! their operands in place.

use pewter_graph::{Activation, Attention, Function, Graph, Keys, Node, Op, Result, Stack};

use super::quantized::{BLOCK_LEN, Packed};
use super::{GRAIN, Ops, attention, cache, dense};
use crate::array::Strided;
use crate::executor::{Call, weight_of};
use crate::math::sigmoid;
use crate::memory::Pages;
use crate::pool::Disjoint;
use crate::pool::Pool;
use crate::simd::{Simd, enter};

/// A node's small weights as f32, or `None` if it has no kernel for rows.
pub fn constants(graph: &Graph, node: &Node) -> Result<Option<Vec<Vec<f32>>>> {
    let weights = match node.op {
        _ if !graph.is_fusable(node) => return Ok(None),
        Op::Embed { .. } | Op::HostRows { .. } | Op::EmbedPositions { .. } => return Ok(None),
        Op::Map { function: Function::Gate(activation), .. } if activation != Activation::Silu => {
            return Ok(None);
        }
        Op::CausalConv(op) => return op.planes(graph).map(|(weights, bias)| Some(vec![weights, bias])),
        Op::GatedDelta(op) => vec![op.rate, op.a_bias, op.norm],
        Op::SelectiveScan(op) => vec![op.rate, op.dt_bias, op.skip],
        Op::Route(op) => [op.scales].into_iter().chain(op.bias).collect(),
        Op::Experts(op) => {
            let biases =
                |stack: Stack| stack.bias.map_or(Ok(Vec::new()), |bias| weight_of(graph, bias).to_f32());
            return op.stacks().into_iter().map(biases).collect::<Result<_>>().map(Some);
        }
        Op::Linear { bias, .. } => Vec::from_iter(bias),
        Op::Norm { norm, .. } => Vec::from_iter(norm.scale),
        Op::Attention(op) => Vec::from_iter(op.sinks),
        _ => Vec::new(),
    };
    weights.into_iter().map(|weight| weight_of(graph, weight).to_f32()).collect::<Result<_>>().map(Some)
}

/// An instruction set's kernels for rows.
pub trait RowKernels: Send + Sync {
    fn run(&self, ops: &mut Ops, call: Call, pages: &mut Pages, out: &mut [f32]) -> Result<()>;
}

impl<S: Simd> RowKernels for S {
    fn run(&self, ops: &mut Ops, call: Call, pages: &mut Pages, out: &mut [f32]) -> Result<()> {
        let (Call { graph, step, .. }, info, constants) =
            (call, call.info(), call.constants.unwrap_or_default());
        let (simd, pool, width) = (*self, &*ops.pool, info.shape.row_len());
        let (each_row, vector) = (EachRow { simd, pool, width, call }, constants.first().map(Vec::as_slice));
        match call.node.op {
            Op::SelectOutputs { x } => each_row
                .run(out, |row, out| out.copy_from_slice(call.rows(x).row(step.outputs[row] as usize))),
            Op::Norm { x, norm } => each_row.rms_norm(call.rows(x), &constants[0], norm.eps, out),
            Op::Linear { x: input, weight, .. } => {
                let (x, weight) = (call.rows(input), weight_of(graph, weight));
                if !weight.dtype().is_quantized() {
                    dense::multiply(simd, pool, x, weight, vector, out);
                    return Ok(());
                }
                let panels = call.panels.kept(weight);
                let (products, form) = (&ops.set.products, (input, weight.dtype()));
                let int8 = ops.int8.leading(out.len() / width * x.width / BLOCK_LEN)?;
                if ops.rounded.replace(form) != Some(form) {
                    products.quantize(pool, x, weight.dtype(), int8);
                }
                products.multiply(
                    pool,
                    weight,
                    width,
                    &[Packed { x: int8, panels, first_row: 0, bias: vector, out: Disjoint::new(out) }],
                )?;
            }
            Op::Map { function, ref operands } => {
                let operands = [call.rows(operands[0]), call.rows(operands[1])];
                match function {
                    Function::Add => each_row.pairwise(operands, out, |a, b| a + b),
                    Function::Mul => each_row.pairwise(operands, out, |a, b| a * b),
                    _ => each_row.pairwise(operands, out, |gate, up| gate * sigmoid(gate) * up),
                }
            }
            Op::Rope { x, ref rope } => each_row.rope(call.rows(x), rope, &mut ops.angles, out),
            Op::CacheWrite { k, v, state } => {
                cache::write(pool, call.rows(k), v.map(|v| call.rows(v)), graph.cache(state), step, pages)
            }
            Op::Attention(ref op @ Attention { keys: Keys::Cached(state), .. }) => {
                let (cache, segments) = (graph.cache(state), &step.segments_of(info.shape.rows));
                let inputs =
                    attention::Inputs { op, q: call.rows(op.q), sinks: vector, pages, cache, segments };
                if (cache.key_dim | cache.value_dim).is_multiple_of(S::LANES) {
                    ops.attention.run(simd, pool, &inputs, out)?;
                } else {
                    ops.attention.run(simd.narrow(), pool, &inputs, out)?;
                }
            }
            Op::CausalConv(ref op) => each_row.convolve(op, constants, pages, out),
            Op::GatedDelta(ref op) => each_row.gated_delta(op, constants, pages, out),
            Op::SelectiveScan(ref op) => each_row.selective_scan(op, constants, pages, out),
            Op::HeadLinear { x, weight } => ops.head_linear(simd, [x, weight], call, out)?,
            Op::JoinHeads { a, b } => each_row.run(out, |row, out| {
                for (head, out) in out.chunks_exact_mut(info.shape.last()).enumerate() {
                    let (first, second) = out.split_at_mut(graph.info(a).shape.last());
                    first.copy_from_slice(call.head(a, row, head));
                    second.copy_from_slice(call.head(b, row, head));
                }
            }),
            Op::Route(ref op) => each_row.route(op, constants, out),
            Op::Experts(ref op) => ops.experts(simd, op, call, out)?,
            Op::Sample { logits } => ops.sampler.run(simd.narrow(), call, logits, out),
            ref op => unreachable!("{} has no kernel for rows", op.name()),
        }
        Ok(())
    }
}

/// Shares out the rows of a node's result, which are `width` long.
#[derive(Clone, Copy)]
pub struct EachRow<'a, S> {
    pub simd: S,
    pub pool: &'a Pool,
    pub width: usize,
    pub call: Call<'a>,
}

impl<S: Simd> EachRow<'_, S> {
    /// Calls `kernel`, a closure marked `#[inline(always)]`, with each row of `out` and its number.
    pub fn run(self, out: &mut [f32], kernel: impl Fn(usize, &mut [f32]) + Sync) {
        self.pool.run_on_rows(out, self.width, GRAIN.div_ceil(self.width), |first, rows| {
            enter!(self.simd, {
                for (row, out) in rows.chunks_exact_mut(self.width).enumerate() {
                    kernel(first + row, out);
                }
            });
        });
    }

    fn pairwise(self, [a, b]: [Strided; 2], out: &mut [f32], combine: impl Fn(f32, f32) -> f32 + Sync) {
        self.run(
            out,
            #[inline(always)]
            |row, out| {
                for ((out, &a), &b) in out.iter_mut().zip(a.row(row)).zip(b.row(row)) {
                    *out = combine(a, b);
                }
            },
        );
    }
}
