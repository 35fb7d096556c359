use std::collections::BTreeSet;

use pewter_graph::{Capacity, Graph, MemoryPlan, Op, State};

/// The host memory that a graph takes, known before anything is loaded.
#[derive(Debug, Clone)]
pub struct Footprint {
    weights: u64,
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
            plan: MemoryPlan::for_graph(graph),
            states: graph.used_states().map(|(_, state)| state).collect(),
        }
    }

    pub fn weights(&self) -> u64 {
        self.weights
    }

    pub fn bytes(&self, capacity: Capacity) -> u64 {
        let pools = self.states.iter().map(|state| state.units(capacity) * state.unit_bytes());
        self.weights + self.plan.buffer_bytes(capacity).chain(pools).sum::<usize>() as u64
    }
}
