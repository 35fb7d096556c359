//! Every open sequence and every page. Its lock is never held while a step runs.

use std::collections::BTreeMap;
use std::ops::Range;

use pewter_graph::{Capacity, Result};

use super::SequenceId;
use super::memory::Budget;
use super::plan::Plan;
use super::pool::Pages;
use super::runner::Runner;
use super::sequence::{Kind, Sequence};
use super::snapshots::{SlotLimits, Slots};
use super::speculate::Drafts;
use crate::Error;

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
    pub(crate) limits: Limits,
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
    /// The most pages that one sequence has held.
    pub(super) most_pages_held: usize,
    /// The latest step of each kind, so that the kinds take turns.
    pub(super) served: BTreeMap<Kind, u64>,
    pub(super) stats: Stats,
    pub lost: bool,
    /// How many sequences there have been.
    pub(super) opened: u64,
    /// Absent while a thread runs a step.
    pub(super) runner: Option<Runner>,
    /// Whether a thread panicked while it had the runner.
    pub(super) broken: bool,
    /// The threads that wait for the runner to take memory back.
    pub(super) claimants: usize,
}

impl Table {
    pub(super) fn new(device: String, limits: Limits, budget: Budget, runner: Runner) -> Self {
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
            runner: Some(runner),
            broken: false,
            claimants: 0,
        }
    }

    pub(super) fn rewind(&mut self, id: SequenceId, len: usize) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        sequence.goal = None;
        sequence.outputs.clear();
        sequence.tokens.truncate(len);
        sequence.media_embeddings.0.retain(|media| media.positions.end <= len);
        self.most_pages_held = self.most_pages_held.max(sequence.pages.len());
        let is_too_far =
            self.limits.slots.is_some_and(|slots| sequence.reach.saturating_sub(len) > slots.rewinds);
        sequence.unfeed(if is_too_far { 0 } else { len }, &mut self.pages, &mut self.slots);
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
                let (stage, device) = (stage(&share.positions), self.device.clone());
                sequence.fail(Error::NotFinite { stage, device, what: "logits" });
                // The fault may lie in any page that it read.
                self.pages.forget();
            }
        }
    }

    pub(super) fn fail(&mut self, id: SequenceId, positions: Range<usize>, cause: &pewter_graph::Error) {
        self.lost |= matches!(cause, pewter_graph::Error::DeviceLost(_));
        if let Some(sequence) = self.sequences.get_mut(&id) {
            let (stage, device) = (stage(&positions), self.device.clone());
            sequence.fail(Error::Step { stage, device, cause: cause.clone() });
        }
    }
}

fn stage(positions: &Range<usize>) -> String {
    match positions.len() {
        1 => format!("decoding at position {}", positions.start),
        _ => format!("prefill of positions {} to {}", positions.start, positions.end - 1),
    }
}
