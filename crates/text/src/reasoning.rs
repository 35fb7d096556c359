//! Separates a streamed reply's reasoning from its answer.

use std::mem::take;

use crate::stop::overlap;
use crate::tools::gemma;

pub(crate) const OPEN: &str = "<think>";
pub(crate) const CLOSE: &str = "</think>";
pub(crate) const CHANNEL_OPEN: &str = "<|channel>";
pub(crate) const CHANNEL_CLOSE: &str = "<channel|>";
const CHANNEL_NAME: &str = "thought";

/// How a model marks its reasoning.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReasoningForm {
    /// `<think>...</think>`, at the start of a reply. One that starts otherwise is all answer, tags and all.
    Think,
    /// Gemma 4's `<|channel>thought ...<channel|>`, anywhere in a reply. A tool call closes it too.
    Channel,
}

impl ReasoningForm {
    /// What a prompt ends with when it opens the reasoning, and when it closes it.
    pub(crate) fn tags(self) -> [&'static str; 2] {
        match self {
            Self::Think => [OPEN, CLOSE],
            Self::Channel => ["<|channel>thought", CHANNEL_CLOSE],
        }
    }
}

/// New text of either kind. The reasoning comes first.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Split {
    pub reasoning: String,
    pub answer: String,
}

/// Takes the reasoning out of a reply, with the white space around its tags.
#[derive(Debug, Clone)]
pub struct ReasoningSplitter {
    form: ReasoningForm,
    state: State,
    held: String,
    has_answer: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    /// `is_open` says what follows if the reply does not start with the tag.
    Start {
        is_open: bool,
    },
    ChannelName,
    BeforeReasoning,
    Reasoning,
    BeforeAnswer,
    Answer,
}

impl ReasoningSplitter {
    /// `is_open` says that the prompt opened the reasoning: see [`Prompt::opens_reasoning`](crate::Prompt).
    pub fn new(form: ReasoningForm, is_open: bool) -> Self {
        let state = match form {
            ReasoningForm::Think => State::Start { is_open },
            ReasoningForm::Channel if is_open => State::BeforeReasoning,
            ReasoningForm::Channel => State::Answer,
        };
        Self { form, state, held: String::new(), has_answer: false }
    }

    /// Takes one token's text. A channel's tags are tokens, so one that is spelled in pieces is only text.
    pub fn push(&mut self, text: &str) -> Split {
        let mut split = Split::default();
        let mut tags = [CHANNEL_OPEN, CHANNEL_CLOSE, gemma::OPEN].into_iter();
        let Some(tag) = tags.find(|tag| self.form == ReasoningForm::Channel && text.ends_with(tag)) else {
            self.read(text, &mut split);
            return split;
        };
        self.read(&text[..text.len() - tag.len()], &mut split);
        split.reasoning += &self.finish().reasoning;
        self.state = match tag {
            CHANNEL_OPEN => State::ChannelName,
            _ if self.has_answer => State::Answer,
            _ => State::BeforeAnswer,
        };
        if tag == gemma::OPEN {
            self.read(tag, &mut split);
        }
        split
    }

    /// What was held back. A block that was never closed stays reasoning.
    pub fn finish(&mut self) -> Split {
        let held = take(&mut self.held);
        match self.state {
            State::Start { is_open: false } => Split { answer: held, ..Split::default() },
            State::Start { is_open: true } => Split { reasoning: held.trim().into(), ..Split::default() },
            State::ChannelName => Split::default(),
            _ => Split { reasoning: held.trim_end().into(), ..Split::default() },
        }
    }

    fn read(&mut self, text: &str, split: &mut Split) {
        self.held.push_str(text);
        while let Some(next) = self.advance(split) {
            self.state = next;
        }
        self.has_answer |= !split.answer.is_empty();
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
            State::ChannelName if CHANNEL_NAME.starts_with(trimmed) => None,
            State::ChannelName => {
                self.held = trimmed.strip_prefix(CHANNEL_NAME).unwrap_or(trimmed).into();
                Some(State::BeforeReasoning)
            }
            State::BeforeReasoning | State::BeforeAnswer => {
                self.held = trimmed.into();
                let next = if self.state == State::BeforeAnswer { State::Answer } else { State::Reasoning };
                (!self.held.is_empty()).then_some(next)
            }
            State::Reasoning => {
                let mut end = self.held.len();
                if self.form == ReasoningForm::Think {
                    if let Some((reasoning, rest)) = self.held.split_once(CLOSE) {
                        split.reasoning.push_str(reasoning.trim_end());
                        self.held = rest.into();
                        return Some(State::BeforeAnswer);
                    }
                    end -= overlap(&self.held, CLOSE);
                }
                let ready = self.held[..end].trim_end().len();
                split.reasoning.extend(self.held.drain(..ready));
                None
            }
            State::Answer => {
                split.answer += &take(&mut self.held);
                None
            }
        }
    }
}
