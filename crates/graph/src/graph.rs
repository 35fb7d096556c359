use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{DType, Function, Norm, Op, Rows, Shape, State, StateId, Weight};

/// A handle to a value in a graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tensor(pub(crate) u32);

impl Tensor {
    /// A dense index below [`Graph::tensor_count`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Debug, Clone)]
pub enum Origin {
    /// A constant.
    Weight(Weight),
    /// Written by the caller before a step.
    Input,
    /// The result of a node.
    Node,
    /// In memory that outlives the graph and is bound to this slot for each run. A node may write it.
    External(usize),
    /// A window onto the memory of another tensor, which is never a view itself.
    View(Tensor),
}

#[derive(Debug, Clone)]
pub struct TensorInfo {
    pub dtype: DType,
    pub shape: Shape,
    /// In elements, the outermost dimension first.
    pub strides: Vec<usize>,
    /// In elements from the start of the root tensor.
    pub offset: usize,
    pub origin: Origin,
}

impl TensorInfo {
    pub fn dense(dtype: DType, shape: Shape, origin: Origin) -> Self {
        Self { dtype, strides: shape.dense_strides(), shape, offset: 0, origin }
    }

    pub fn row_stride(&self) -> usize {
        self.strides[0]
    }

    pub fn has_dense_rows(&self) -> bool {
        let mut dense = 1;
        self.shape.inner.iter().zip(&self.strides[1..]).rev().all(|(&dim, &stride)| {
            let follows = dim == 1 || stride == dense;
            dense *= dim;
            follows
        })
    }

    pub fn is_dense(&self) -> bool {
        self.has_dense_rows()
            && (self.shape.rows == Rows::Fixed(1) || self.strides[0] == self.shape.row_len())
    }

    pub fn row_bytes(&self) -> usize {
        self.dtype.bytes(self.shape.row_len())
    }
}

#[derive(Debug, Clone)]
pub struct Node {
    pub op: Op,
    pub output: Option<Tensor>,
    /// The model layer that recorded it. A graph is cut into stages between layers.
    pub layer: usize,
}

/// A recorded, validated computation. Nodes are in an order in which they can run.
///
/// The stages of a graph share its tables, so a handle means the same in each of them; a back end
/// finds what it must hold through [`Graph::weights`] and [`Graph::used_states`].
#[derive(Debug, Clone)]
pub struct Graph {
    pub(crate) tensors: Arc<[TensorInfo]>,
    pub(crate) states: Arc<[State]>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) inputs: Vec<Tensor>,
    pub(crate) outputs: Vec<Tensor>,
}

impl Graph {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Dense tensors that the caller writes. They keep their values from step to step.
    pub fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    /// Dense tensors that the caller may read.
    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    pub fn states(&self) -> &[State] {
        &self.states
    }

    /// The same graph with other dense weights, of the same dimensions, in place of some.
    pub fn with_weights(mut self, replacements: &BTreeMap<Tensor, Weight>) -> Self {
        let replace = |(index, info): (u32, &TensorInfo)| match replacements.get(&self.root(Tensor(index))) {
            Some(weight) if matches!(info.origin, Origin::Weight(_)) => {
                TensorInfo { dtype: weight.dtype(), origin: Origin::Weight(weight.clone()), ..info.clone() }
            }
            Some(weight) => TensorInfo { dtype: weight.dtype(), ..info.clone() },
            None => info.clone(),
        };
        self.tensors = (0..).zip(self.tensors.iter()).map(replace).collect();
        self
    }

    pub fn tensor_count(&self) -> usize {
        self.tensors.len()
    }

    pub fn info(&self, tensor: Tensor) -> &TensorInfo {
        &self.tensors[tensor.index()]
    }

    /// The tensor that owns the memory of `tensor`.
    pub fn root(&self, tensor: Tensor) -> Tensor {
        match self.info(tensor).origin {
            Origin::View(root) => root,
            _ => tensor,
        }
    }

