//! Cuts a lowered graph into the smallest pieces that can be run and checked alone.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use pewter_graph::{EXACT_TOKENS, Graph, Op};

use crate::dispatch::Dispatch;
use crate::step_data::StepSizes;

/// The shortest steps are the quickest way to reach each form of a product.
const MAX_ROWS: usize = 256;

/// Nodes that run the same few kernels wherever they occur.
#[derive(Debug, Clone)]
pub struct Probe {
    /// Each place in the graph, as a range of nodes that [`Graph::piece`] can cut out.
    pub places: Vec<Range<usize>>,
    /// The names under which its kernels can be held to a lower tier.
    pub kernels: Vec<String>,
    /// Row counts that together run all of them. Attention depends on the context instead.
    pub row_counts: Vec<usize>,
    /// Equal in any graph for pieces that start the same kernels at roughly the same size, so that checking one vouches
    /// for the others. A tiny op would not show what a large one gets wrong.
    pub identity: u64,
}

pub(crate) fn find(graph: &Graph, dispatches: &[Dispatch]) -> Vec<Probe> {
    // A piece that writes a cache reaches to the first node that reads it.
    let first_reader = |index: usize| {
        let Op::CacheWrite { state, .. } = graph.nodes()[index].op else { return None };
        let later = graph.nodes()[index + 1..].iter().position(|node| node.op.state() == Some(state));
        later.map(|later| index + 1 + later)
    };
    let reach = |nodes: &Range<usize>| {
        nodes.clone().filter_map(first_reader).fold(nodes.end, |end, at| end.max(at + 1))
    };
    let mut pieces: Vec<(Range<usize>, Vec<&Dispatch>)> = Vec::new();
    for dispatch in dispatches {
        let end = reach(&dispatch.nodes);
        match pieces.last_mut().filter(|(place, _)| dispatch.nodes.start < place.end) {
            Some((place, members)) => {
                place.end = place.end.max(end);
                members.push(dispatch);
            }
            None => pieces.push((dispatch.nodes.start..end, vec![dispatch])),
        }
    }

    let mut probes: Vec<Probe> = Vec::new();
    let mut known: HashMap<u64, usize> = HashMap::new();
    for (place, members) in pieces {
        let keys: Vec<String> = members.iter().map(|dispatch| dispatch.kernel.key()).collect();
        let magnitude =
            |dispatch: &&Dispatch| (dispatch.work.of(&StepSizes::default()) as u64).checked_ilog2();
        let sizes = Vec::from_iter(members.iter().map(|dispatch| magnitude(dispatch).map(|bits| bits / 6)));
        let identity = BuildHasherDefault::<DefaultHasher>::default().hash_one((&keys, sizes));
        let index = *known.entry(identity).or_insert_with(|| {
            let mut kernels: Vec<String> = members.iter().map(|dispatch| dispatch.name.clone()).collect();
            kernels.dedup();
            probes.push(Probe {
                places: Vec::new(),
                kernels,
                row_counts: row_counts(&members, &keys),
                identity,
            });
            probes.len() - 1
        });
        probes[index].places.push(place);
    }
    probes
}

fn row_counts(dispatches: &[&Dispatch], keys: &[String]) -> Vec<usize> {
    let mut reached = HashSet::new();
    let reaches_more = |&rows: &usize| {
        let exact = rows <= EXACT_TOKENS;
        let sizes = StepSizes {
            tokens: rows,
            outputs: rows,
            samples: rows,
            exact,
            has_source: true,
            ..StepSizes::default()
        };
        let before = reached.len();
        reached.extend(
            dispatches
                .iter()
                .zip(keys)
                .filter(|(dispatch, _)| !(dispatch.grid)(&sizes).contains(&0))
                .map(|(_, key)| key),
        );
        reached.len() > before
    };
    // One row comes last, since it would hide a wrong row stride.
    (2..=MAX_ROWS).chain([1]).filter(reaches_more).collect()
}
