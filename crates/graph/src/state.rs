//! What layers remember between steps.

use std::ops::Range;

use crate::{Capacity, DType, Graph, PAGE_TOKENS, Rows, Segment};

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
pub struct State {
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Keys and values are F16, unless [`crate::Graph::with_cache_type`] made them Q8_0.
    pub dtype: DType,
    pub kind: CacheKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CacheKind {
    /// The keys and values of every token. A unit is a page of [`PAGE_TOKENS`].
    Pages,
    /// Those of the latest tokens, in a few pages of the sequence's slot that are used in turn.
    Ring { window: usize },
    /// Those of the `len` rows of the sequence's source, in pages of its slot. Every token sees all of them.
    Source { len: usize },
    /// A square F32 matrix for each head, and `history` more values. A unit is a slot.
    Recurrent { history: usize },
}

/// What the states that are kept in slots ask of steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slotted {
    /// Of one slot, in all layers.
    pub bytes: usize,
    /// A longer one would overwrite keys that its first token needs.
    pub longest_segment: usize,
    /// How many of the latest tokens a slot can take back.
    pub rewinds: usize,
}

impl State {
    /// Keys and values together.
    pub fn bytes_per_token(self) -> usize {
        2 * self.dtype.bytes(self.kv_heads * self.head_dim)
    }

    pub fn unit_bytes(self) -> usize {
        match self.kind {
            CacheKind::Recurrent { history } => self.dtype.bytes(self.matrices_len() + history),
            _ => PAGE_TOKENS * self.bytes_per_token(),
        }
    }

    /// The elements of a recurrent state's matrices.
    pub fn matrices_len(self) -> usize {
        self.kv_heads * self.head_dim * self.head_dim
    }

    /// The units in a slot, or 0. A ring has room for its window and a segment as long.
    pub fn slot_units(self) -> usize {
        match self.kind {
            CacheKind::Pages => 0,
            CacheKind::Ring { window } => 2 * window.div_ceil(PAGE_TOKENS),
            CacheKind::Source { len } => len.div_ceil(PAGE_TOKENS),
            CacheKind::Recurrent { .. } => 1,
        }
    }

    /// The rows of a step that are stored in it.
    pub fn rows(self) -> Rows {
        if let CacheKind::Source { len } = self.kind { Rows::Source(len) } else { Rows::Tokens }
    }

    /// The positions whose keys any of the tokens at `positions` sees.
    pub fn seen(self, positions: Range<usize>, window: Option<usize>) -> Range<usize> {
        match self.kind {
            CacheKind::Source { len } => 0..len,
            _ => window.map_or(0, |window| (positions.start + 1).saturating_sub(window))..positions.end,
        }
    }

    /// The units that its pool needs.
    pub fn units(self, capacity: Capacity) -> usize {
        if self.kind == CacheKind::Pages { capacity.pages } else { capacity.slots * self.slot_units() }
    }

    pub fn units_of(self, slot: u32) -> Range<u32> {
        let count = self.slot_units() as u32;
        slot * count..(slot + 1) * count
    }

    /// The unit that holds the positions from `page * PAGE_TOKENS` on, in a validated step.
    pub fn unit_of(self, segment: &Segment, page: usize) -> u32 {
        match (self.slot_units(), segment.slot) {
            (count @ 1.., Some(slot)) => self.units_of(slot).start + (page % count) as u32,
            _ => segment.pages[page],
        }
    }

    pub(crate) fn slotted(self) -> Option<Slotted> {
        let bytes = self.slot_units() * self.unit_bytes();
        match self.kind {
            CacheKind::Pages => None,
            CacheKind::Ring { window } => {
                let spare = self.slot_units() * PAGE_TOKENS - window;
                Some(Slotted { bytes, longest_segment: spare, rewinds: spare })
            }
            CacheKind::Source { .. } => {
                Some(Slotted { bytes, longest_segment: usize::MAX, rewinds: usize::MAX })
            }
            CacheKind::Recurrent { .. } => Some(Slotted { bytes, longest_segment: usize::MAX, rewinds: 0 }),
        }
    }
}

impl Graph {
    /// What the pools of all its states take.
    pub fn state_bytes(&self, capacity: Capacity) -> usize {
        self.used_states().map(|(_, state)| state.units(capacity) * state.unit_bytes()).sum()
    }
}

impl Slotted {
    pub(crate) fn with(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            longest_segment: self.longest_segment.min(other.longest_segment),
            rewinds: self.rewinds.min(other.rewinds),
        }
    }
}
