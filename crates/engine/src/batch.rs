use std::sync::{Arc, Mutex, MutexGuard};

use crate::scheduler::{Goal, Output, Scheduler, SequenceId};
use crate::{Error, Result};

/// Open sequences that advance together, and are closed when it is dropped. It locks the scheduler for
/// one step at a time, so any number of batches can be alive, on one thread or many.
pub(crate) struct Batch {
    scheduler: Arc<Mutex<Scheduler>>,
    ids: Vec<SequenceId>,
    step_tokens: usize,
}

impl Batch {
    pub fn open(scheduler: &Arc<Mutex<Scheduler>>, sequences: usize, step_tokens: usize) -> Result<Self> {
        let mut batch = Self { scheduler: Arc::clone(scheduler), ids: Vec::new(), step_tokens };
        let mut scheduler = lock(scheduler)?;
        batch.ids.extend((0..sequences).map(|_| scheduler.open()));
        Ok(batch)
    }

    pub fn feed(&self, member: usize, tokens: &[u32], goal: Goal) -> Result<()> {
        lock(&self.scheduler)?.feed(self.ids[member], tokens, goal);
        Ok(())
    }

    pub fn rewind(&self, len: usize) -> Result<()> {
        let mut scheduler = lock(&self.scheduler)?;
        self.ids.iter().for_each(|&id| scheduler.rewind(id, len));
        Ok(())
    }

    /// The next result of a member, or `None` once it has reached its goal.
    pub fn next(&self, member: usize) -> Result<Option<Output>> {
        self.next_unless(member, &mut || false)
    }

    /// As [`Batch::next`]. `cancelled` is asked between steps, with no lock held.
    pub fn next_unless(&self, member: usize, cancelled: &mut dyn FnMut() -> bool) -> Result<Option<Output>> {
        let id = self.ids[member];
        loop {
            if cancelled() {
                return Err(Error::Cancelled);
            }
            let mut scheduler = lock(&self.scheduler)?;
            if let Some(output) = scheduler.take(id) {
                return output.map(Some);
            }
            if !scheduler.is_busy(id) {
                return Ok(None);
            }
            scheduler.advance(&self.ids, self.step_tokens);
        }
    }

    /// Takes every member to its goal, discarding the results.
    pub fn finish(&self) -> Result<()> {
        for member in 0..self.ids.len() {
            while self.next(member)?.is_some() {}
        }
        Ok(())
    }

    /// See [`Scheduler::profile`].
    pub fn profile(&self) -> Result<Vec<pewter_graph::KernelTime>> {
        lock(&self.scheduler)?.profile(&self.ids)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if let Ok(mut scheduler) = self.scheduler.lock() {
            self.ids.iter().for_each(|&id| scheduler.close(id));
        }
    }
}

fn lock(scheduler: &Mutex<Scheduler>) -> Result<MutexGuard<'_, Scheduler>> {
    scheduler.lock().map_err(|_| Error::Poisoned)
}
