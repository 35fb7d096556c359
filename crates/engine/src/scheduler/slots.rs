//! Slots: who has one to advance, and which prefixes have a snapshot in one.
//!
//! A slot cannot be taken back to an earlier token, so a prefix's pages are of use only with its snapshot.

use std::collections::{BTreeSet, HashMap};

use super::pages::Prefix;

#[derive(Debug, Clone, Copy)]
pub(crate) struct SlotLimits {
    /// At least 2.
    pub most: usize,
    /// How many snapshots may be added to the slots that sequences have needed at once.
    pub cached: usize,
    /// As in [`pewter_graph::Slotted`].
    pub longest_segment: usize,
    pub rewinds: usize,
}

/// Where a sequence's state is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Holding {
    #[default]
    Nothing,
    /// In a snapshot, which it keeps from being evicted until it has a copy.
    Snapshot(Prefix),
    Own(u32),
}

#[derive(Debug)]
struct Snapshot {
    slot: u32,
    holders: usize,
    used: u64,
}

#[derive(Debug)]
pub(super) struct Slots {
    pub limits: SlotLimits,
    count: usize,
    free: BTreeSet<u32>,
    snapshots: HashMap<Prefix, Snapshot>,
    clock: u64,
}

impl Slots {
    pub fn new(limits: SlotLimits) -> Self {
        Self { limits, count: 0, free: BTreeSet::new(), snapshots: HashMap::new(), clock: 0 }
    }

    fn idle(&self) -> impl Iterator<Item = (&Prefix, &Snapshot)> {
        self.snapshots.iter().filter(|(_, snapshot)| snapshot.holders == 0)
    }

    pub fn in_use(&self) -> usize {
        self.count - self.free.len() - self.idle().count()
    }

    /// How many more can be taken.
    pub fn available(&self) -> usize {
        self.limits.most.max(self.count) - self.in_use()
    }

    /// How many there will be once `more` have been taken.
    pub fn count_after(&self, more: usize) -> usize {
        let reused = self.free.len() + self.idle().count().saturating_sub(self.limits.cached);
        (self.count + more.saturating_sub(reused)).min(self.limits.most).max(self.count)
    }

    /// One must be [`Slots::available`].
    pub fn take(&mut self) -> u32 {
        let grows = self.count_after(1) > self.count;
        let oldest = self.idle().min_by_key(|(_, snapshot)| snapshot.used).map(|(&prefix, _)| prefix);
        let reused =
            self.free.pop_first().or_else(|| Some(self.snapshots.remove(&oldest.filter(|_| !grows)?)?.slot));
        reused.unwrap_or_else(|| {
            self.count += 1;
            self.count as u32 - 1
        })
    }

    pub fn give_back(&mut self, holding: Holding) {
        match holding {
            Holding::Nothing => {}
            Holding::Own(slot) => _ = self.free.insert(slot),
            Holding::Snapshot(prefix) => {
                self.snapshots.get_mut(&prefix).into_iter().for_each(|kept| kept.holders -= 1)
            }
        }
    }

    /// Makes a slot that was taken the snapshot of `prefix`, unless that has one.
    pub fn publish(&mut self, prefix: Prefix, slot: u32) {
        self.clock += 1;
        let kept = self.snapshots.entry(prefix).or_insert(Snapshot { slot, holders: 0, used: self.clock });
        if kept.slot != slot {
            self.free.insert(slot);
        }
    }

    pub fn snapshot_of(&self, prefix: Prefix) -> Option<u32> {
        self.snapshots.get(&prefix).map(|snapshot| snapshot.slot)
    }

    pub fn is_idle(&self, prefix: Prefix) -> bool {
        self.snapshots.get(&prefix).is_some_and(|snapshot| snapshot.holders == 0)
    }

    /// Becomes a holder of the snapshot that `prefix` has.
    pub fn share(&mut self, prefix: Prefix) -> Holding {
        let Some(snapshot) = self.snapshots.get_mut(&prefix) else { return Holding::Nothing };
        self.clock += 1;
        (snapshot.holders, snapshot.used) = (snapshot.holders + 1, self.clock);
        Holding::Snapshot(prefix)
    }
}
