//! The host memory that a graph takes, known before anything is loaded, and the weights that stay in their files.

use std::collections::BTreeSet;

use pewter_graph::{Capacity, Graph, MemoryPlan, Op, Rows, State, Tensor};

#[derive(Debug, Clone)]
pub struct Footprint {
    weights: u64,
    /// The matrices that can stay in their files with their bytes, in the order in which they are left there.
    pageable: Vec<(Tensor, u64)>,
    /// How many of them are.
    paged: usize,
    pub(crate) plan: MemoryPlan,
    states: Vec<State>,
}

impl Footprint {
    /// A weight that is used in place in its mapped file counts like a copy, since every step reads all of it. A table
    /// of embeddings does not count, since only single rows of it are read.
    pub fn new(graph: &Graph) -> Self {
        let nodes =
            graph.nodes().iter().filter(|node| !matches!(node.op, Op::Embed { .. } | Op::HostRows { .. }));
        let operands = BTreeSet::from_iter(nodes.flat_map(|node| node.op.inputs()));
        let weights = operands.into_iter().filter_map(|tensor| graph.weight(tensor));
        Self {
            weights: weights.map(|weight| weight.byte_len() as u64).sum(),
            pageable: pageable(graph),
            paged: 0,
            plan: MemoryPlan::for_graph(graph),
            states: graph.used_states().map(|(_, state)| state).collect(),
        }
    }

    /// Leaves matrices in their files until the others take no more than `most` bytes, as far as that can be done.
    pub fn keeping(mut self, most: u64) -> Self {
        while let Some((_, bytes)) = self.pageable.get(self.paged).filter(|_| self.weights > most) {
            (self.weights, self.paged) = (self.weights - bytes, self.paged + 1);
        }
        self
    }

    pub(crate) fn paged(&self) -> BTreeSet<Tensor> {
        self.pageable[..self.paged].iter().map(|&(matrix, _)| matrix).collect()
    }

    pub(crate) fn less_weights(self, bytes: u64) -> Self {
        Self { weights: self.weights - bytes, ..self }
    }

    pub fn weights(&self) -> u64 {
        self.weights
    }

    pub fn bytes(&self, capacity: Capacity) -> u64 {
        let pools = self.states.iter().map(|state| state.units(capacity) * state.unit_bytes());
        self.weights + self.plan.buffer_bytes(capacity).chain(pools).sum::<usize>() as u64
    }
}

/// Experts come first, since a token reads few of them. What is converted as it is read would be too slow, and a graph
/// of a fixed shape is a tower's or a picture's, which is loaded a stage at a time.
fn pageable(graph: &Graph) -> Vec<(Tensor, u64)> {
    let varies = |tensor: Tensor| matches!(graph.info(tensor).shape.rows, Rows::Tokens | Rows::Outputs);
    let nodes =
        graph.nodes().iter().rev().filter(|node| graph.is_fusable(node) && node.output.is_some_and(varies));
    let (experts, others): (Vec<_>, Vec<_>) = nodes.partition(|node| matches!(node.op, Op::Experts(_)));
    let mut seen = BTreeSet::new();
    let matrices = experts.into_iter().chain(others).flat_map(|node| node.op.matrices());
    let sized = |matrix: Tensor| {
        let weight = graph.weight(matrix).filter(|weight| weight.location().0.is_mapped())?;
        Some((matrix, weight.byte_len() as u64))
    };
    matrices.filter(|&matrix| seen.insert(matrix)).filter_map(sized).collect()
}
