//! A model's share of its devices' memory: how it grows, what happens when it cannot, and how it is given back.
//!
//! One sequence with a full context is guaranteed. All beyond that is borrowed from the ledger, for more sequences, wider
//! steps and the prefix cache. So the oldest sequence can always go on, and no model ever waits for another.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pewter_graph::{Capacity, Claim, Graph, Ledger, MemoryPlan, Moves, PAGE_TOKENS, Reclaim};
use pewter_runtime::{Compiled, Requirements};

use super::runner::Runner;
use super::snapshots::Holding;
use super::{Scheduler, SequenceId, Table};
use crate::Error;

/// On the host, the prefix cache takes one part in this many of the memory that the model could have.
const HOST_CACHE_SHARE: u64 = 3;
/// A loop of tool calls needs the system prompt's, the user's and those of two steps.
const MIN_SNAPSHOTS: usize = 4;
/// Each one more has all slots copied.
const MAX_SNAPSHOTS: usize = 32;

thread_local! {
    /// The address of the scheduler whose turn this thread has, or 0.
    pub(super) static STEPPING: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct Budget {
    pub ledgers: Vec<Arc<Ledger>>,
    /// What placement gave the model.
    _allotment: Vec<Claim>,
    pub(super) guaranteed: Capacity,
    /// The prefix cache does not grow into this much, which towers will want.
    leave_free: u64,
    /// About what one more output, page and slot take.
    unit_bytes: [u64; 3],
    /// Whether it gives memory back when it falls idle.
    pub trims: bool,
}

impl Budget {
    pub fn new(graph: &Graph, requirements: &Requirements, compiled: &mut Compiled) -> Self {
        let (plan, guaranteed) = (MemoryPlan::for_graph(graph), requirements.capacity(compiled.context));
        let with_outputs =
            |outputs| plan.buffer_bytes(Capacity { outputs, ..Capacity::default() }).sum::<usize>();
        let (page, slot) =
            (PAGE_TOKENS * graph.state_bytes_per_token(), graph.slotted().map(|slot| slot.bytes));
        Self {
            ledgers: compiled.ledgers.clone(),
            _allotment: std::mem::take(&mut compiled.allotment),
            guaranteed: Capacity { slots: slot.map_or(0, |_| guaranteed.slots), ..guaranteed },
            leave_free: requirements.leave_free,
            unit_bytes: [with_outputs(1) - with_outputs(0), page.max(1), slot.unwrap_or(0)]
                .map(|bytes| bytes as u64),
            trims: compiled.ledgers.iter().any(|ledger| ledger.is_hosts()),
        }
    }
}

impl Table {
    /// Tries again what memory was too short for, since that may have changed.
    pub(super) fn reset_limits(&mut self) {
        (self.most_tokens, self.most_outputs, self.has_retreated) = (usize::MAX, usize::MAX, false);
        self.pages.limit = self.limits.pages;
        self.slots.limit = self.limits.slots.map_or(0, |limits| limits.most);
        self.size_caches();
    }

    fn free_bytes(&self) -> u64 {
        let free = self.budget.ledgers.iter().map(|ledger| ledger.free()).min();
        free.unwrap_or(u64::MAX / 2).saturating_sub(self.budget.leave_free)
    }

    /// The pages and the snapshots that may stay when no sequence is open. The host's memory has other uses, so there they
    /// get only a share of it, though always enough for the longest conversation.
    fn cache_allowance(&self) -> [usize; 2] {
        let ([_, page, slot], own) = (self.budget.unit_bytes, self.reserved.union(self.budget.guaranteed));
        let mut bytes = self.free_bytes() + own.pages as u64 * page + own.slots as u64 * slot;
        if self.budget.ledgers.iter().any(|ledger| ledger.is_hosts()) {
            bytes /= HOST_CACHE_SHARE;
        }
        let snapshots = units(bytes / 2, slot).clamp(MIN_SNAPSHOTS, MAX_SNAPSHOTS);
        [units(bytes.saturating_sub(snapshots as u64 * slot), page).max(self.most_pages_held), snapshots]
    }

    /// Caches grow only into memory that is free, and by half of it at a time, so that wider steps find some too.
    pub(super) fn size_caches(&mut self) {
        let ([_, page, slot], own) = (self.budget.unit_bytes, self.reserved.union(self.budget.guaranteed));
        let ([pages, snapshots], free) = (self.cache_allowance(), self.free_bytes() / 2);
        self.pages.cache_limit = pages.min(own.pages + units(free, page));
        self.slots.cache_limit = (snapshots + self.sequences.len()).min(own.slots + units(free, slot));
    }

    /// Gets a step what it `needs`. Growing copies the pools and stalls the device, so they double, and take at once the
    /// pages that are `coming` for the rest of its prompts.
    pub(super) fn reserve(
        &mut self,
        runner: &mut Runner,
        needs: Capacity,
        coming: usize,
    ) -> pewter_graph::Result<()> {
        let least = self.reserved.union(needs);
        let mut spare = 0;
        if least.pages > self.reserved.pages {
            let for_spares = self.reserved.pages.max(self.budget.guaranteed.pages)
                + units(self.free_bytes() / 2, self.budget.unit_bytes[1]);
            let useful = (self.sequences.len() * self.budget.guaranteed.pages).max(self.pages.cache_limit);
            let wanted =
                (2 * self.reserved.pages).min(for_spares).min(useful).max(self.pages.count_after(coming));
            spare = wanted.min(self.pages.limit).saturating_sub(least.pages);
        }
        while least != self.reserved {
            let capacity = Capacity { pages: least.pages + spare, ..least };
            match runner.program().reserve(capacity) {
                Ok(()) => {
                    self.reserved = capacity;
                    break;
                }
                Err(pewter_graph::Error::OutOfMemory(_)) if spare > 0 => spare /= 2,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// For a step that the device had no memory for, and which takes `more` pages and slots. It tries the
    /// cheapest remedy, and says whether one was left. `None` means that it must wait for the steps in flight.
    pub(super) fn make_do(
        &mut self,
        runner: &mut Runner,
        needs: Capacity,
        more: [usize; 2],
        coming: usize,
    ) -> Option<bool> {
        let (has, sure) = (self.reserved, self.budget.guaranteed);
        let in_use =
            Capacity { pages: self.pages.in_use() + more[0], slots: self.slots.in_use() + more[1], ..needs };
        let least = in_use.union(Capacity { pages: self.pages.in_use() + coming, ..sure }).intersection(has);
        // Each step leaves out an eighth, so that it ends near the widest that fits.
        let narrower = |asked: usize, had: usize| had.max(asked - asked.div_ceil(8));
        if needs.pages > has.pages.max(in_use.pages) || needs.slots > has.slots.max(in_use.slots) {
            // Only the cache was growing.
        } else if least != has {
            if runner.is_busy() {
                return None;
            }
            let wanted = self.bytes(has.union(needs)) - self.bytes(has);
            self.shrink(runner, self.without(wanted, least));
        } else if needs.outputs > has.outputs.max(self.most_outputs)
            || needs.tokens > has.tokens.max(self.most_tokens)
        {
            // A picture that is read whole cannot be narrowed.
            return Some(false);
        } else if needs.outputs > has.outputs {
            self.most_outputs = narrower(needs.outputs, has.outputs);
        } else if needs.tokens > has.tokens {
            self.most_tokens = narrower(needs.tokens, has.tokens);
        } else if needs.slots > has.slots {
            self.slots.limit = has.slots;
        } else if needs.pages > has.pages {
            self.pages.limit = has.pages;
        } else {
            return Some(false);
        }
        // The caches make do with the room that there is.
        (self.pages.cache_limit, self.slots.cache_limit) = (self.reserved.pages, self.reserved.slots);
        Some(true)
    }

    /// Frees pages and slots, with no step in flight. If the `oldest` sequence holds them all, it gets the memory that
    /// wider steps had.
    pub(super) fn give_way(&mut self, runner: &mut Runner, oldest: SequenceId) {
        if self.preempt_one(Some(oldest)) {
            return;
        }
        if !std::mem::replace(&mut self.has_retreated, true) {
            let pages = Capacity { pages: self.reserved.pages, ..Capacity::default() };
            return self.retreat(runner, pages);
        }
        let message = format!(
            "{} has room for the keys and values of {} tokens, and one sequence needs more; use a shorter prompt or \
             reply, or allow more memory",
            self.device,
            self.pages.limit * PAGE_TOKENS
        );
        self.sequences.entry(oldest).and_modify(|sequence| sequence.fail(Error::out_of_memory(message)));
    }

    /// Takes a paused sequence's pages, or else the newest's, whatever kind of work it is. Its tokens are fed again once
    /// there is room, but for those whose pages are still cached.
    fn preempt_one(&mut self, spared: Option<SequenceId>) -> bool {
        let holders = self
            .sequences
            .iter_mut()
            .filter(|(id, sequence)| Some(**id) != spared && !sequence.pages.is_empty());
        let Some((_, sequence)) = holders.max_by_key(|(id, sequence)| (!sequence.is_active(), **id)) else {
            return false;
        };
        sequence.unfeed(0, &mut self.pages, &mut self.slots);
        sequence.preempted = true;
        self.stats.preemptions += u64::from(sequence.goal.is_some());
        true
    }

    /// Keeps to `capacity`, or to what is guaranteed if that is more, until a sequence comes or goes.
    fn retreat(&mut self, runner: &mut Runner, capacity: Capacity) {
        let most = capacity.union(self.budget.guaranteed);
        while (self.pages.in_use() > most.pages || self.slots.in_use() > most.slots) && self.preempt_one(None)
        {
        }
        self.shrink(runner, most.intersection(self.reserved));
        (self.most_tokens, self.most_outputs) = (most.tokens, most.outputs);
        (self.pages.limit, self.slots.limit) = (most.pages.min(self.limits.pages), most.slots);
    }

    fn bytes(&self, Capacity { outputs, pages, slots, .. }: Capacity) -> u64 {
        [outputs, pages, slots]
            .iter()
            .zip(self.budget.unit_bytes)
            .map(|(&count, unit)| count as u64 * unit)
            .sum()
    }

    /// A capacity that is smaller by `bytes`, if that is not below `least`. Activations go first, since they hold nothing.
    fn without(&self, bytes: u64, least: Capacity) -> Capacity {
        let ([_, page, slot], has) = (self.budget.unit_bytes, self.reserved);
        let mut left = Capacity { pages: has.pages, slots: has.slots, ..least };
        // Shrinking copies the pools, so it is not done for every small claim.
        let most =
            self.bytes(has).saturating_sub(bytes.max((self.bytes(has) - self.bytes(least)) / 8).max(1));
        let excess = |left, unit: u64| self.bytes(left).saturating_sub(most).div_ceil(unit.max(1)) as usize;
        left.pages = has.pages.saturating_sub(excess(left, page)).max(least.pages);
        left.slots = has.slots.saturating_sub(excess(left, slot)).max(least.slots);
        left
    }

    /// To a capacity that holds all that is in use, with no step in flight.
    fn shrink(&mut self, runner: &mut Runner, capacity: Capacity) {
        if capacity == self.reserved {
            return;
        }
        let moves =
            Moves { pages: self.pages.compact(capacity.pages), slots: self.slots.compact(capacity.slots) };
        let renumber = |number: &mut u32, moves: &[(u32, u32)]| {
            *number = moves.binary_search_by_key(number, |&(from, _)| from).map_or(*number, |at| moves[at].1);
        };
        for sequence in self.sequences.values_mut() {
            sequence.pages.iter_mut().for_each(|page| renumber(page, &moves.pages));
            if let Holding::Own(slot) | Holding::Snapshot(slot) = &mut sequence.holding {
                renumber(slot, &moves.slots);
            }
        }
        self.reserved = capacity;
        if let Err(error) = runner.program().compact(capacity, &moves) {
            tracing::debug!("the prefix cache is lost, because {error}");
            self.lost |= matches!(error, pewter_graph::Error::DeviceLost(_));
            while self.preempt_one(None) {}
            self.pages.forget();
            self.slots.forget();
        }
        self.size_caches();
    }

    /// What is left once it has freed `bytes` that no sequence is using.
    fn after_reclaim(&self, bytes: u64) -> Capacity {
        let is_working = self.sequences.values().any(|sequence| sequence.goal.is_some());
        let steps = if is_working { self.reserved } else { Capacity::default() };
        let in_use = Capacity { pages: self.pages.in_use(), slots: self.slots.in_use(), ..steps };
        self.without(bytes, in_use.union(self.budget.guaranteed).intersection(self.reserved))
    }

    /// What an idle model keeps, if that is much less than it has used.
    fn trimmed(&self) -> Option<Capacity> {
        let [pages, snapshots] = self.cache_allowance();
        let pages = pages.min(self.pages.cached()).max(self.most_pages_held);
        let slots = snapshots.min(self.slots.cached()) + self.budget.guaranteed.slots;
        let kept = Capacity { pages, slots, ..self.budget.guaranteed }.intersection(self.reserved);
        let used = Capacity { pages: self.pages.count_after(0), slots: self.slots.count_after(0), ..kept };
        (self.budget.trims && self.sequences.is_empty() && self.bytes(used) > self.bytes(kept) / 8 * 9)
            .then_some(kept)
    }
}

fn units(bytes: u64, unit: u64) -> usize {
    (bytes / unit.max(1)).min(u32::MAX.into()) as usize
}

impl Scheduler {
    /// Gives the host back what a burst of work took, once the last sequence has closed.
    pub fn trim(&self) {
        if !std::thread::panicking() {
            self.resize(
                |table| table.trimmed().is_some(),
                |table, runner| table.trimmed().into_iter().for_each(|kept| table.shrink(runner, kept)),
            );
        }
    }

    /// Frees what another model asked for while this one was in a step.
    pub(super) fn repay(&self, runner: &mut Runner) {
        if self.owed.load(Relaxed) > 0 {
            let mut table = self.drain(runner);
            let left = table.after_reclaim(self.owed.swap(0, Relaxed));
            table.shrink(runner, left);
        }
    }

    /// Calls `change` between two steps if that `is_useful`, and says whether the model then has less. A thread that is in
    /// a step waits for nothing, since another model's step may be asking for its memory too.
    fn resize(
        &self,
        is_useful: impl Fn(&Table) -> bool,
        change: impl FnOnce(&mut Table, &mut Runner),
    ) -> bool {
        let may_wait = STEPPING.get() == 0;
        let table = if may_wait { Some(self.lock()) } else { self.table.try_lock().ok() };
        let Some(mut table) = table.filter(|table| is_useful(table)) else { return false };
        // Readers stand back, or one would take each turn as soon as it had left it.
        table.claimants += 1;
        let is_taken = |table: &mut Table| may_wait && table.runner.is_none();
        let mut table = self.stepped.wait_while(table, is_taken).unwrap_or_else(|error| error.into_inner());
        table.claimants -= 1;
        let Some(mut turn) = self.turn(&mut table) else { return false };
        drop(table);
        let Some(runner) = &mut turn.runner else { return false };
        let mut table = self.drain(runner);
        let had = table.reserved;
        change(&mut table, runner);
        table.reserved != had
    }
}

impl Reclaim for Scheduler {
    fn reclaim(&self, bytes: u64) -> bool {
        // Its own steps know better what they can spare.
        if STEPPING.get() == self.address() {
            return false;
        }
        let has_freed = self.resize(
            |table| table.after_reclaim(bytes) != table.reserved,
            |table, runner| table.shrink(runner, table.after_reclaim(bytes)),
        );
        if !has_freed && STEPPING.get() != 0 {
            self.owed.store(bytes, Relaxed);
        }
        has_freed
    }

    /// Another model's sequences have no better right than these, so only other work may ask.
    fn preempt(&self, bytes: u64) -> bool {
        let borrows =
            |table: &Table| table.reserved.union(table.budget.guaranteed) != table.budget.guaranteed;
        STEPPING.get() == 0
            && self.resize(borrows, |table, runner| {
                let left = table.without(bytes, table.budget.guaranteed.intersection(table.reserved));
                table.retreat(runner, left);
            })
    }
}
