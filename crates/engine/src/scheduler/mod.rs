//! The one step loop: packs sequences into steps, keeps the device a step ahead, and hands out results.

mod pages;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};

use pewter_graph::{Capacity, KernelTime, PAGE_TOKENS, Program, Step, Tensor};

use self::pages::Pages;
pub(crate) use self::sequence::{Goal, Output};
use self::sequence::{Sequence, Share};
use crate::{Error, Result};

/// The most tokens in a step, unless the caller says otherwise.
pub(crate) const STEP_TOKENS: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SequenceId(u64);

/// What the scheduler needs to know of a model.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Layout {
    pub logits: Tensor,
    pub sampled: Tensor,
    /// The most tokens in one sequence.
    pub context: usize,
}

/// A step, and whose tokens it holds.
struct Plan {
    step: Step,
    shares: Vec<(SequenceId, Share)>,
}

pub(crate) struct Scheduler {
    program: Box<dyn Program>,
    device: String,
    layout: Layout,
    capacity: Capacity,
    pages: Pages,
    sequences: HashMap<SequenceId, Sequence>,
    opened: u64,
    /// Submitted steps, oldest first. Between calls there is at most one.
    in_flight: VecDeque<Plan>,
}

impl Scheduler {
    pub fn new(program: Box<dyn Program>, device: String, layout: Layout) -> Self {
        Self {
            program,
            device,
            layout,
            capacity: Capacity::default(),
            pages: Pages::default(),
            sequences: HashMap::new(),
            opened: 0,
            in_flight: VecDeque::new(),
        }
    }

    pub fn open(&mut self) -> SequenceId {
        self.opened += 1;
        self.sequences.insert(SequenceId(self.opened), Sequence::new());
        SequenceId(self.opened)
    }

    /// Appends tokens to a sequence that has no goal, and sets one. Nothing runs yet.
    pub fn feed(&mut self, id: SequenceId, tokens: &[u32], goal: Goal) {
        let sequence = self.sequence(id);
        sequence.tokens.extend(tokens);
        sequence.goal = Some(goal);
    }

    /// Drops a sequence's goal, its results, and its tokens from `len` on.
    pub fn rewind(&mut self, id: SequenceId, len: usize) {
        self.sequence(id).goal = None;
        while self.in_flight.iter().any(|plan| plan.shares.iter().any(|(member, _)| *member == id)) {
            self.finish_oldest();
        }
        let sequence = self.sequence(id);
        sequence.outputs.clear();
        sequence.tokens.truncate(len);
        sequence.fed = sequence.fed.min(len);
        let spare = sequence.pages.split_off(sequence.fed.div_ceil(PAGE_TOKENS));
        self.pages.give_back(spare);
    }

    pub fn close(&mut self, id: SequenceId) {
        self.rewind(id, 0);
        self.sequences.remove(&id);
        debug_assert!(!self.sequences.is_empty() || self.pages.in_use() == 0, "a page was lost");
    }

    /// Whether a sequence is still on its way to its goal.
    pub fn is_busy(&self, id: SequenceId) -> bool {
        self.sequences[&id].goal.is_some()
    }

    /// A sequence's oldest result that has not been taken.
    pub fn take(&mut self, id: SequenceId) -> Option<Result<Output>> {
        self.sequence(id).outputs.pop_front()
    }

    /// Finishes one step, and on a device that works alongside the host leaves the next one running.
    /// Steps hold up to `step_tokens` tokens of `ids`, served in order. A failure is a result of the
    /// sequences that it hit.
    pub fn advance(&mut self, ids: &[SequenceId], step_tokens: usize) {
        let depth = if self.program.is_asynchronous() { 2 } else { 1 };
        while self.in_flight.len() < depth {
            let Some(plan) = self.plan(ids, step_tokens) else { break };
            match self.submit(&plan.step) {
                Ok(()) => self.in_flight.push_back(plan),
                Err(error) => self.fail(&plan, &error),
            }
        }
        self.finish_oldest();
    }

    /// Runs the next step of `ids` for its time per kernel. Its results are lost, so rewind them next.
    pub fn profile(&mut self, ids: &[SequenceId]) -> Result<Vec<KernelTime>> {
        while !self.in_flight.is_empty() {
            self.finish_oldest();
        }
        let Some(plan) = self.plan(ids, STEP_TOKENS) else { return Ok(Vec::new()) };
        self.reserve(plan.step.needs())?;
        Ok(self.program.profile(&plan.step)?)
    }

    fn sequence(&mut self, id: SequenceId) -> &mut Sequence {
        self.sequences.get_mut(&id).expect("a sequence is used only while it is open")
    }

    fn plan(&mut self, ids: &[SequenceId], step_tokens: usize) -> Option<Plan> {
        let mut plan = Plan { step: Step::default(), shares: Vec::new() };
        // A step samples all of its outputs or none, so the first sequence decides who may join.
        let mut draws = None;
        for &id in ids {
            let Some(sequence) = self.sequences.get_mut(&id) else { continue };
            let room = step_tokens - plan.step.tokens.len();
            if room == 0 || draws.is_some_and(|draws| draws != sequence.draws()) {
                continue;
            }
            let undelivered = (self.in_flight.iter().flat_map(|plan| &plan.shares))
                .find(|(member, share)| *member == id && sequence.draws() && !share.rows.is_empty())
                .map(|(_, share)| share.rows.start);
            if let Some(share) = sequence.join(&mut plan.step, room, undelivered, &mut self.pages) {
                draws = Some(sequence.draws());
                plan.shares.push((id, share));
            }
        }
        draws.map(|_| plan)
    }

    fn reserve(&mut self, needs: Capacity) -> pewter_graph::Result<()> {
        let most = self.sequences.len() * self.layout.context.div_ceil(PAGE_TOKENS);
        let pages = pages::grown(self.capacity.pages, needs.pages, most);
        let capacity = self.capacity.union(Capacity { pages, ..needs });
        if capacity != self.capacity {
            self.program.reserve(capacity)?;
            self.capacity = capacity;
        }
        Ok(())
    }

    fn submit(&mut self, step: &Step) -> pewter_graph::Result<()> {
        self.reserve(step.needs())?;
        let read = if step.sampling.is_empty() { self.layout.logits } else { self.layout.sampled };
        self.program.submit(step, (!step.outputs.is_empty()).then_some(read).as_slice())
    }

    fn finish_oldest(&mut self) {
        let Some(plan) = self.in_flight.pop_front() else { return };
        let result = match self.program.wait() {
            Ok(mut reads) => reads.pop().unwrap_or_default(),
            Err(error) => return self.fail(&plan, &error),
        };
        let row_bytes = result.len().checked_div(plan.step.outputs.len()).unwrap_or(0);
        for (id, share) in &plan.shares {
            let rows = &result[share.rows.start * row_bytes..share.rows.end * row_bytes];
            if !self.sequence(*id).deliver(share, rows) {
                let error = Error::NotFinite { stage: stage(share), device: self.device.clone() };
                self.sequence(*id).fail(error);
            }
        }
    }

    fn fail(&mut self, plan: &Plan, error: &pewter_graph::Error) {
        for (id, share) in &plan.shares {
            let error =
                Error::Step { stage: stage(share), device: self.device.clone(), cause: error.clone() };
            self.sequence(*id).fail(error);
        }
    }
}

fn stage(Share { positions, .. }: &Share) -> String {
    match positions.len() {
        1 => format!("decoding at position {}", positions.start),
        _ => format!("prefill of positions {} to {}", positions.start, positions.end - 1),
    }
}