    pub fn weight(&self, tensor: Tensor) -> Option<&Weight> {
        match &self.info(tensor).origin {
            Origin::Weight(weight) => Some(weight),
            _ => None,
        }
    }

    /// The strides of `tensor` when it is broadcast to `rank` dimensions: its own are the last of them,
    /// and a dimension that it lacks or has as 1 gets a stride of 0.
    pub fn strides_as(&self, tensor: Tensor, rank: usize) -> Vec<usize> {
        let info = self.info(tensor);
        let own = info.shape.axes().into_iter().zip(&info.strides);
        let own = own.map(|(axis, &stride)| if axis == Rows::Fixed(1) { 0 } else { stride });
        std::iter::repeat_n(0, rank - info.strides.len()).chain(own).collect()
    }

    /// Whether a node has the form that language models record, for which back ends have fused and
    /// specialised paths: F32 activations with dense rows that vary with the step, and nothing broadcast
    /// but F32 weight vectors.
    pub fn is_fusable(&self, node: &Node) -> bool {
        let activation = |tensor: Tensor| {
            let info = self.info(tensor);
            let varies = !matches!(info.shape.rows, Rows::Fixed(_));
            varies && info.dtype == DType::F32 && info.has_dense_rows() && !info.shape.inner.is_empty()
        };
        let Some(out) = node.output.filter(|_| !node.op.depends_on_step()) else { return true };
        let shape = &self.info(out).shape;
        let vector = |tensor: Tensor| {
            self.weight(tensor)
                .is_some_and(|weight| weight.dtype() == DType::F32 && weight.dims() == [shape.last()])
        };
        activation(out)
            && match node.op {
                Op::Map { function: Function::Add | Function::Mul | Function::Gate(_), ref operands } => {
                    operands.iter().all(|&operand| activation(operand) && self.info(operand).shape == *shape)
                }
                Op::Norm { x, norm } => {
                    activation(x) && norm == Norm::rms(norm.scale, norm.eps) && norm.scale.is_some_and(vector)
                }
                Op::Linear { x, bias, options, .. } => {
                    activation(x) && bias.is_none_or(vector) && options == Default::default()
                }
                _ => false,
            }
    }

    /// Each weight that a node reads, once.
    pub fn weights(&self) -> impl Iterator<Item = (Tensor, &Weight)> {
        let read = self.nodes.iter().flat_map(|node| node.op.inputs());
        let read: BTreeSet<Tensor> = read.map(|tensor| self.root(tensor)).collect();
        read.into_iter().filter_map(|tensor| Some((tensor, self.weight(tensor)?)))
    }

    /// Each state that a node reads or writes, once.
    pub fn used_states(&self) -> impl Iterator<Item = (StateId, State)> {
        let used: BTreeSet<StateId> = self.nodes.iter().filter_map(|node| node.op.state()).collect();
        used.into_iter().map(|id| (id, self.states[id.index()]))
    }

    /// Without the tables of [`Op::HostRows`], which are never resident.
    pub fn weight_bytes(&self) -> usize {
        let stays = |tensor| {
            self.nodes.iter().any(|node| matches!(node.op, Op::HostRows { table } if table == tensor))
        };
        self.weights().filter(|&(tensor, _)| !stays(tensor)).map(|(_, weight)| weight.byte_len()).sum()
    }

    /// The weights of the experts that a token does not go through.
    pub fn idle_parameters(&self) -> usize {
        let of = |node: &Node| {
            let Op::Experts(op) = node.op else { return None };
            let down = self.weight(op.down.weight)?.dims();
            Some(op.stacks().len() * (down[0] - self.info(op.routes).shape.inner[0]) * down[1] * down[2])
        };
        self.nodes.iter().filter_map(of).sum()
    }

    /// One more than the highest token id that every embedding table has a row for.
    pub fn vocabulary(&self) -> Option<usize> {
        let rows = |node: &Node| match node.op {
            Op::Embed { table, ids: None } | Op::HostRows { table } => self.weight(table).map(Weight::rows),
            _ => None,
        };
        self.nodes.iter().filter_map(rows).min()
    }
}
