//! The prefix cache of a model with slots: where sequences leave snapshots, and how others start from them.
//!
//! A snapshot is taken at the end of a page: near the end of a prompt, where the next turn of a conversation
//! parts from it, and wherever another prompt has been seen to part from it. All of this does nothing for a
//! model without slots.

use pewter_graph::{PAGE_TOKENS, SlotCopy, Step};

use super::pages::Prefix;
use super::sequence::{Sequence, Share};
use super::slots::{Holding, Slots};
use super::{SequenceId, Table};

/// A template ends a prompt with up to this many tokens that it leaves out once the turn is history.
const OPENING_TOKENS: usize = 8;

impl Sequence {
    pub fn lacks_slot(&self) -> bool {
        !matches!(self.holding, Holding::Own(_))
    }

    pub fn is_at_mark(&self) -> bool {
        !self.lacks_slot() && self.marks.contains(&self.fed)
    }

    /// Gives the segment that it has just added to `step` a slot. Returns what it held instead, if anything.
    pub fn join_slots(
        &mut self,
        step: &mut Step,
        share: &mut Share,
        saves: bool,
        slots: &mut Slots,
    ) -> Holding {
        let (slot, before) = match self.holding {
            Holding::Own(slot) => (slot, Holding::Nothing),
            before => (slots.take(), before),
        };
        self.holding = Holding::Own(slot);
        if let Some(segment) = step.segments.last_mut() {
            segment.slot = Some(slot);
        }
        if let Holding::Snapshot(prefix) = before {
            step.copies.extend(slots.snapshot_of(prefix).map(|from| SlotCopy { from, to: slot }));
        }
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
        let Some(slots) = &self.slots else { return found.len() };
        let has_snapshot = |&(_, prefix): &(u32, Prefix)| slots.snapshot_of(prefix).is_some();
        found.iter().rposition(has_snapshot).filter(|_| sequence.pages.is_empty()).map_or(0, |last| last + 1)
    }

    /// Whether a slot is left after the `seated` have theirs, for a sequence that starts after the page `last`.
    pub(super) fn has_slot_after(
        &self,
        seated: impl Iterator<Item = SequenceId>,
        last: Option<&(u32, Prefix)>,
    ) -> bool {
        self.slots.as_ref().is_none_or(|slots| {
            let held = last.is_some_and(|&(_, prefix)| slots.is_idle(prefix));
            seated.filter(|id| self.sequences[id].lacks_slot()).count() + usize::from(held)
                < slots.available()
        })
    }

    /// Whether a sequence that could skip `usable` pages does better to wait for one of `earlier`, which is then
    /// told to leave a snapshot where the two part.
    pub(super) fn awaits_snapshot(&mut self, id: SequenceId, earlier: &[SequenceId], usable: usize) -> bool {
        let sequence = &self.sequences[&id];
        if self.slots.is_none() || !sequence.shares_prefix() {
            return false;
        }
        let parting = |other: &SequenceId| {
            let leader = Some(&self.sequences[other]).filter(|leader| leader.shares_prefix())?;
            let position = PAGE_TOKENS * sequence.common_pages(leader, sequence.cacheable_pages());
            let will_pass =
                leader.marks.contains(&position) || leader.fed < position && position < leader.tokens.len();
            (will_pass && position > usable * PAGE_TOKENS).then_some((position, *other))
        };
        let Some((position, leader)) = earlier.iter().filter_map(parting).max() else { return false };
        self.sequences.entry(leader).and_modify(|leader| _ = leader.marks.insert(position));
        true
    }

    /// For a sequence that is about to skip the `usable` pages, of the `known` ones that others had too.
    pub(super) fn start_from_snapshot(&mut self, id: SequenceId, usable: &[(u32, Prefix)], known: usize) {
        let Some((slots, sequence)) = self.slots.as_mut().zip(self.sequences.get_mut(&id)) else { return };
        if let Some(&(_, prefix)) = usable.last() {
            sequence.holding = slots.share(prefix);
        }
        if sequence.shares_prefix() {
            let near_end = sequence.given.saturating_sub(OPENING_TOKENS) / PAGE_TOKENS;
            let pages = [known, near_end].into_iter().filter(|&pages| pages > usable.len());
            sequence.marks.extend(pages.map(|pages| pages * PAGE_TOKENS));
        }
        sequence.marks.retain(|&mark| mark > usable.len() * PAGE_TOKENS);
    }

    /// The most tokens that a sequence can feed in its next step, which ends at a mark.
    pub(super) fn longest_segment(&self, sequence: &Sequence) -> usize {
        let to_mark =
            sequence.marks.range(sequence.fed + 1..).next().map_or(usize::MAX, |mark| mark - sequence.fed);
        self.slots.as_ref().map_or(usize::MAX, |slots| slots.limits.longest_segment.min(to_mark))
    }

    /// Publishes the snapshot that a finished step took for `share`, before that step's pages are.
    pub(super) fn keep_snapshot(&mut self, id: SequenceId, share: &Share, succeeded: bool) {
        let Some((slots, slot)) = self.slots.as_mut().zip(share.snapshot) else { return };
        let sequence = self.sequences.get_mut(&id).filter(|sequence| sequence.epoch == share.epoch);
        let published = sequence.map(|sequence| {
            sequence.marks.remove(&share.positions.start);
            sequence.published
        });
        match published.filter(|(pages, _)| succeeded && pages * PAGE_TOKENS == share.positions.start) {
            Some((_, prefix)) => slots.publish(prefix, slot),
            None => slots.give_back(Holding::Own(slot)),
        }
    }
}
