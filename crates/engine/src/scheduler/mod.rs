//! The one step loop: packs all open sequences into steps, keeps the device a step ahead, and hands out
//! results.
//!
//! It has no thread. A reader who finds nothing to read runs the next step for everyone, or waits for the
//! reader who does. So a lone reply crosses no thread, and an idle model takes no processor time.

mod batch;
mod memory;
mod plan;
mod pool;
mod runner;
mod sequence;
mod snapshots;
mod speculate;
mod table;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use pewter_graph::Program;

pub(crate) use self::batch::Batch;
pub(crate) use self::memory::Budget;
use self::memory::STEPPING;
pub(crate) use self::runner::Layout;
use self::runner::Runner;
pub(crate) use self::sequence::{Chooser, Constraint, Draw, Drawn, Goal, Kind, Output};
pub(crate) use self::snapshots::SlotLimits;
pub(crate) use self::speculate::Drafter;
pub use self::speculate::Drafts;
pub(crate) use self::table::Limits;
pub use self::table::Stats;
use self::table::Table;
use crate::{Error, Result, lock};

/// The most tokens in a step, unless the caller says otherwise.
pub(crate) const STEP_TOKENS: usize = 512;

/// Older sequences have lower ones.
type SequenceId = u64;

pub(crate) struct Scheduler {
    table: Mutex<Table>,
    stepped: Condvar,
    /// The bytes that another model asked for during a step.
    owed: AtomicU64,
}

/// A thread's turn at running steps. When it ends, the waiting readers look again.
struct Turn<'a> {
    scheduler: &'a Scheduler,
    runner: Option<Runner>,
    /// What [`STEPPING`] was before: a draft model's turns lie within its model's.
    outer: usize,
}

impl Scheduler {
    pub fn new(
        program: Box<dyn Program>,
        device: String,
        layout: Layout,
        limits: Limits,
        budget: Budget,
    ) -> Arc<Self> {
        let ledgers = budget.ledgers.clone();
        let table = Table::new(device, limits, budget, Runner::new(program, layout)).into();
        let scheduler = Arc::new(Self { table, stepped: Condvar::new(), owed: 0.into() });
        ledgers.iter().for_each(|ledger| ledger.add_cache(Arc::<Self>::downgrade(&scheduler)));
        scheduler
    }

    /// Has lone replies check this drafter's guesses. Call it before any sequence is open.
    pub fn speculate(&self, drafter: Box<dyn Drafter>) {
        if let Some(runner) = &mut self.lock().runner {
            runner.drafter = Some(drafter);
        }
    }

    /// After a panic it is still good for closing sequences and for reading that the model is lost.
    pub fn lock(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }

    /// If another thread has the turn, it waits for that to end and gives `None`.
    fn take_turn(&self, mut table: MutexGuard<'_, Table>) -> Result<Option<Turn<'_>>> {
        if table.broken {
            return Err(Error::Poisoned);
        }
        let turn = if table.claimants == 0 { self.turn(&mut table) } else { None };
        if turn.is_none() {
            drop(self.stepped.wait(table));
        }
        Ok(turn)
    }

    fn turn(&self, table: &mut Table) -> Option<Turn<'_>> {
        let runner = table.runner.take_if(|_| !table.broken)?;
        Some(Turn { scheduler: self, runner: Some(runner), outer: STEPPING.replace(self.address()) })
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Finishes the steps in flight.
    fn drain(&self, runner: &mut Runner) -> MutexGuard<'_, Table> {
        while let Some((plan, reads)) = runner.finish() {
            self.lock().deliver(&plan, reads);
        }
        self.lock()
    }

    /// Finishes one step, and leaves the next one running if the device can. A failure is a result of the
    /// sequences that it hit.
    fn advance(&self, runner: &mut Runner) {
        self.repay(runner);
        while runner.has_room() {
            let ControlFlow::Continue(draft) = self.draft(runner) else { break };
            let Some(plan) = self.lock().plan(runner, draft.as_ref()) else { break };
            if let Some((plan, cause)) = runner.submit(plan) {
                self.lock().deliver(&plan, Err(cause));
            }
        }
        if let Some((plan, reads)) = runner.finish() {
            self.lock().deliver(&plan, reads);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        STEPPING.set(self.outer);
        let mut table = self.scheduler.lock();
        table.runner = self.runner.take();
        table.broken |= std::thread::panicking();
        table.lost |= table.broken;
        drop(table);
        self.scheduler.stepped.notify_all();
    }
}
