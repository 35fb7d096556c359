use std::collections::BTreeSet;

use pewter_graph::{Cache, Capacity, Graph, MemoryPlan, PAGE_TOKENS, State, StateId};

use crate::dispatch::{Constant, Dispatch, Lowered};
use crate::spill::{self, Spill};

/// The device memory that a graph takes, known before anything is loaded.
#[derive(Debug, Clone)]
pub struct Footprint {
    weights: u64,
    /// The most weights that one layer has.
    pub(crate) largest_layer: u64,
    spills: Vec<Spill>,
    pub(crate) plan: MemoryPlan,
    pub(crate) pools: Vec<(StateId, State)>,
}

impl Footprint {
    pub(crate) fn new(graph: &Graph, lowered: &Lowered) -> Self {
        let layer = |dispatch: &Dispatch| graph.nodes()[dispatch.nodes.start].layer;
        let bytes = |dispatches: &[Dispatch]| {
            let constants = BTreeSet::from_iter(dispatches.iter().flat_map(Dispatch::constants));
            constants.into_iter().map(|index| lowered.constants[index].bytes() as u64).sum()
        };
        Self {
            largest_layer: lowered
                .dispatches
                .chunk_by(|a, b| layer(a) == layer(b))
                .map(bytes)
                .max()
                .unwrap_or(0),
            weights: lowered.constants.iter().map(Constant::bytes).sum::<usize>() as u64,
            spills: spill::find(graph, lowered),
            plan: lowered.plan.clone(),
            pools: graph.used_states().collect(),
        }
    }

    pub fn weights(&self) -> u64 {
        self.weights
    }

    pub fn bytes(&self, capacity: Capacity) -> u64 {
        self.weights + self.growing_buffers(capacity).sum::<u64>()
    }

    /// The same when weights are streamed, a layer at a time.
    pub fn streamed_bytes(&self, capacity: Capacity) -> u64 {
        self.bytes(capacity) - self.weights + self.largest_layer
    }

    /// What can be left on the host in the layers from `first_layer` on.
    pub fn spills(&self, first_layer: usize) -> &[Spill] {
        &self.spills[self.spills.partition_point(|spill| spill.layer < first_layer)..]
    }

    /// The bytes when that is, with room for the largest to pass through.
    pub fn spilled_bytes(&self, capacity: Capacity, first_layer: usize) -> u64 {
        let sizes = || self.spills(first_layer).iter().map(|spill| spill.bytes);
        self.bytes(capacity) - sizes().sum::<u64>() + sizes().max().unwrap_or(0)
    }

    /// Weights are split to fit, so this is of the activations and the caches.
    pub fn largest_buffer(&self, capacity: Capacity) -> u64 {
        self.growing_buffers(capacity).max().unwrap_or(0)
    }

    fn growing_buffers(&self, capacity: Capacity) -> impl Iterator<Item = u64> {
        let pools = self.pools.iter().flat_map(move |&(_, state)| pool_bytes(state, capacity));
        self.plan.buffer_bytes(capacity).chain(pools).map(|bytes| bytes as u64)
    }
}

/// The sizes of a state's two buffers.
pub fn pool_bytes(state: State, capacity: Capacity) -> [usize; 2] {
    unit_bytes(state).map(|bytes| state.units(capacity) * bytes)
}

/// In each of those, as `kernels/attention/cache.wgsl` lays them out. Any other state has only the first.
pub(crate) fn unit_bytes(state: State) -> [usize; 2] {
    let Some(cache @ Cache { kv_heads, dtype, .. }) = state.cache() else {
        return [state.unit_bytes(), 0];
    };
    let vector =
        |size: usize| if dtype.is_quantized() { size + 8 * size.div_ceil(128) } else { dtype.bytes(size) };
    cache.stored_dims().map(|size| PAGE_TOKENS * kv_heads * vector(size))
}
