use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pewter_formats::ModelFiles;
use pewter_text::{End, Tokenizer, ToolCall};

use crate::batch::Batch;
use crate::filters::Filters;
use crate::scheduler::{Drafts, Drawn, Output};
use crate::{Result, TokenLogprobs};

/// Text is whole characters, and never none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Reasoning(String),
    /// The name of a call that is being written, under [`crate::Request::stream_calls`].
    CallName(String),
    /// More of its arguments. If anything else follows but the whole call, the call was broken off, and its
    /// arguments are not valid JSON.
    CallArguments(String),
    /// A whole call. Its arguments are what came in pieces, if any did.
    ToolCall(ToolCall),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    StopString,
    /// The request's limit on tokens.
    Limit,
    ContextFull,
    /// The reply is complete, and holds calls for the caller to answer.
    ToolCalls,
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
    /// When the first token was drawn.
    pub first_token: Option<Instant>,
    prompt_tokens: usize,
    cached_tokens: usize,
    draws: usize,
}

impl Timings {
    /// Of the tokens that were computed, not those from the cache.
    pub fn prompt_rate(&self) -> Option<f64> {
        (self.draws > 0).then(|| (self.prompt_tokens - self.cached_tokens) as f64 / self.prompt.as_secs_f64())
    }

    pub fn generation_rate(&self) -> Option<f64> {
        (self.draws > 1).then(|| (self.draws - 1) as f64 / self.generation.as_secs_f64())
    }

    fn count_draw(&mut self, started: Instant) {
        let elapsed = started.elapsed();
        if self.draws == 0 {
            (self.prompt, self.first_token) = (elapsed, Some(started + elapsed));
        }
        self.generation = elapsed - self.prompt;
        self.draws += 1;
    }
}

/// A reply as it is written. It ends after an error.
pub struct Reply {
    /// None once it has ended, so that its pages go back at once.
    batch: Option<Batch>,
    files: ModelFiles,
    end_tokens: Vec<u32>,
    /// Why it ends if the model does not end it.
    cut: Finish,
    filters: Filters,
    pieces: VecDeque<Piece>,
    tokens: Vec<u32>,
    /// How many alternatives to record, and what spells them.
    wants_logprobs: Option<(usize, Tokenizer)>,
    logprobs: Vec<TokenLogprobs>,
    finish: Option<Finish>,
    started: Option<Instant>,
    timings: Timings,
    drafts: Drafts,
}

impl Reply {
    pub(crate) fn new(
        batch: Batch,
        prompt_tokens: usize,
        end_tokens: Vec<u32>,
        cut: Finish,
        filters: Filters,
        wants_logprobs: Option<(usize, Tokenizer)>,
        files: ModelFiles,
    ) -> Self {
        Self {
            batch: Some(batch),
            files,
            end_tokens,
            cut,
            filters,
            pieces: VecDeque::new(),
            tokens: Vec::new(),
            wants_logprobs,
            logprobs: Vec::new(),
            finish: None,
            started: None,
            timings: Timings { prompt_tokens, ..Timings::default() },
            drafts: Drafts::default(),
        }
    }

    /// The ids drawn so far, without the end token.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn prompt_tokens(&self) -> usize {
        self.timings.prompt_tokens
    }

    /// How many of the prompt's tokens came from the prefix cache. Known once a token has been drawn.
    pub fn cached_tokens(&self) -> usize {
        self.timings.cached_tokens
    }

    /// Those of the tokens drawn since the last call, without the end token, if the request asks for them.
    pub fn take_logprobs(&mut self) -> Vec<TokenLogprobs> {
        std::mem::take(&mut self.logprobs)
    }

    /// The stop string that ended it.
    pub fn stop_string(&self) -> Option<&str> {
        self.filters.stop.seen()
    }

    /// Known once the last piece has been read.
    pub fn finish(&self) -> Option<Finish> {
        self.finish.filter(|_| self.pieces.is_empty())
    }

    pub fn timings(&self) -> Timings {
        self.timings
    }

    /// Of the tokens read so far.
    pub fn drafts(&self) -> Drafts {
        self.drafts
    }

    /// The next piece, unless `cancelled`, which is asked between the model's steps, ends the reply first.
    pub fn next_unless(&mut self, cancelled: &mut dyn FnMut() -> bool) -> Option<Result<Piece>> {
        let started = *self.started.get_or_insert_with(Instant::now);
        while self.pieces.is_empty() {
            let batch = self.batch.as_ref()?;
            let output = batch.next_unless(0, cancelled);
            // A token that other weights drew must not be seen.
            let accepted = match self.files.check().map_err(Into::into).and(output) {
                Ok(Some(Output::Token(drawn))) => {
                    if self.timings.draws == 0 {
                        self.timings.cached_tokens = batch.cached_tokens(0).min(self.timings.prompt_tokens);
                    }
                    self.timings.count_draw(started);
                    self.drafts += drawn.drafts;
                    self.accept(Some(drawn))
                }
                Ok(_) => self.accept(None),
                Err(error) => Err(error),
            };
            if let Err(error) = accepted {
                self.batch = None;
                return Some(Err(error));
            }
        }
        self.pieces.pop_front().map(Ok)
    }

    /// Takes in a drawn token, or `None` when the limit allows no more.
    fn accept(&mut self, drawn: Option<Drawn>) -> Result<()> {
        let token = drawn.as_ref().map(|drawn| drawn.token).filter(|token| !self.end_tokens.contains(token));
        self.tokens.extend(token);
        if let (Some(token), Some(Drawn { logits: Some(logits), .. }), Some((alternatives, tokenizer))) =
            (token, &drawn, &self.wants_logprobs)
        {
            self.logprobs.push(TokenLogprobs::new(logits, token, *alternatives, tokenizer));
        }
        match token {
            Some(token) => self.filters.push(token, &mut self.pieces)?,
            None => self
                .filters
                .finish(if drawn.is_some() { End::Finished } else { End::Cut }, &mut self.pieces)?,
        }
        let is_over = self.filters.is_over();
        self.finish = Some(match (drawn, token) {
            (Some(_), Some(_)) if !is_over => return Ok(()),
            (None, _) if !is_over => self.cut,
            _ if self.filters.calls_made > 0 => Finish::ToolCalls,
            _ if is_over => Finish::StopString,
            _ => Finish::EndToken,
        });
        self.batch = None;
        Ok(())
    }
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_unless(&mut || false)
    }
}
