//! The one step loop: packs all open sequences into steps, keeps the device a step ahead, and hands out
//! results.
//!
//! It has no thread. A reader who finds nothing to read runs the next step for everyone, or waits for the
//! reader who does. So a lone reply crosses no thread, and an idle model takes no processor time.

mod goal;
mod media_upload;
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

use std::ops::{ControlFlow, Deref, DerefMut};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use pewter_graph::{KernelTime, Program};

pub(crate) use self::goal::{Chooser, Constraint, Draw, Drawn, Goal, Output, RowKind};
pub(crate) use self::memory::Budget;
use self::memory::STEPPING;
pub(crate) use self::runner::Layout;
use self::runner::Runner;
pub(crate) use self::snapshots::SlotLimits;
pub(crate) use self::speculate::Drafter;
pub use self::speculate::Drafts;
pub use self::table::Stats;
pub(crate) use self::table::{Limits, SequenceId, Table};
use crate::{Error, Result};

/// The most tokens in a step, unless the caller says otherwise.
pub(crate) const STEP_TOKENS: usize = 512;

pub(crate) struct Scheduler {
    state: Mutex<State>,
    stepped: Condvar,
    /// The bytes that another model asked for during a step.
    owed: AtomicU64,
}

pub(crate) struct State {
    table: Table,
    /// Absent while a thread runs a step.
    runner: Option<Runner>,
    /// A thread panicked while it had the runner.
    broken: bool,
    /// The threads that wait for the runner to take memory back.
    claimants: usize,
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
        let (ledgers, runner) = (budget.ledgers.clone(), Some(Runner::new(program, layout)));
        let state = State { table: Table::new(device, limits, budget), runner, broken: false, claimants: 0 };
        let scheduler = Arc::new(Self { state: Mutex::new(state), stepped: Condvar::new(), owed: 0.into() });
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
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A sequence's next result, or `None` once it has reached its goal. `cancelled` is asked between steps,
    /// with no lock held.
    pub fn next(&self, id: SequenceId, cancelled: &mut dyn FnMut() -> bool) -> Result<Option<Output>> {
        while !cancelled() {
            let mut state = self.lock();
            let Some(sequence) = state.sequences.get_mut(&id) else { return Ok(None) };
            if !sequence.outputs.is_empty() || sequence.goal.is_none() {
                return sequence.outputs.pop_front().transpose();
            }
            if let Some(mut turn) = self.take_turn(state)? {
                turn.runner.iter_mut().for_each(|runner| self.advance(runner));
            }
        }
        Err(Error::Cancelled)
    }

    /// Runs the next step for its time per kernel. Its results are lost, so rewind its sequences next.
    pub fn profile(&self) -> Result<Vec<KernelTime>> {
        loop {
            let Some(mut turn) = self.take_turn(self.lock())? else { continue };
            let Some(runner) = &mut turn.runner else { continue };
            let plan = self.drain(runner).plan(runner, None);
            return plan.map_or(Ok(Vec::new()), |mut plan| Ok(runner.profile(&mut plan)?));
        }
    }

    /// If another thread has the turn, it waits for that to end and gives `None`.
    fn take_turn(&self, mut state: MutexGuard<'_, State>) -> Result<Option<Turn<'_>>> {
        if state.broken {
            return Err(Error::Poisoned);
        }
        let turn = if state.claimants == 0 { self.turn(&mut state) } else { None };
        if turn.is_none() {
            drop(self.stepped.wait(state));
        }
        Ok(turn)
    }

    fn turn(&self, state: &mut State) -> Option<Turn<'_>> {
        let runner = state.runner.take_if(|_| !state.broken)?;
        Some(Turn { scheduler: self, runner: Some(runner), outer: STEPPING.replace(self.address()) })
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Finishes the steps in flight.
    fn drain(&self, runner: &mut Runner) -> MutexGuard<'_, State> {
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
        let mut state = self.scheduler.lock();
        state.runner = self.runner.take();
        state.broken |= std::thread::panicking();
        state.table.lost |= state.broken;
        drop(state);
        self.scheduler.stepped.notify_all();
    }
}

impl Deref for State {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.table
    }
}

impl DerefMut for State {
    fn deref_mut(&mut self) -> &mut Table {
        &mut self.table
    }
}
