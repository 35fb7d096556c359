//! Finds what a GPU that is too small can leave on the host.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use pewter_graph::{Graph, Op};

use crate::dispatch::{Dispatch, Lowered};

/// Some nodes of a layer that take each row by itself and have most of its weights: its experts if it has any, and
/// otherwise all that follows its attention. No dispatch crosses their ends, so another device can stand in for them.
#[derive(Debug, Clone)]
pub struct Spill {
    pub layer: usize,
    pub nodes: Range<usize>,
    /// Of the weights that nothing else reads.
    pub bytes: u64,
}

/// At most one for each layer, in order.
pub fn find(graph: &Graph, Lowered { dispatches, constants, .. }: &Lowered) -> Vec<Spill> {
    let ops = |dispatch: &Dispatch| graph.nodes()[dispatch.nodes.clone()].iter().map(|node| &node.op);
    let layer = |dispatch: &Dispatch| graph.nodes()[dispatch.nodes.start].layer;
    let has_experts = |dispatch: &Dispatch| ops(dispatch).any(|op| matches!(op, Op::Experts(_)));
    // Every token reads the other weights of such a model, so those stay.
    let is_sparse = dispatches.iter().any(has_experts);
    let may_spill = |dispatch: &Dispatch| match is_sparse {
        true => has_experts(dispatch),
        false => !ops(dispatch).any(Op::depends_on_step),
    };
    let mut readers: HashMap<usize, Range<usize>> = HashMap::new();
    for dispatch in dispatches {
        for constant in dispatch.constants() {
            readers.entry(constant).or_insert(dispatch.nodes.clone()).end = dispatch.nodes.end;
        }
    }
    let spill = |run: &[Dispatch]| {
        let nodes = run.first()?.nodes.start..run.last()?.nodes.end;
        let is_own = |index: &usize| nodes.start <= readers[index].start && readers[index].end <= nodes.end;
        let own = BTreeSet::from_iter(run.iter().flat_map(Dispatch::constants).filter(is_own));
        let bytes = own.into_iter().map(|index| constants[index].bytes() as u64).sum();
        (bytes > 0).then(|| Spill { layer: layer(&run[0]), nodes, bytes })
    };
    let of_layer = |dispatches: &[Dispatch]| {
        let last_state = dispatches.iter().rposition(|one| ops(one).any(|op| op.state().is_some()));
        // A layer without a state is all MLP or experts, unless it is the output head.
        let last_state = last_state.or((layer(&dispatches[0]) + 1 < graph.layer_count()).then_some(0))?;
        let runs = dispatches[last_state..].split(|dispatch| !may_spill(dispatch));
        runs.filter_map(spill).max_by_key(|spill| spill.bytes)
    };
    dispatches.chunk_by(|a, b| layer(a) == layer(b)).filter_map(of_layer).collect()
}
