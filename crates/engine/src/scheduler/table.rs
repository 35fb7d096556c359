//! Every open sequence and every page. Its lock is never held while a step runs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use pewter_graph::{Capacity, Result};

use super::goal::{Goal, Kind};
use super::memory::Budget;
use super::plan::Plan;
use super::pool::Pages;
use super::sequence::Sequence;
use super::snapshots::{SlotLimits, Slots};
use super::speculate::Drafts;
use crate::{Error, MediaEmbeddings};

/// Older sequences have lower ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SequenceId(u64);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    /// The most sequences in one step.
    pub parallel: usize,
    /// The most pages, if the device has room for them.
    pub pages: usize,
    /// For a model whose sequences need one.
    pub slots: Option<SlotLimits>,
}

/// What a model is doing now, and has done since it was loaded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    /// Sequences that have work left and hold pages.
    pub running: usize,
    /// Those that have work left and hold none yet, or none any more.
    pub waiting: usize,
    pub pages_in_use: usize,
    /// Held by nobody, and kept in case their prefix comes again.
    pub pages_cached: usize,
    /// What the device's pools have room for.
    pub pages_reserved: usize,
    pub slots_in_use: usize,
    pub steps: u64,
    /// Computed, again too after a preemption.
    pub prompt_tokens: u64,
    /// Found in the prefix cache.
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub preemptions: u64,
    pub drafts: Drafts,
}

pub(crate) struct Table {
    pub(super) device: String,
    pub(super) limits: Limits,
    pub(super) sequences: BTreeMap<SequenceId, Sequence>,
    pub(super) pages: Pages,
    /// A model without slots has none.
    pub(super) slots: Slots,
    pub(super) budget: Budget,
    /// What the program has room for. Only its pages are ever fewer than those that are guaranteed.
    pub(super) reserved: Capacity,
    /// The widest step that the device has turned out to have room for.
    pub(super) most_tokens: usize,
    pub(super) most_outputs: usize,
    /// Whether all was given up for the oldest sequence.
    pub(super) has_retreated: bool,
    /// By one sequence.
    pub(super) most_pages_held: usize,
    /// The latest step of each kind, so that the kinds take turns.
    pub(super) served: BTreeMap<Kind, u64>,
    pub(super) stats: Stats,
    pub(super) lost: bool,
    opened: u64,
}

impl Table {
    pub(super) fn new(device: String, limits: Limits, budget: Budget) -> Self {
        Self {
            device,
            limits,
            sequences: BTreeMap::new(),
            pages: Pages::new(0),
            slots: Slots::new(0),
            reserved: Capacity { pages: 0, ..budget.guaranteed },
            budget,
            most_tokens: 0,
            most_outputs: 0,
            has_retreated: false,
            most_pages_held: 0,
            served: BTreeMap::new(),
            stats: Stats::default(),
            lost: false,
            opened: 0,
        }
    }

    /// One of `group` sequences that have one reader.
    pub fn open(&mut self, step_tokens: usize, group: usize) -> SequenceId {
        self.opened += 1;
        self.sequences.insert(SequenceId(self.opened), Sequence::new(step_tokens, group));
        SequenceId(self.opened)
    }

