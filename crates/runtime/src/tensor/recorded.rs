//! Runs a recorded graph node by node, so that a language model's layers can serve among the library's ops.

use std::collections::BTreeMap;

use pewter_graph::{Graph, Op};

use super::failure::{invalid, require};
use super::{Device, Tensor, internal};
use crate::Result;

type Value = pewter_graph::Tensor;

/// A graph of fixed shapes that depends on no step, with its weights.
pub struct Recorded {
    graph: Graph,
    weights: BTreeMap<Value, Tensor>,
    device: Device,
}

impl Recorded {
    /// Each weight goes to the device at its first use.
    pub fn new(device: &Device, graph: Graph) -> Result<Self> {
        let weights =
            graph.weights().map(|(value, weight)| Ok((value, internal::constant(device, weight.clone())?)));
        Ok(Self { weights: weights.collect::<Result<_>>()?, graph, device: device.clone() })
    }

    /// The graph's first output, from contiguous `inputs`.
    pub fn run(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (graph, mut values) = (&self.graph, self.weights.clone());
        require!(inputs.len() == graph.inputs().len(), "the graph takes {} inputs", graph.inputs().len());
        values.extend(graph.inputs().iter().copied().zip(inputs.iter().copied().cloned()));
        let lacks = |value: Value| invalid(format_args!("the graph has no {value:?}"));
        for node in graph.nodes() {
            let operand = |value: Value| {
                let (root, info) =
                    (values.get(&graph.root(value)).ok_or_else(|| lacks(value))?, graph.info(value));
                match info.shape.fixed_dims() {
                    Some(dims) if graph.root(value) != value => {
                        root.strided(info.offset, &dims, &info.strides)
                    }
                    _ => Ok(root.clone()),
                }
            };
            let operands: Vec<Tensor> = node.op.inputs().into_iter().map(operand).collect::<Result<_>>()?;
            let result = self.apply(&node.op, &operands)?;
            values.extend(node.output.map(|output| (output, result)));
        }
        let output = graph.outputs().first().and_then(|output| values.remove(output));
        output.ok_or_else(|| invalid("the graph has no output"))
    }

    /// `operands` are in the order of [`Op::inputs`].
    fn apply(&self, op: &Op, operands: &[Tensor]) -> Result<Tensor> {
        if let Op::Linear { .. } = op {
            return internal::linear(&self.device, &operands[0], &operands[1], operands.get(2));
        }
        self.device.run(|call| {
            let bound = operands.iter().map(|operand| call.operand("an operand", operand));
            let bound: Vec<Value> = bound.collect::<Result<_>>()?;
            Ok(match (op, &bound[..]) {
                (&Op::Map { function, .. }, all) => call.graph.map(function, all)?,
                (&Op::Norm { norm, .. }, &[x, scale]) if norm.shift.is_none() => {
                    call.graph.norm(x, pewter_graph::Norm { scale: Some(scale), ..norm })?
                }
                (&Op::Rotate { pairs, .. }, &[x, cos, sin]) => call.graph.rotate(x, cos, sin, pairs)?,
                (
                    &Op::Attention(pewter_graph::Attention { scale, causal, .. }),
                    &[q, k, v, ref mask @ ..],
                ) => call.graph.attend([q, k, v], mask.first().copied(), scale, causal)?,
                _ => return Err(invalid(format_args!("this {} op cannot run by itself", op.name()))),
            })
        })
    }
}
