use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{DType, Op, Shape, Weight};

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
    pub fn row_stride(&self) -> usize {
        self.strides[0]
    }

    pub fn has_dense_rows(&self) -> bool {
        self.strides[1..] == self.shape.dense_strides()[1..]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StateId(pub(crate) u32);

impl StateId {
    /// A dense index into [`Graph::states`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a layer remembers between steps: keys and values, as f16 in pages of [`crate::PAGE_TOKENS`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct State {
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl State {
    /// Keys and values together.
    pub fn bytes_per_token(self) -> usize {
        2 * DType::F16.bytes(self.kv_heads * self.head_dim)
    }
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

    /// Each weight that a node reads, once.
    pub fn weights(&self) -> impl Iterator<Item = (Tensor, &Weight)> {
        let read: BTreeSet<Tensor> = self.nodes.iter().flat_map(|node| node.op.inputs()).collect();
        read.into_iter().filter_map(|tensor| Some((tensor, self.weight(tensor)?)))
    }

    /// Each state that a node reads or writes, once.
    pub fn used_states(&self) -> impl Iterator<Item = (StateId, State)> {
        let used: BTreeSet<StateId> = self.nodes.iter().filter_map(|node| node.op.state()).collect();
        used.into_iter().map(|id| (id, self.states[id.index()]))
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights().map(|(_, weight)| weight.byte_len()).sum()
    }

    pub fn state_bytes_per_token(&self) -> usize {
        self.used_states().map(|(_, state)| state.bytes_per_token()).sum()
    }

    /// One more than the highest token id that every embedding table has a row for.
    pub fn vocabulary(&self) -> Option<usize> {
        let rows = |node: &Node| match node.op {
            Op::Embed { table } => self.weight(table).map(Weight::rows),
            _ => None,
        };
        self.nodes.iter().filter_map(rows).min()
    }
}
