//! Separates a streamed reply's reasoning from its answer.

use std::mem::take;

use crate::stop::overlap;

pub(crate) const OPEN: &str = "<think>";
pub(crate) const CLOSE: &str = "</think>";

/// New text of either kind. The reasoning comes first.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Split {
    pub reasoning: String,
    pub answer: String,
}

/// Takes a `<think>...</think>` block off the start of a reply, with the white space around its tags.
/// A reply that starts otherwise passes unchanged, tags and all.
#[derive(Debug, Clone)]
pub struct ReasoningSplitter {
    state: State,
    held: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    /// `is_open` says what follows if the reply does not start with the tag.
    Start {
        is_open: bool,
    },
    BeforeReasoning,
    Reasoning,
    BeforeAnswer,
    Answer,
}

impl ReasoningSplitter {
    /// `is_open` says that the prompt ended with `<think>`: see [`Prompt::opens_reasoning`](crate::Prompt).
    pub fn new(is_open: bool) -> Self {
        Self { state: State::Start { is_open }, held: String::new() }
    }

    pub fn push(&mut self, text: &str) -> Split {
        self.held.push_str(text);
        let mut split = Split::default();
        while let Some(next) = self.advance(&mut split) {
            self.state = next;
        }
        split
    }

    /// What was held back. A block that was never closed stays reasoning.
    pub fn finish(&mut self) -> Split {
        let held = take(&mut self.held);
        match self.state {
            State::Start { is_open: false } => Split { answer: held, ..Split::default() },
            State::Start { is_open: true } => Split { reasoning: held.trim().into(), ..Split::default() },
            _ => Split { reasoning: held.trim_end().into(), ..Split::default() },
        }
    }

    /// Moves what it can from `held` to `split`. `None` asks for more text.
    fn advance(&mut self, split: &mut Split) -> Option<State> {
        let trimmed = self.held.trim_start();
        match self.state {
            State::Start { is_open } => match trimmed.strip_prefix(OPEN) {
                Some(rest) => {
                    self.held = rest.into();
                    Some(State::BeforeReasoning)
                }
                None if OPEN.starts_with(trimmed) => None,
                None => Some(if is_open { State::BeforeReasoning } else { State::Answer }),
            },
            State::BeforeReasoning | State::BeforeAnswer => {
                self.held = trimmed.into();
                let next = if self.state == State::BeforeAnswer { State::Answer } else { State::Reasoning };
                (!self.held.is_empty()).then_some(next)
            }
            State::Reasoning => {
                if let Some((reasoning, rest)) = self.held.split_once(CLOSE) {
                    split.reasoning.push_str(reasoning.trim_end());
                    self.held = rest.into();
                    return Some(State::BeforeAnswer);
                }
                let ready = self.held[..self.held.len() - overlap(&self.held, CLOSE)].trim_end().len();
                split.reasoning.extend(self.held.drain(..ready));
                None
            }
            State::Answer => {
                split.answer = take(&mut self.held);
                None
            }
        }
    }
}
