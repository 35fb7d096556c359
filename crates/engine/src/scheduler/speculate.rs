//! Speculative decoding: when a reply gets a draft, and how long it may be.
//!
//! A step feeds the reply's last token and the draft, and draws at each of those positions as a step of one
//! token would have. Draws count for as long as they equal the draft, so a draft never changes a reply.

use std::ops::ControlFlow;

use pewter_graph::EXACT_TOKENS;

use super::runner::Runner;
use super::sequence::Sequence;
use super::{Scheduler, SequenceId, Table};
use crate::Result;
use crate::sampling::Sampler;

const MAX_DRAFTED: usize = EXACT_TOKENS - 1;
/// After this many misses in a row the pause stops growing, at 62 tokens.
const MAX_MISSES: u32 = 6;

/// Guesses how a sequence goes on. One serves all of a model's replies.
pub(crate) trait Drafter: Send {
    /// Turns to the sequence of these tokens, and says whether it has a guess. It must be quick.
    fn follow(&mut self, tokens: &[u32]) -> bool;

    /// Up to `most` tokens to come after those that it last followed.
    fn draft(&mut self, most: usize, sampler: &Sampler) -> Result<Vec<u32>>;
}

/// How speculation has fared.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Drafts {
    /// Tokens that were guessed and checked.
    pub drafted: u64,
    /// Those of them that the model then drew.
    pub accepted: u64,
}

impl std::ops::AddAssign for Drafts {
    fn add_assign(&mut self, other: Self) {
        self.drafted += other.drafted;
        self.accepted += other.accepted;
    }
}

/// Tokens for a sequence to check, if it turns out to be alone in the next step.
pub(super) struct Draft {
    pub id: SequenceId,
    pub tokens: Vec<u32>,
}

/// Fits one reply's drafts to how its earlier ones fared.
#[derive(Debug)]
pub(super) struct Throttle {
    length: usize,
    misses: u32,
    /// It gets no draft until it has this many tokens.
    paused_until: usize,
    /// A step was kept from running ahead, for a draft that is yet to come.
    held: bool,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { length: 3, misses: 0, paused_until: 0, held: false }
    }
}

impl Throttle {
    /// `known` is the sequence's length with the accepted tokens.
    pub fn record(&mut self, drafted: usize, accepted: usize, known: usize) {
        if accepted == 0 {
            self.miss(known);
        } else {
            self.misses = self.misses.saturating_sub(accepted as u32);
        }
        self.length = if accepted == drafted {
            self.length.max(2 * drafted).min(MAX_DRAFTED)
        } else {
            self.length.midpoint(accepted).max(1)
        };
    }

    fn miss(&mut self, known: usize) {
        self.misses = MAX_MISSES.min(self.misses + 1);
        self.paused_until = known + (1 << self.misses) - 2;
    }
}

impl Sequence {
    /// How many tokens a draft may have now.
    fn draft_room(&self) -> usize {
        // A mask follows from the token before, and a grammar cannot take a token back.
        let Some(draw) = self.draw().filter(|draw| draw.free_draws() > 0) else { return 0 };
        let known = self.tokens.len();
        // Its last token is next, or is in flight. Sharing a step with the prompt would change the rounding.
        let is_decoding = known > self.given && (known - 1..=known).contains(&self.fed);
        if !is_decoding || known < self.throttle.paused_until {
            return 0;
        }
        self.throttle.length.min(draw.until - known - 1).min(draw.free_draws() - 1)
    }
}

impl Table {
    fn only_active(&mut self) -> Option<(SequenceId, &mut Sequence)> {
        let mut active = self.sequences.iter_mut().filter(|(_, sequence)| sequence.is_active());
        let (id, sequence) = active.next()?;
        active.next().is_none().then_some((*id, sequence))
    }
}

impl Scheduler {
    /// The draft for the next step, if any. It breaks if one is in prospect but needs the step in flight.
    pub(super) fn draft(&self, runner: &mut Runner) -> ControlFlow<(), Option<Draft>> {
        const NONE: ControlFlow<(), Option<Draft>> = ControlFlow::Continue(None);
        let is_busy = runner.is_busy();
        let Some(drafter) = &mut runner.drafter else { return NONE };
        let mut state = self.lock();
        let spare_outputs = state.most_outputs.saturating_sub(1);
        let Some((id, sequence)) = state.only_active() else { return NONE };
        let most = sequence.draft_room().min(spare_outputs);
        let has_guess = most > 0 && drafter.follow(&sequence.tokens);
        let was_held = std::mem::replace(&mut sequence.throttle.held, has_guess && is_busy);
        if was_held && !has_guess {
            // The device stood idle for nothing.
            sequence.throttle.miss(sequence.tokens.len());
        }
        let Some(draw) = sequence.draw().filter(|_| has_guess) else { return NONE };
        if is_busy {
            return ControlFlow::Break(());
        }
        let sampler = draw.sampler.clone();
        drop(state);
        match drafter.draft(most, &sampler) {
            Ok(tokens) => ControlFlow::Continue(Some(Draft { id, tokens })),
            Err(error) => {
                tracing::warn!("replies go on without the draft model, because {error}");
                runner.drafter = None;
                NONE
            }
        }
    }
}
