use pewter_graph::{Capacity, Graph, MemoryPlan, PAGE_TOKENS, State, StateId};

use crate::dispatch::{Constant, Lowered};

/// The device memory that a graph takes, known before anything is loaded.
#[derive(Debug, Clone)]
pub struct Footprint {
    weights: u64,
    pub(crate) plan: MemoryPlan,
    /// The bytes of a page of each state's keys, and as many of its values.
    pub(crate) pools: Vec<(StateId, usize)>,
}

impl Footprint {
    pub(crate) fn new(graph: &Graph, lowered: &Lowered) -> Self {
        Self {
            weights: lowered.constants.iter().map(Constant::bytes).sum::<usize>() as u64,
            plan: lowered.plan.clone(),
            pools: graph.used_states().map(|(id, state)| (id, page_bytes(state))).collect(),
        }
    }

    pub fn weights(&self) -> u64 {
        self.weights
    }

    pub fn bytes(&self, capacity: Capacity) -> u64 {
        self.weights + self.growing_buffers(capacity).sum::<u64>()
    }

    /// Weights are split to fit, so this is of the activations and the caches.
    pub fn largest_buffer(&self, capacity: Capacity) -> u64 {
        self.growing_buffers(capacity).max().unwrap_or(0)
    }

    fn growing_buffers(&self, capacity: Capacity) -> impl Iterator<Item = u64> {
        let pools = self.pools.iter().flat_map(move |(_, page_bytes)| [capacity.pages * page_bytes; 2]);
        self.plan.buffer_bytes(capacity).chain(pools).map(|bytes| bytes as u64)
    }
}

/// Of keys alone, as `kernels/cache.wgsl` lays them out.
fn page_bytes(State { kv_heads, head_dim, dtype }: State) -> usize {
    let vector =
        if dtype.is_quantized() { head_dim + 8 * head_dim.div_ceil(128) } else { dtype.bytes(head_dim) };
    PAGE_TOKENS * kv_heads * vector
}
