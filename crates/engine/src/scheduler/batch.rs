//! A reader's side of the scheduler.

use std::sync::Arc;

use pewter_graph::KernelTime;

use super::sequence::Sequence;
use super::{Goal, Output, Scheduler, SequenceId, Table};
use crate::{Cancel, Error, MediaEmbeddings, Result};

/// The open sequences of one reader, which are closed when it is dropped. Any number of batches can be
/// alive, on one thread or many, and they all share their steps.
pub(crate) struct Batch {
    scheduler: Arc<Scheduler>,
    ids: Vec<SequenceId>,
}

impl Batch {
    pub fn open(scheduler: &Arc<Scheduler>, sequences: usize, step_tokens: usize) -> Self {
        let mut table = scheduler.lock();
        let ids = Vec::from_iter((table.opened..).take(sequences));
        table.opened += sequences as u64;
        let new = || Sequence { step_tokens, group: sequences, ..Sequence::default() };
        table.sequences.extend(ids.iter().map(|&id| (id, new())));
        Self { scheduler: Arc::clone(scheduler), ids }
    }

    fn sequence<'a>(&self, table: &'a mut Table, member: usize) -> &'a mut Sequence {
        table.sequences.get_mut(&self.ids[member]).expect("only its batch closes a sequence")
    }

    /// Appends tokens to a member that has no goal, and sets one. Nothing runs yet.
    pub fn feed(&self, member: usize, tokens: &[u32], goal: Goal) {
        self.feed_with(member, tokens, goal, Vec::new());
    }

    /// The same with `media`, which have passed [`crate::Engine::check_media`].
    pub fn feed_with(&self, member: usize, tokens: &[u32], goal: Goal, media: Vec<MediaEmbeddings>) {
        let mut table = self.scheduler.lock();
        let sequence = self.sequence(&mut table, member);
        sequence.tokens.extend(tokens);
        sequence.media_embeddings.0.extend(media);
        (sequence.given, sequence.goal) = (sequence.tokens.len(), Some(goal));
        table.reset_limits();
    }

    /// Drops each member's goal, its results, and its tokens from `len` on. A step in flight may still write
    /// its pages, but whoever takes them next writes later.
    pub fn rewind(&self, len: usize) {
        let mut table = self.scheduler.lock();
        self.ids.iter().for_each(|&id| table.rewind(id, len));
    }

    /// Computes again whatever a rewind has cost its members.
    pub fn refill(&self) -> Result<()> {
        for member in 0..self.ids.len() {
            if self.sequence(&mut self.scheduler.lock(), member).ready(false) > 0 {
                self.feed(member, &[], Goal::Cache);
            }
        }
        self.finish()
    }

    /// Gives a member without tokens the rows that it is to attend to besides them.
    pub fn set_source(&self, member: usize, source: Arc<[f32]>) {
        self.sequence(&mut self.scheduler.lock(), member).source = Some(source);
    }

    /// Drops the tokens from `len` on of a member that has a source and no goal. Unlike a rewind, this never costs it
    /// its slot, which holds the source's keys and values, nor its pages, by which it can be preempted.
    pub fn truncate(&self, member: usize, len: usize) {
        let mut table = self.scheduler.lock();
        let sequence = self.sequence(&mut table, member);
        sequence.tokens.truncate(len);
        sequence.fed = sequence.fed.min(len);
    }

    /// The next result of a member, or `None` once it has reached its goal.
    pub fn next(&self, member: usize) -> Result<Option<Output>> {
        self.next_unless(member, &mut || false)
    }

    /// As [`Batch::next`]. `cancelled` is asked between steps, with no lock held.
    pub fn next_unless(&self, member: usize, cancelled: Cancel) -> Result<Option<Output>> {
        while !cancelled() {
            let mut table = self.scheduler.lock();
            let sequence = self.sequence(&mut table, member);
            if !sequence.outputs.is_empty() || sequence.goal.is_none() {
                return sequence.outputs.pop_front().transpose();
            }
            if let Some(mut turn) = self.scheduler.take_turn(table)? {
                turn.runner.iter_mut().for_each(|runner| self.scheduler.advance(runner));
            }
        }
        Err(Error::Cancelled)
    }

    /// How many of a member's tokens came from the prefix cache.
    pub fn cached_tokens(&self, member: usize) -> usize {
        self.sequence(&mut self.scheduler.lock(), member).cached
    }

    /// Takes every member to its goal, discarding the results.
    pub fn finish(&self) -> Result<()> {
        for member in 0..self.ids.len() {
            while self.next(member)?.is_some() {}
        }
        Ok(())
    }

    /// Runs the next step for its time per kernel. Its results are lost, so rewind next.
    pub fn profile(&self) -> Result<Vec<KernelTime>> {
        loop {
            let Some(mut turn) = self.scheduler.take_turn(self.scheduler.lock())? else { continue };
            let Some(runner) = &mut turn.runner else { continue };
            let plan = self.scheduler.drain(runner).plan(runner, None);
            return plan.map_or(Ok(Vec::new()), |mut plan| Ok(runner.profile(&mut plan)?));
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let mut table = self.scheduler.lock();
        for id in &self.ids {
            table.rewind(*id, 0);
            table.sequences.remove(id);
        }
        debug_assert!(!table.sequences.is_empty() || table.pages.in_use() == 0, "a page was lost");
        table.reset_limits();
        drop(table);
        self.scheduler.trim();
    }
}
