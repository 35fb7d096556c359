//! The prefix cache of a model with slots: where sequences leave snapshots, and how others start from them.
//!
//! A slot cannot be taken back to an earlier token, so a prefix's pages are of use only with a snapshot of it. One is taken
//! at the end of a page: before the end of the first message, which other conversations share, near the end of a prompt,
//! where the next turn parts from it, and wherever another prompt has been seen to part from it. All of this does nothing
//! for a model without slots.

use pewter_graph::{PAGE_TOKENS, SlotCopy, Step};

use super::pool::{Pool, Prefix};
use super::sequence::{Sequence, Share};
use super::{SequenceId, Table};

/// A template ends a prompt with up to this many tokens that it leaves out once the turn is history.
const OPENING_TOKENS: usize = 8;

/// A published slot is the snapshot of a prefix.
pub(super) type Slots = Pool<Prefix, Landmark>;

#[derive(Debug, Clone, Copy)]
pub(crate) struct SlotLimits {
    /// At least 2.
    pub most: usize,
    /// As in [`pewter_graph::Slotted`].
    pub longest_segment: usize,
    pub rewinds: usize,
}

/// Where in a conversation a snapshot lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Landmark {
    /// At a message that conversations come back to. A template drops the reasoning of all steps since the user's last
    /// message once there is another, so the prompt then parts from the cache there.
    Message,
    ToolStep,
}

/// Where a sequence's state is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Holding {
    #[default]
    Nothing,
    /// In a snapshot, which it keeps from being evicted until it has a copy.
    Snapshot(u32),
    Own(u32),
}

impl Holding {
    pub fn slot(self) -> Option<u32> {
        if let Self::Snapshot(slot) | Self::Own(slot) = self { Some(slot) } else { None }
    }
}

impl Sequence {
    pub fn lacks_slot(&self) -> bool {
        !matches!(self.holding, Holding::Own(_))
    }

    pub fn is_at_mark(&self) -> bool {
        !self.lacks_slot() && self.marks.contains_key(&self.fed)
    }

    /// Gives the segment that it has just added to `step` a slot. Returns the snapshot that it held instead, if any.
    pub fn join_slots(
        &mut self,
        step: &mut Step,
        share: &mut Share,
        saves: bool,
        slots: &mut Slots,
    ) -> Option<u32> {
        let (slot, before) = match self.holding {
            Holding::Own(slot) => (slot, None),
            before => (slots.take(), before.slot()),
        };
        self.holding = Holding::Own(slot);
        if let Some(segment) = step.segments.last_mut() {
            segment.slot = Some(slot);
        }
        step.copies.extend(before.map(|from| SlotCopy { from, to: slot }));
        share.snapshot = saves.then(|| slots.take());
        step.copies.extend(share.snapshot.map(|to| SlotCopy { from: slot, to }));
        if !saves {
            self.marks.remove(&share.positions.start);
        }
        before
    }
}

impl Table {
    /// How many of the pages that a sequence has `found` it can skip.
    pub(super) fn usable_pages(&self, sequence: &Sequence, found: &[(u32, Prefix)]) -> usize {
        if self.limits.slots.is_none() {
            return found.len();
        }
        let has_snapshot = |(_, prefix): &(u32, Prefix)| self.slots.get(prefix).is_some();
        found.iter().rposition(has_snapshot).filter(|_| sequence.pages.is_empty()).map_or(0, |last| last + 1)
    }

    /// Whether a slot is left after the `admitted` have theirs, for a sequence that starts after the page `last`.
    pub(super) fn has_slot_after(
        &self,
        admitted: impl Iterator<Item = SequenceId>,
        last: Option<&(u32, Prefix)>,
    ) -> bool {
        let snapshot = last.and_then(|(_, prefix)| self.slots.get(prefix));
        let held = snapshot.is_some_and(|(slot, _)| !self.slots.is_held(slot));
        self.limits.slots.is_none()
            || admitted.filter(|id| self.sequences[id].lacks_slot()).count() + usize::from(held)
                < self.slots.available()
    }

