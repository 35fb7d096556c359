//! What layers remember between steps.

use std::ops::Range;

use crate::{Capacity, DType, Graph, PAGE_TOKENS, Result, Rows, Segment, ensure};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StateId(pub(crate) u32);

impl StateId {
    /// A dense index into [`crate::Graph::states`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// It lies in a pool of equal *units*, whose layout is each back end's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum State {
    /// A unit is a page of [`PAGE_TOKENS`].
    Cache(Cache),
    /// A unit is this much of a sequence's slot. What it holds is known only to the one op that has it.
    Slot { bytes: usize },
}

/// Keys and values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cache {
    pub kv_heads: usize,
    /// The size of one head's key, and of its value.
    pub key_dim: usize,
    pub value_dim: usize,
    /// F16, unless [`Graph::with_cache_type`] made it Q8_0.
    pub dtype: DType,
    pub kind: CacheKind,
    /// A value is the start of its key, and takes no memory of its own.
    pub latent: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CacheKind {
    /// The keys and values of every token.
    Pages,
    /// Those of the latest tokens, in a few pages of the sequence's slot that are used in turn.
    Ring { window: usize },
    /// Those of the `len` rows of the sequence's source, in pages of its slot. Every token sees all of them.
    Source { len: usize },
}

/// What the states that are kept in slots ask of steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slotted {
    /// The size of one slot, in all layers.
    pub bytes: usize,
    /// A longer one would overwrite keys that its first token needs.
    pub longest_segment: usize,
    /// How many of the latest tokens a slot can take back.
    pub rewinds: usize,
}

impl Cache {
    /// What it stores of one head: so many elements of a key, and of a value.
    pub fn stored_dims(self) -> [usize; 2] {
        [self.key_dim, if self.latent { 0 } else { self.value_dim }]
    }

    /// Keys and values together.
    pub fn bytes_per_token(self) -> usize {
        self.dtype.bytes(self.kv_heads * self.stored_dims().iter().sum::<usize>())
    }

    /// The pages in a slot, or 0. A ring has room for its window and a segment as long.
    pub fn slot_pages(self) -> usize {
        match self.kind {
            CacheKind::Pages => 0,
            CacheKind::Ring { window } => 2 * window.div_ceil(PAGE_TOKENS),
            CacheKind::Source { len } => len.div_ceil(PAGE_TOKENS),
        }
    }

    /// The rows of a step that are stored in it.
    pub fn rows(self) -> Rows {
        if let CacheKind::Source { len } = self.kind { Rows::Source(len) } else { Rows::Tokens }
    }

    /// How many keys the tokens of `segment` attend over, before a window hides any.
    pub fn keys(self, segment: &Segment) -> usize {
        self.rows().count().unwrap_or(segment.position + segment.len)
    }

    /// The unit that holds the positions from `page * PAGE_TOKENS` on, in a validated step.
    pub fn unit_of(self, segment: &Segment, page: usize) -> u32 {
        match (self.slot_pages(), segment.slot) {
            (count @ 1.., Some(slot)) => slot * count as u32 + (page % count) as u32,
            _ => segment.pages[page],
        }
    }
}

impl State {
    pub fn cache(self) -> Option<Cache> {
        if let Self::Cache(cache) = self { Some(cache) } else { None }
    }

    pub fn unit_bytes(self) -> usize {
        match self {
            Self::Cache(cache) => PAGE_TOKENS * cache.bytes_per_token(),
            Self::Slot { bytes } => bytes,
        }
    }

    /// The units in a slot, or 0.
    pub fn slot_units(self) -> usize {
        self.cache().map_or(1, Cache::slot_pages)
    }

    /// The units that its pool needs.
    pub fn units(self, capacity: Capacity) -> usize {
        if self.slot_units() == 0 { capacity.pages } else { capacity.slots * self.slot_units() }
    }

    pub fn units_of(self, slot: u32) -> Range<u32> {
        let count = self.slot_units() as u32;
        slot * count..(slot + 1) * count
    }

    fn slotted(self) -> Option<Slotted> {
        let (longest_segment, rewinds) = match self.cache().map(|cache| cache.kind) {
            Some(CacheKind::Pages) => return None,
            Some(CacheKind::Ring { window }) => {
                let spare = self.slot_units() * PAGE_TOKENS - window;
                (spare, spare)
            }
            Some(CacheKind::Source { .. }) => (usize::MAX, usize::MAX),
            None => (usize::MAX, 0),
        };
        Some(Slotted { bytes: self.slot_units() * self.unit_bytes(), longest_segment, rewinds })
    }
}

impl Graph {
    /// The state of an [`crate::Op::Attention`] or an [`crate::Op::CacheWrite`].
    pub fn cache(&self, state: StateId) -> Cache {
        self.states[state.index()].cache().expect("the builder gives these ops only caches")
    }

    /// The same graph with all keys and values kept as `dtype`, which is F16 or Q8_0.
    pub fn with_cache_type(mut self, dtype: DType) -> Result<Self> {
        ensure!(
            matches!(dtype, DType::F16 | DType::Q8_0),
            "cannot keep keys and values as {dtype}; choose an f16 or q8_0 KV cache"
        );
        let caches = self.states.iter().filter_map(|state| state.cache());
        for size in caches.flat_map(|cache| [cache.key_dim, cache.value_dim]) {
            ensure!(
                size.is_multiple_of(dtype.block_len()),
                "a q8_0 KV cache needs a head size that is a multiple of {}, but this model's is {size}; use an f16 KV cache",
                dtype.block_len()
            );
        }
        let retyped =
            |&state: &State| state.cache().map_or(state, |cache| State::Cache(Cache { dtype, ..cache }));
        self.states = self.states.iter().map(retyped).collect();
        Ok(self)
    }

    /// What the pools of all its states take.
    pub fn state_bytes(&self, capacity: Capacity) -> usize {
        self.used_states().map(|(_, state)| state.units(capacity) * state.unit_bytes()).sum()
    }

    /// What each token adds to the states that grow with a sequence.
    pub fn state_bytes_per_token(&self) -> usize {
        self.state_bytes(Capacity { pages: 1, ..Capacity::default() }) / PAGE_TOKENS
    }

    /// `None` if sequences need no slot.
    pub fn slotted(&self) -> Option<Slotted> {
        self.used_states().filter_map(|(_, state)| state.slotted()).reduce(|one, other| Slotted {
            bytes: one.bytes + other.bytes,
            longest_segment: one.longest_segment.min(other.longest_segment),
            rewinds: one.rewinds.min(other.rewinds),
        })
    }
}
