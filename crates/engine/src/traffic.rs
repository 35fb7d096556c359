//! The bytes that a decode step must read, which set its floor on a device with a given bandwidth.

use std::collections::BTreeSet;
use std::ops::Range;

use pewter_graph::{Attention, CausalConv, Delta, Graph, Keys, Op};

#[derive(Debug)]
pub(crate) struct Traffic {
    /// Read once, however many sequences share the step.
    shared_weights: usize,
    /// A row of each table that is only looked up.
    rows: usize,
    /// The bytes of a token in each layer's cache, and the layer's window.
    caches: Vec<(usize, Option<usize>)>,
    /// A sequence's recurrent states, which are read and written.
    recurrent: usize,
}

impl Traffic {
    pub fn of(graph: &Graph) -> Self {
        let (mut whole, mut tables, mut caches) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        let mut recurrent = 0;
        for node in graph.nodes() {
            match node.op {
                Op::Embed { table, .. } | Op::HostRows { table } => tables.extend([table]),
                Op::CausalConv(CausalConv { state, .. }) | Op::GatedDelta(Delta { state, .. }) => {
                    recurrent += 2 * graph.states()[state.index()].unit_bytes();
                }
                Op::Attention(Attention { keys: Keys::Cached(state), window, .. }) => {
                    caches.push((graph.cache(state).bytes_per_token(), window));
                }
                ref op => whole.extend(op.inputs()),
            }
        }
        let looked_up = tables.difference(&whole).filter_map(|&table| graph.weight(table));
        Self {
            shared_weights: whole.iter().filter_map(|&tensor| Some(graph.weight(tensor)?.byte_len())).sum(),
            rows: looked_up.map(|table| table.byte_len() / table.rows()).sum(),
            caches,
            recurrent,
        }
    }

    pub fn weight_bytes(&self, sequences: usize) -> u64 {
        (self.shared_weights + sequences * self.rows) as u64
    }

    /// The mean over steps at `positions`, of which there is at least one.
    pub fn cache_bytes(&self, sequences: usize, positions: Range<usize>) -> u64 {
        let at = |position: usize| -> u64 {
            let seen = |window: Option<usize>| window.unwrap_or(usize::MAX).min(position + 1) as u64;
            self.caches.iter().map(|&(bytes, window)| bytes as u64 * seen(window)).sum()
        };
        (positions.clone().map(at).sum::<u64>() / positions.len() as u64 + self.recurrent as u64)
            * sequences as u64
    }
}
