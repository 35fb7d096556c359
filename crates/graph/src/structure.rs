//! Tells graphs apart by all that a plan for them can depend on: everything but the tensors' values.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use crate::{Attention, CausalConv, Graph, LinearOptions, Norm, Op, Origin, Weight, Window};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Structure(Vec<u8>);

/// Keeps what it is given, so that two structures never collide.
struct Recorder(Vec<u8>);

impl Hasher for Recorder {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

impl Graph {
    pub fn structure(&self) -> Structure {
        let mut to = Recorder(Vec::with_capacity(1024));
        (self.nodes.len(), &self.inputs, &self.outputs, &self.states).hash(&mut to);
        for node in &self.nodes {
            let inputs = node.op.inputs();
            (discriminant(&node.op), inputs.len(), node.output.is_some()).hash(&mut to);
            record_settings(&node.op, &mut to);
            for tensor in inputs.into_iter().chain(node.output) {
                let info = self.info(tensor);
                let slot = if let Origin::External(slot) = info.origin { Some(slot) } else { None };
                (self.root(tensor), discriminant(&info.origin), slot).hash(&mut to);
                (info.dtype, &info.shape, &info.strides, info.offset).hash(&mut to);
                // A weight that is used in place is read as it lies.
                let lie = |weight: &Weight| (weight.alignment(), weight.location().0.is_converted());
                self.weight(self.root(tensor)).map(lie).hash(&mut to);
            }
        }
        Structure(to.0)
    }
}

/// All of an op but its tensors.
fn record_settings(op: &Op, to: &mut Recorder) {
    let numbers = |Norm { centred, eps, scale, scale_offset, shift: _ }: Norm| {
        (centred, eps.to_bits(), scale.is_some(), scale_offset.to_bits())
    };
    match *op {
        Op::Embed { .. } | Op::SelectOutputs { .. } | Op::Softmax { .. } => {}
        Op::HostRows { .. } | Op::EmbedPositions { .. } | Op::Sample { .. } => {}
        Op::HeadLinear { .. } | Op::JoinHeads { .. } => {}
        Op::SelectiveScan(scan) => (scan.sizes, scan.state).hash(to),
        Op::Linear { options: LinearOptions { scales, adapter }, .. } => {
            (scales.map(|scales| scales.block), adapter.map(|adapter| adapter.scale.to_bits())).hash(to)
        }
        Op::Route(route) => (route.scoring, route.renormalize, route.groups).hash(to),
        Op::Experts(ref op) => {
            op.stacks().iter().for_each(|stack| (stack.first_row, stack.bias.is_some()).hash(to));
            (op.up.is_some(), format!("{:?}", op.gating)).hash(to)
        }
        Op::Map { function, operands: _ } => {
            let activation = function.activation().as_ref().map(discriminant);
            (discriminant(&function), activation, function.amount().map(f32::to_bits)).hash(to);
        }
        Op::Norm { norm, x: _ } => numbers(norm).hash(to),
        Op::GroupNorm { groups, norm, x: _ } => (groups, numbers(norm)).hash(to),
        Op::Matmul { alpha, beta, .. } => (alpha.to_bits(), beta.to_bits()).hash(to),
        Op::Conv2d { window: Window { stride, before, after }, .. } => (stride, before, after).hash(to),
        Op::Rotate { pairs, .. } => pairs.hash(to),
        Op::Rope { ref rope, x: _ } => {
            (bytemuck::cast_slice::<f32, u32>(&rope.frequencies), rope.pairs, rope.scale.to_bits()).hash(to);
            (rope.first, &rope.axes).hash(to);
        }
        Op::CacheWrite { state, .. } => state.hash(to),
        Op::GatedDelta(delta) => (delta.eps.to_bits(), delta.key_heads, delta.tiled, delta.state).hash(to),
        Op::CausalConv(CausalConv { silu, state, .. }) => (silu, state).hash(to),
        Op::Attention(Attention { scale, causal, two_way, window, logit_cap, sinks, q: _, keys: _ }) => (
            op.state(),
            scale.to_bits(),
            causal,
            two_way,
            window,
            logit_cap.map(f32::to_bits),
            sinks.is_some(),
        )
            .hash(to),
    }
}
