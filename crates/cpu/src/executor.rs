//! Runs nodes. A program and the tensor library differ only in the memory that they bind to a node's tensors.

use std::collections::BTreeSet;

use pewter_graph::{
    Graph, MemoryPlan, Node, Op, Origin, Result, Sampled, Step, Tensor, TensorInfo, Weight, ensure,
};

use crate::array::{Array, Strided, Target};
use crate::memory::{Pages, Region};
use crate::ops::{Ops, Panels};
use crate::reference;

pub enum Executor {
    Reference,
    Fast(Box<Ops>),
}

impl Executor {
    /// Another with the same kernels and threads, and no scratch yet.
    pub fn fresh(&self) -> Self {
        match self {
            Self::Reference => Self::Reference,
            Self::Fast(ops) => Self::Fast(Ops::new(ops.set.clone(), ops.pool.clone(), ops.float_activations)),
        }
    }

    /// Whether a product reads `weight` from panels. One that is fusable always rounds its activations.
    pub fn repacks(&self, weight: &Weight, is_fusable: bool) -> bool {
        weight.dtype().is_quantized()
            && matches!(self, Self::Fast(ops) if is_fusable || !ops.float_activations)
    }

    /// The weights of a graph that need panels, each once and in the order of their first use.
    pub fn repacked_weights<'a>(&self, graph: &'a Graph, paged: &BTreeSet<Tensor>) -> Vec<&'a Weight> {
        let weights = graph.nodes().iter().flat_map(|node| {
            let matrices = node
                .op
                .matrices()
                .into_iter()
                .filter(|matrix| !paged.contains(matrix))
                .filter_map(|matrix| graph.weight(matrix));
            matrices.filter(move |weight| self.repacks(weight, graph.is_fusable(node)))
        });
        let mut seen = BTreeSet::new();
        weights.filter(|weight| seen.insert(Panels::key(weight))).collect()
    }

    pub fn repack(&self, weights: &[&Weight]) -> Result<Panels> {
        if let Self::Fast(ops) = self { Panels::new(ops, weights) } else { Ok(Panels::default()) }
    }

    /// `pages` are those of the op's state, and `out` is the memory of its result's root.
    pub fn run(&mut self, call: Call, pages: &mut Pages, out: &mut [u8]) -> Result<()> {
        match self {
            _ if call.is_idle() => Ok(()),
            Self::Reference => reference::run(call, pages, out),
            Self::Fast(ops) => ops.run(call, pages, out),
        }
    }
}

/// Where the tensors lie that are not weights.
#[derive(Clone, Copy)]
pub enum Memory<'a> {
    Planned(&'a MemoryPlan, &'a [Region<f32>]),
    /// The bytes of each slot of [`Origin::External`].
    External(&'a [&'a [u8]]),
}

/// One node in a validated step, with all that it reads.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub step: &'a Step,
    pub memory: Memory<'a>,
    pub panels: &'a Panels,
    /// Its small weights as f32, if it has a kernel for rows.
    pub constants: Option<&'a [Vec<f32>]>,
    /// What the latest finished step with sampling drew.
    pub drawn: &'a [Sampled],
}

impl<'a> Call<'a> {
    /// Its result, or the keys that it stores.
    pub fn info(&self) -> &'a TensorInfo {
        self.graph.info(match self.node.op {
            Op::CacheWrite { k, .. } => k,
            _ => self.node.output.expect("every other op has a result"),
        })
    }

    pub fn is_idle(&self) -> bool {
        let (shape, samples) = (&self.info().shape, matches!(self.node.op, Op::Sample { .. }));
        self.step.rows(shape.rows) * shape.row_len() == 0 || samples && self.step.sampling.is_empty()
    }

    /// The memory of the root of `tensor`, unless that is the result's slot. The builder lets a result share its slot
    /// only with an operand whose place it can take.
    pub fn bytes(&self, tensor: Tensor) -> Option<&'a [u8]> {
        let root = self.graph.root(tensor);
        match (&self.graph.info(root).origin, self.memory) {
            (Origin::Weight(weight), _) => Some(weight.bytes()),
            (_, Memory::Planned(plan, buffers)) => {
                Some(bytemuck::cast_slice(&buffers[buffer_of(plan, root)]))
            }
            (&Origin::External(slot), Memory::External(slots))
                if !self.graph.may_overlap(root, self.node.output?) =>
            {
                Some(slots.get(slot).copied().unwrap_or_default())
            }
            _ => None,
        }
    }

    /// `tensor` is an F32 activation with dense rows.
    pub fn rows(&self, tensor: Tensor) -> Strided<'a> {
        let (info, memory) =
            (self.graph.info(tensor), self.bytes(tensor).expect("no row is written in place"));
        Strided::new(&bytemuck::cast_slice(memory)[info.offset..], info.row_stride(), info.shape.row_len())
    }

    /// One head of an F32 activation whose heads may lie apart.
    pub fn head(&self, tensor: Tensor, row: usize, head: usize) -> &'a [f32] {
        let (info, memory) =
            (self.graph.info(tensor), self.bytes(tensor).expect("no row is written in place"));
        &bytemuck::cast_slice(memory)[info.offset + row * info.strides[0] + head * info.strides[1]..]
            [..info.shape.last()]
    }

    /// The step's rows of a dense result of 32-bit elements, or none if the node has no result.
    pub fn dense<'o>(&self, out: &'o mut [u8]) -> &'o mut [f32] {
        let len =
            self.node.output.map_or(0, |_| self.step.rows(self.info().shape.rows) * self.info().row_bytes());
        bytemuck::cast_slice_mut(&mut out[..len])
    }

    /// Its tensors with any types and strides.
    pub fn operands(self, out: &'a mut [u8]) -> Operands<'a> {
        // SAFETY: a node's own result is dense, and the builder places one only in distinct elements.
        let out = unsafe { Target::new(self.info(), self.step.rows(self.info().shape.rows), out) };
        Operands { call: self, out }
    }
}

pub struct Operands<'a> {
    pub call: Call<'a>,
    pub out: Target<'a>,
}

impl<'a> Operands<'a> {
    pub fn get(&self, tensor: Tensor) -> Array<'a> {
        let (info, step) = (self.call.graph.info(tensor), self.call.step);
        self.call.bytes(tensor).map_or(*self.out, |bytes| Array::new(info, step.rows(info.shape.rows), bytes))
    }
}

pub fn buffer_of(plan: &MemoryPlan, root: Tensor) -> usize {
    plan.buffer_of(root.index()).expect("every value that is used has a buffer")
}

pub fn weight_of(graph: &Graph, tensor: Tensor) -> &Weight {
    graph.weight(tensor).expect("the builder takes only weights here")
}

pub fn check_id(id: usize, rows: usize) -> Result<()> {
    ensure!(id < rows, "id {id} is outside an embedding table of {rows} rows");
    Ok(())
}
