use std::collections::BTreeSet;
use std::ops::Range;

use crate::{Graph, Node, Result, Tensor, ensure};

/// Consecutive layers of a graph, as a graph for one device.
#[derive(Debug, Clone)]
pub struct Stage {
    /// Its inputs are the whole graph's inputs and the earlier stages' results that it reads. Its
    /// outputs are those of its results that later stages or the caller read.
    pub graph: Graph,
    pub layers: Range<usize>,
}

impl Graph {
    pub fn layer_count(&self) -> usize {
        self.nodes.last().map_or(0, |node| node.layer + 1)
    }

    /// Cuts out the nodes of `layers`.
    pub fn stage(&self, layers: Range<usize>) -> Result<Stage> {
        let (inside, outside): (Vec<&Node>, Vec<&Node>) =
            self.nodes.iter().partition(|node| layers.contains(&node.layer));
        let shares_state =
            |a: &Node| a.op.state().is_some() && outside.iter().any(|b| b.op.state() == a.op.state());
        ensure!(
            !inside.iter().any(|node| shares_state(node)),
            "layers {layers:?} share a cache with another layer, so they must stay on its device"
        );
        let activations_read = |nodes: &[&Node]| -> BTreeSet<Tensor> {
            let roots = nodes.iter().flat_map(|node| node.op.inputs()).map(|tensor| self.root(tensor));
            roots.filter(|&root| self.weight(root).is_none()).collect()
        };
        let made: BTreeSet<Tensor> = inside.iter().filter_map(|node| node.output).collect();
        let mut wanted = activations_read(&outside);
        wanted.extend(&self.outputs);
        let graph = Graph {
            tensors: self.tensors.clone(),
            states: self.states.clone(),
            inputs: activations_read(&inside).difference(&made).copied().collect(),
            outputs: made.intersection(&wanted).copied().collect(),
            nodes: inside.into_iter().cloned().collect(),
        };
        Ok(Stage { graph, layers })
    }
}
