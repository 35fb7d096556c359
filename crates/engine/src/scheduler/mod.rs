//! The one step loop: packs all open sequences into steps, keeps the device a step ahead, and hands out
//! results.
//!
//! It has no thread. A reader who finds nothing to read runs the next step for everyone, or waits for the
//! reader who does. So a lone reply crosses no thread, and an idle model takes no processor time.

mod goal;
mod media_upload;
mod pages;
mod plan;
mod runner;
mod sequence;
mod slots;
mod snapshots;
mod speculate;
mod table;
#[cfg(test)]
mod tests;

use std::ops::{ControlFlow, Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use pewter_graph::{KernelTime, Program};

pub(crate) use self::goal::{Constraint, Draw, Drawn, Goal, Output, RowKind};
pub(crate) use self::runner::Layout;
use self::runner::Runner;
pub(crate) use self::slots::SlotLimits;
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
}

pub(crate) struct State {
    table: Table,
    /// Absent while a thread runs a step.
    runner: Option<Runner>,
    /// A thread panicked while it had the runner.
    broken: bool,
}

/// A thread's turn at running steps. When it ends, the waiting readers look again.
struct Turn<'a> {
    scheduler: &'a Scheduler,
    runner: Option<Runner>,
}

impl Scheduler {
    pub fn new(program: Box<dyn Program>, device: String, layout: Layout, limits: Limits) -> Self {
        let state = State {
            table: Table::new(device, limits),
            runner: Some(Runner::new(program, layout)),
            broken: false,
        };
        Self { state: Mutex::new(state), stepped: Condvar::new() }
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
            while let Some((plan, reads)) = runner.finish() {
                self.lock().deliver(&plan, reads);
            }
            let plan = self.lock().plan(runner, None);
            return plan.map_or(Ok(Vec::new()), |mut plan| Ok(runner.profile(&mut plan)?));
        }
    }

    /// If another thread has the turn, it waits for that to end and gives `None`.
    fn take_turn(&self, mut state: MutexGuard<'_, State>) -> Result<Option<Turn<'_>>> {
        if state.broken {
            return Err(Error::Poisoned);
        }
        if let Some(runner) = state.runner.take() {
            return Ok(Some(Turn { scheduler: self, runner: Some(runner) }));
        }
        drop(self.stepped.wait(state));
        Ok(None)
    }

    /// Finishes one step, and leaves the next one running if the device can. A failure is a result of the
    /// sequences that it hit.
    fn advance(&self, runner: &mut Runner) {
        while runner.has_room() {
            let ControlFlow::Continue(draft) = self.draft(runner) else { break };
            let mut state = self.lock();
            let plan = state.plan(runner, draft.as_ref());
            state.stats.pages_reserved = runner.capacity().pages;
            drop(state);
            let Some(plan) = plan else { break };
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