    /// Whether a sequence that could skip `usable` pages does better to wait for one of `earlier`, which is then
    /// told to leave a snapshot where the two part.
    pub(super) fn awaits_snapshot(&mut self, id: SequenceId, earlier: &[SequenceId], usable: usize) -> bool {
        let sequence = &self.sequences[&id];
        if self.limits.slots.is_none() || !sequence.shares_prefix() {
            return false;
        }
        let parting = |other: &SequenceId| {
            let leader = Some(&self.sequences[other]).filter(|leader| leader.shares_prefix())?;
            let position = PAGE_TOKENS * sequence.common_pages(leader, sequence.cacheable_pages());
            let will_pass = leader.marks.contains_key(&position)
                || leader.fed < position && position < leader.tokens.len();
            (will_pass && position > usable * PAGE_TOKENS).then_some((position, *other))
        };
        let Some((position, leader)) = earlier.iter().filter_map(parting).max() else { return false };
        self.sequences
            .entry(leader)
            .and_modify(|leader| _ = leader.marks.insert(position, Landmark::Message));
        true
    }

    /// For a sequence that is about to skip the `usable` pages, of the `known` ones that others had too.
    pub(super) fn start_from_snapshot(&mut self, id: SequenceId, usable: &[(u32, Prefix)], known: usize) {
        let Some(sequence) = self.sequences.get_mut(&id).filter(|_| self.limits.slots.is_some()) else {
            return;
        };
        let mut passed = Vec::from_iter(usable.iter().filter_map(|(_, prefix)| self.slots.get(prefix)));
        if let Some(&(start, _)) = passed.last() {
            self.slots.share(start);
            sequence.holding = Holding::Snapshot(start);
        }
        // The conversation is past its earlier tool steps. Its first and its latest message count as used.
        for (slot, _) in
            passed.extract_if(..passed.len().saturating_sub(1), |(_, at)| *at == Landmark::ToolStep)
        {
            self.slots.unpublish(slot);
        }
        passed.retain(|(_, at)| *at == Landmark::Message);
        for &(slot, _) in passed.last().into_iter().chain(passed.first()) {
            self.slots.share(slot);
            self.slots.give_back([slot]);
        }
        if let Some(draw) = sequence.draw().filter(|draw| draw.shares_prefix) {
            let first_message = sequence.tokens.iter().position(|token| draw.end_tokens.contains(token));
            let near_end = Some(sequence.given.saturating_sub(OPENING_TOKENS));
            let marks = [
                (near_end, if draw.follows_tool { Landmark::ToolStep } else { Landmark::Message }),
                ((!draw.follows_tool).then_some(known * PAGE_TOKENS), Landmark::Message),
                (first_message, Landmark::Message),
            ];
            let at_page = |(position, landmark): (Option<usize>, _)| {
                Some((position? / PAGE_TOKENS * PAGE_TOKENS, landmark))
            };
            sequence.marks.extend(marks.into_iter().filter_map(at_page));
        }
        sequence.marks.retain(|&mark, _| mark > usable.len() * PAGE_TOKENS);
    }

    /// The most tokens that a sequence can feed in its next step, which ends at a mark.
    pub(super) fn longest_segment(&self, sequence: &Sequence) -> usize {
        let to_mark = sequence
            .marks
            .range(sequence.fed + 1..)
            .next()
            .map_or(usize::MAX, |(mark, _)| mark - sequence.fed);
        self.limits.slots.map_or(usize::MAX, |slots| slots.longest_segment.min(to_mark))
    }

    /// Publishes the snapshot that a finished step took for `share`, before that step's pages are.
    pub(super) fn keep_snapshot(&mut self, id: SequenceId, share: &Share, succeeded: bool) {
        let Some(slot) = share.snapshot else { return };
        if let Some(sequence) = self.sequences.get_mut(&id).filter(|sequence| sequence.epoch == share.epoch)
            && let Some(landmark) = sequence.marks.remove(&share.positions.start)
            && succeeded
            && sequence.published.0 * PAGE_TOKENS == share.positions.start
        {
            self.slots.publish(sequence.published.1, slot, landmark);
        }
        self.slots.give_back([slot]);
    }
}
