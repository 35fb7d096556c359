use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pewter_text::{Decoder, ReasoningSplitter, Split, StopStrings};

use crate::Result;
use crate::batch::Batch;
use crate::scheduler::Output;

/// Whole characters, and never none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Reasoning(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    StopString,
    /// The request's limit on tokens.
    Limit,
    ContextFull,
}

impl Finish {
    /// Whether the model had more to say.
    pub fn is_cut(self) -> bool {
        matches!(self, Self::Limit | Self::ContextFull)
    }
}

/// Wall-clock times, which include any that the reader took between pieces.
#[derive(Debug, Clone, Copy, Default)]
pub struct Timings {
    /// Up to the first drawn token.
    pub prompt: Duration,
    /// From the first drawn token to the latest.
    pub generation: Duration,
    prompt_tokens: usize,
    draws: usize,
}

impl Timings {
    pub fn prompt_rate(&self) -> Option<f64> {
        (self.draws > 0).then(|| self.prompt_tokens as f64 / self.prompt.as_secs_f64())
    }

    pub fn generation_rate(&self) -> Option<f64> {
        (self.draws > 1).then(|| (self.draws - 1) as f64 / self.generation.as_secs_f64())
    }

    fn count_draw(&mut self, elapsed: Duration) {
        if self.draws == 0 {
            self.prompt = elapsed;
        }
        self.generation = elapsed - self.prompt;
        self.draws += 1;
    }
}

/// What turns tokens into pieces, in order.
pub(crate) struct Filters {
    pub decoder: Decoder,
    pub reasoning: Option<ReasoningSplitter>,
    pub stop: StopStrings,
}

impl Filters {
    /// The pieces that a token completes, or with `None` all that was held back.
    fn push(&mut self, token: Option<u32>) -> impl Iterator<Item = Piece> + use<> {
        let text = match token {
            Some(token) => self.decoder.push(token),
            None => self.decoder.finish(),
        };
        let mut split = match &mut self.reasoning {
            Some(splitter) => splitter.push(&text),
            None => Split { reasoning: String::new(), answer: text },
        };
        if let (None, Some(splitter)) = (token, &mut self.reasoning) {
            let rest = splitter.finish();
            split.reasoning += &rest.reasoning;
            split.answer += &rest.answer;
        }
        let mut answer = self.stop.push(&split.answer);
        if token.is_none() {
            answer += &self.stop.finish();
        }
        let reasoning = (!split.reasoning.is_empty()).then_some(Piece::Reasoning(split.reasoning));
        reasoning.into_iter().chain((!answer.is_empty()).then_some(Piece::Text(answer)))
    }
}

/// A reply as it is written. It ends after an error.
pub struct Reply {
    /// None once it has ended, so that its pages go back at once.
    batch: Option<Batch>,
    end_tokens: Vec<u32>,
    /// Why it ends if the model does not end it.
    cut: Finish,
    filters: Filters,
    pieces: VecDeque<Piece>,
    tokens: Vec<u32>,
    finish: Option<Finish>,
    started: Option<Instant>,
    timings: Timings,
}

impl Reply {
    pub(crate) fn new(
        batch: Batch,
        prompt_tokens: usize,
        end_tokens: Vec<u32>,
        cut: Finish,
        filters: Filters,
    ) -> Self {
        Self {
            batch: Some(batch),
            end_tokens,
            cut,
            filters,
            pieces: VecDeque::new(),
            tokens: Vec::new(),
            finish: None,
            started: None,
            timings: Timings { prompt_tokens, ..Timings::default() },
        }
    }

    /// The ids drawn so far, without the end token.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn prompt_tokens(&self) -> usize {
        self.timings.prompt_tokens
    }

    /// Known once the last piece has been read.
    pub fn finish(&self) -> Option<Finish> {
        self.finish.filter(|_| self.pieces.is_empty())
    }

    pub fn timings(&self) -> Timings {
        self.timings
    }

    /// The next piece, unless `cancelled`, which is asked between the model's steps, ends the reply first.
    pub fn next_unless(&mut self, cancelled: &mut dyn FnMut() -> bool) -> Option<Result<Piece>> {
        let started = *self.started.get_or_insert_with(Instant::now);
        while self.pieces.is_empty() {
            match self.batch.as_ref()?.next_unless(0, cancelled) {
                Ok(Some(Output::Token(token))) => {
                    self.timings.count_draw(started.elapsed());
                    self.accept(Some(token));
                }
                Ok(_) => self.accept(None),
                Err(error) => {
                    self.batch = None;
                    return Some(Err(error));
                }
            }
        }
        self.pieces.pop_front().map(Ok)
    }

    /// Takes in a drawn token, or `None` when the limit allows no more.
    fn accept(&mut self, drawn: Option<u32>) {
        let token = drawn.filter(|token| !self.end_tokens.contains(token));
        self.tokens.extend(token);
        self.pieces.extend(self.filters.push(token));
        self.finish = match (drawn, token) {
            _ if self.filters.stop.is_stopped() => Some(Finish::StopString),
            (None, _) => Some(self.cut),
            (Some(_), None) => Some(Finish::EndToken),
            (Some(_), Some(_)) => return,
        };
        self.batch = None;
    }
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_unless(&mut || false)
    }
}
