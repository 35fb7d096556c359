use std::collections::BTreeSet;
use std::ops::Range;

use crate::{Graph, Node, Result, Tensor, ensure};

impl Graph {
    pub fn layer_count(&self) -> usize {
        self.nodes.last().map_or(0, |node| node.layer + 1)
    }

    /// The range of nodes that these layers recorded.
    pub fn layer_nodes(&self, layers: Range<usize>) -> Range<usize> {
        let start_of = |layer: usize| self.nodes.partition_point(|node| node.layer < layer);
        start_of(layers.start)..start_of(layers.end)
    }

    /// Cuts out a range of nodes as a graph for one device. Its inputs are the activations that it
    /// reads but does not make, and its outputs are the results that other nodes or the caller read.
    pub fn stage(&self, nodes: Range<usize>) -> Result<Graph> {
        ensure!(
            nodes.start <= nodes.end && nodes.end <= self.nodes.len(),
            "the graph has no nodes {nodes:?}"
        );
        let inside: Vec<&Node> = self.nodes[nodes.clone()].iter().collect();
        let outside: Vec<&Node> = self.nodes[..nodes.start].iter().chain(&self.nodes[nodes.end..]).collect();
        let shares_state =
            |a: &Node| a.op.state().is_some() && outside.iter().any(|b| b.op.state() == a.op.state());
        ensure!(
            !inside.iter().any(|node| shares_state(node)),
            "nodes {nodes:?} share a cache with another node, so they must stay on its device"
        );
        let activations_read = |nodes: &[&Node]| -> BTreeSet<Tensor> {
            let roots = nodes.iter().flat_map(|node| node.op.inputs()).map(|tensor| self.root(tensor));
            roots.filter(|&root| self.weight(root).is_none()).collect()
        };
        let made: BTreeSet<Tensor> = inside.iter().filter_map(|node| node.output).collect();
        let mut wanted = activations_read(&outside);
        wanted.extend(&self.outputs);
        Ok(Graph {
            tensors: self.tensors.clone(),
            states: self.states.clone(),
            inputs: activations_read(&inside).difference(&made).copied().collect(),
            outputs: made.intersection(&wanted).copied().collect(),
            nodes: inside.into_iter().cloned().collect(),
        })
    }
}
