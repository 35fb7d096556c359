use std::collections::VecDeque;
use std::ops::Range;

use pewter_graph::{PAGE_TOKENS, Sampled, Segment, Step, Token};

use super::pages::Pages;
use crate::Error;
use crate::sampling::Sampler;

/// What is wanted of a sequence once its tokens are in.
#[derive(Debug, Clone)]
pub(crate) enum Goal {
    /// Draw tokens until one of `end_tokens` comes or the sequence is `until` tokens long.
    Draw { sampler: Sampler, until: usize, end_tokens: Vec<u32> },
    /// The logits at these positions, at most `rows_per_step` at a time.
    Logits { positions: Range<usize>, rows_per_step: usize },
    /// Only fill the cache.
    Cache,
}

#[derive(Debug)]
pub(crate) enum Output {
    Token(u32),
    /// The next whole rows of logits.
    Logits(Vec<f32>),
}

/// A sequence's share of a step.
#[derive(Debug, Clone)]
pub(super) struct Share {
    /// The positions that it feeds.
    pub positions: Range<usize>,
    /// Its rows among the step's outputs.
    pub rows: Range<usize>,
}

pub(super) struct Sequence {
    /// The tokens that the host knows: those it was given and those drawn so far.
    pub tokens: Vec<u32>,
    /// How many positions have been submitted. A step that runs ahead makes it one more than are known.
    pub fed: usize,
    pub pages: Vec<u32>,
    /// None once it is reached, or has failed.
    pub goal: Option<Goal>,
    pub outputs: VecDeque<Result<Output, Error>>,
}

impl Sequence {
    pub fn new() -> Self {
        Self { tokens: Vec::new(), fed: 0, pages: Vec::new(), goal: None, outputs: VecDeque::new() }
    }

    pub fn draws(&self) -> bool {
        matches!(self.goal, Some(Goal::Draw { .. }))
    }

    /// Adds up to `room` of its next tokens to `step`. `undelivered` is its row in a step that is
    /// still drawing its next token.
    pub fn join(
        &mut self,
        step: &mut Step,
        room: usize,
        undelivered: Option<usize>,
        pages: &mut Pages,
    ) -> Option<Share> {
        let known = self.tokens.len();
        let token_at = |position: usize| match self.tokens.get(position) {
            Some(&id) => Some(Token::Id(id)),
            None => undelivered.map(|row| Token::Sampled(row as u32)),
        };
        let available = known + usize::from(undelivered.is_some());
        let start = self.fed;
        let mut end = available.min(start + room);
        let wanted = match self.goal.as_ref()? {
            Goal::Draw { until, .. } if available >= *until => return None,
            Goal::Draw { .. } if end == available => end - 1..end,
            Goal::Logits { positions, rows_per_step } => {
                let first = start.max(positions.start);
                end = end.min(first + rows_per_step);
                first..end.min(positions.end)
            }
            Goal::Draw { .. } | Goal::Cache => 0..0,
        };
        if start >= end {
            return None;
        }
        let (first_token, first_row) = (step.tokens.len(), step.outputs.len());
        step.tokens.extend((start..end).filter_map(token_at));
        step.outputs.extend(wanted.clone().map(|position| (first_token + position - start) as u32));
        if let (Some(Goal::Draw { sampler, .. }), false) = (&self.goal, wanted.is_empty()) {
            step.sampling.push(sampler.draw(end, token_at));
        }
        while self.pages.len() * PAGE_TOKENS < end {
            self.pages.push(pages.take());
        }
        step.segments.push(Segment { len: end - start, position: start, pages: self.pages.clone() });
        self.fed = end;
        Some(Share { positions: start..end, rows: first_row..step.outputs.len() })
    }

    /// Takes in its rows of a finished step's result, and says whether they were finite.
    pub fn deliver(&mut self, share: &Share, rows: &[u8]) -> bool {
        let reached = match &self.goal {
            // A step that ran ahead of an end token or a failure.
            None => return true,
            Some(Goal::Draw { .. }) if rows.is_empty() => false,
            Some(Goal::Draw { until, end_tokens, .. }) => {
                let Sampled { token, .. } = bytemuck::pod_read_unaligned(rows);
                if token == Sampled::NOT_FINITE {
                    return false;
                }
                self.tokens.push(token);
                self.outputs.push_back(Ok(Output::Token(token)));
                self.tokens.len() == *until || end_tokens.contains(&token)
            }
            Some(Goal::Logits { .. } | Goal::Cache) => {
                let logits: Vec<f32> = bytemuck::pod_collect_to_vec(rows);
                if !logits.iter().all(|logit| logit.is_finite()) {
                    return false;
                }
                if !logits.is_empty() {
                    self.outputs.push_back(Ok(Output::Logits(logits)));
                }
                share.positions.end == self.tokens.len()
            }
        };
        if reached {
            self.goal = None;
        }
        true
    }

    pub fn fail(&mut self, error: Error) {
        if self.goal.take().is_some() {
            self.outputs.push_back(Err(error));
        }
    }
}