    /// Appends tokens to a sequence that has no goal, and sets one. Nothing runs yet.
    pub fn feed(
        &mut self,
        id: SequenceId,
        tokens: &[u32],
        goal: Goal,
        media_embeddings: Vec<MediaEmbeddings>,
    ) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.tokens.extend(tokens);
            sequence.media_embeddings.0.extend(media_embeddings);
            (sequence.given, sequence.goal) = (sequence.tokens.len(), Some(goal));
        }
        self.reset_limits();
    }

    /// Has a sequence without a goal feed the tokens that it has, if any are left to feed.
    pub fn refill(&mut self, id: SequenceId) {
        if self.sequences.get(&id).is_some_and(|sequence| sequence.fed < sequence.tokens.len()) {
            self.feed(id, &[], Goal::Cache, Vec::new());
        }
    }

    /// Drops a sequence's goal, its results, and its tokens from `len` on. A step in flight may still write
    /// its pages, but whoever takes them next writes later.
    pub fn rewind(&mut self, id: SequenceId, len: usize) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.goal = None;
            sequence.outputs.clear();
            sequence.tokens.truncate(len);
            sequence.media_embeddings.0.retain(|media| media.positions.end <= len);
            self.most_pages_held = self.most_pages_held.max(sequence.pages.len());
            let is_too_far = self.limits.slots.is_some_and(|slots| sequence.rewind_to(len) > slots.rewinds);
            sequence.unfeed(if is_too_far { 0 } else { len }, &mut self.pages, &mut self.slots);
        }
    }

    /// Gives a sequence without tokens the rows that it is to attend to besides them.
    pub fn set_source(&mut self, id: SequenceId, source: Arc<[f32]>) {
        self.sequences.entry(id).and_modify(|sequence| sequence.source = Some(source));
    }

    /// Drops the tokens from `len` on of a sequence that has a source and no goal. Unlike a rewind, this never costs it
    /// its slot, which holds the source's keys and values, nor its pages, by which it can be preempted.
    pub fn truncate(&mut self, id: SequenceId, len: usize) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.tokens.truncate(len);
            sequence.fed = sequence.fed.min(len);
        }
    }

    pub fn close(&mut self, id: SequenceId) {
        self.rewind(id, 0);
        self.sequences.remove(&id);
        debug_assert!(!self.sequences.is_empty() || self.pages.in_use() == 0, "a page was lost");
        self.reset_limits();
    }

    pub fn cached_tokens(&self, id: SequenceId) -> usize {
        self.sequences.get(&id).map_or(0, |sequence| sequence.cached)
    }

    pub fn stats(&self) -> Stats {
        let busy = || self.sequences.values().filter(|sequence| sequence.goal.is_some());
        let waiting = busy().filter(|sequence| sequence.pages.is_empty()).count();
        let (pages_in_use, pages_cached) = (self.pages.in_use(), self.pages.cached());
        Stats {
            running: busy().count() - waiting,
            waiting,
            pages_in_use,
            pages_cached,
            pages_reserved: self.reserved.pages,
            slots_in_use: self.slots.in_use(),
            ..self.stats
        }
    }

    pub fn is_lost(&self) -> bool {
        self.lost
    }

    /// Hands out what a step read, or its failure.
    pub(super) fn deliver(&mut self, plan: &Plan, reads: Result<Vec<Vec<u8>>>) {
        // Also when all of its sequences have left.
        self.lost |= matches!(reads, Err(pewter_graph::Error::DeviceLost(_)));
        for (id, share) in &plan.shares {
            self.keep_snapshot(*id, share, reads.is_ok());
            let Some(sequence) = self.sequences.get_mut(id).filter(|sequence| sequence.epoch == share.epoch)
            else {
                continue;
            };
            let reads = match &reads {
                Ok(reads) => reads,
                Err(cause) => {
                    self.fail(*id, share.positions.clone(), cause);
                    continue;
                }
            };
            let rows = [0, 1].map(|index| {
                let read = reads.get(index).map_or(&[][..], Vec::as_slice);
                let row_bytes = read.len().checked_div(plan.step.outputs.len()).unwrap_or(0);
                &read[share.rows.start * row_bytes..share.rows.end * row_bytes]
            });
            let known = sequence.tokens.len();
            if sequence.deliver(share, rows, &mut self.pages) {
                self.stats.generated_tokens += (sequence.tokens.len() - known) as u64;
                self.stats.drafts += std::mem::take(&mut sequence.drafts);
            } else {
                sequence.fail(Error::NotFinite {
                    stage: stage(&share.positions),
                    device: self.device.clone(),
                    what: "logits",
                });
                // The fault may lie in any page that it read.
                self.pages.forget();
            }
        }
    }

    pub(super) fn fail(&mut self, id: SequenceId, positions: Range<usize>, cause: &pewter_graph::Error) {
        self.lost |= matches!(cause, pewter_graph::Error::DeviceLost(_));
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.fail(Error::Step {
                stage: stage(&positions),
                device: self.device.clone(),
                cause: cause.clone(),
            });
        }
    }
}

fn stage(positions: &Range<usize>) -> String {
    match positions.len() {
        1 => format!("decoding at position {}", positions.start),
        _ => format!("prefill of positions {} to {}", positions.start, positions.end - 1),
    }
}
