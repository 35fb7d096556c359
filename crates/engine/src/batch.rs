use std::sync::Arc;

use crate::scheduler::{Goal, Output, Scheduler, SequenceId};
use crate::{MediaEmbeddings, Result};

/// The open sequences of one reader, which are closed when it is dropped. Any number of batches can be
/// alive, on one thread or many, and they all share their steps.
pub(crate) struct Batch {
    scheduler: Arc<Scheduler>,
    ids: Vec<SequenceId>,
}

impl Batch {
    pub fn open(scheduler: &Arc<Scheduler>, sequences: usize, step_tokens: usize) -> Self {
        let mut table = scheduler.lock();
        let ids = (0..sequences).map(|_| table.open(step_tokens, sequences)).collect();
        Self { scheduler: Arc::clone(scheduler), ids }
    }

    pub fn feed(&self, member: usize, tokens: &[u32], goal: Goal) {
        self.feed_with(member, tokens, goal, Vec::new());
    }

    /// The `media_embeddings` have passed [`crate::Engine::check_inserts`].
    pub fn feed_with(
        &self,
        member: usize,
        tokens: &[u32],
        goal: Goal,
        media_embeddings: Vec<MediaEmbeddings>,
    ) {
        self.scheduler.lock().feed(self.ids[member], tokens, goal, media_embeddings);
    }

    /// Computes again whatever a rewind has cost its members.
    pub fn refill(&self) -> Result<()> {
        let mut table = self.scheduler.lock();
        self.ids.iter().for_each(|&id| table.refill(id));
        drop(table);
        self.finish()
    }

    pub fn rewind(&self, len: usize) {
        let mut table = self.scheduler.lock();
        self.ids.iter().for_each(|&id| table.rewind(id, len));
    }

    /// See [`crate::scheduler::Table::set_source`].
    pub fn set_source(&self, member: usize, source: Arc<[f32]>) {
        self.scheduler.lock().set_source(self.ids[member], source);
    }

    /// See [`crate::scheduler::Table::truncate`].
    pub fn truncate(&self, member: usize, len: usize) {
        self.scheduler.lock().truncate(self.ids[member], len);
    }

    /// The next result of a member, or `None` once it has reached its goal.
    pub fn next(&self, member: usize) -> Result<Option<Output>> {
        self.next_unless(member, &mut || false)
    }

    /// As [`Batch::next`]. `cancelled` is asked between steps, with no lock held.
    pub fn next_unless(&self, member: usize, cancelled: &mut dyn FnMut() -> bool) -> Result<Option<Output>> {
        self.scheduler.next(self.ids[member], cancelled)
    }

    /// How many of a member's tokens came from the prefix cache.
    pub fn cached_tokens(&self, member: usize) -> usize {
        self.scheduler.lock().cached_tokens(self.ids[member])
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
        self.scheduler.profile()
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let mut table = self.scheduler.lock();
        self.ids.iter().for_each(|&id| table.close(id));
        drop(table);
        self.scheduler.trim();
    }
}
