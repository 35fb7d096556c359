use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pewter_formats::ModelFiles;
use pewter_text::{
    Decoder, End, Grammar, Grammars, Parsed, ReplyParser, Shape, StopStrings, Tokenizer, ToolCall,
};
use serde_json::json;

use crate::bounds::{self, Bounds};
use crate::constraint::{ReasoningBudget, ReplyLimits};
use crate::scheduler::{Batch, Drafts, Draw, Drawn, Goal, Output, STEP_TOKENS};
use crate::{Cancel, Encoded, Error, Format, Request, Result, TextModel, TokenLogprobs};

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
    /// It counts the tokens that were computed, not those from the cache.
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
    /// These three turn tokens into pieces, in this order.
    decoder: Decoder,
    parser: ReplyParser,
    stop: StopStrings,
    streams_calls: bool,
    /// It ends with this many calls.
    max_calls: usize,
    calls_made: usize,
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

impl TextModel {
    /// Starts a reply. The towers run now, once the request has been found sound, and the language model as the
    /// reply is read.
    pub fn generate(&self, request: &Request) -> Result<Reply> {
        self.generate_unless(request, &mut || false)
    }

    /// The same, unless `cancelled` ends it. That is asked while it waits for the towers, and between their layers.
    pub fn generate_unless(&self, request: &Request, cancelled: Cancel) -> Result<Reply> {
        self.generate_from(self.encode(request)?, request, cancelled)
    }

    /// Starts a reply to what [`Self::encode`] made of `request`, whose prompt is not read again. A reply of no tokens
    /// runs no tower.
    pub fn generate_from(&self, prompt: Encoded, request: &Request, cancelled: Cancel) -> Result<Reply> {
        let expansion = self.expand(&prompt, Some(Bounds::to_run(&self.engine, 1)))?;
        let length = expansion.len;
        self.engine.check_length(length, 1)?;
        let tokens = expansion.tokens();
        self.engine.check_tokens(&tokens, 1)?;
        let vocabulary = self.engine.vocabulary();
        for &(id, _) in &request.sampling.logit_bias {
            require!(
                vocabulary > id as usize,
                "the logit bias names token {id}, which is outside the model's vocabulary of {vocabulary}; \
                 use ids from the model's own tokenizer"
            );
        }
        let any_object = json!({ "type": "object" });
        let schema = match &request.format {
            Format::Text => None,
            Format::Json => Some(&any_object),
            Format::Schema(schema) => Some(schema),
        };
        let shape = prompt.shape(request, schema);
        let grammar = shape.needs_grammar().then(|| self.grammar(&shape)).transpose()?;

        let (room, tokenizer) = (self.engine.context() - length, &self.text.tokenizer);
        let (count, cut) = match request.max_tokens.or(self.defaults.max_tokens) {
            Some(limit) if limit <= room => (limit, Finish::Limit),
            _ => (room, Finish::ContextFull),
        };
        let end_tokens = self.defaults.end_tokens.clone();
        let media_embeddings =
            if count > 0 { self.media.media_embeddings(&expansion, cancelled)? } else { Vec::new() };
        let batch = self.engine.batch(1, STEP_TOKENS);
        if count > 0 {
            let budget =
                prompt.think_budget.map(|most| ReasoningBudget::new(most, prompt.thinking, tokenizer));
            let limits = ReplyLimits { grammar, budget: budget.transpose()?.flatten() };
            let draw = Draw {
                sampler: request.sampling.sampler(&self.defaults, &tokens),
                until: length + count,
                end_tokens: end_tokens.clone(),
                constraint: Some(Box::new(limits)),
                with_logits: request.logprobs.is_some(),
                shares_prefix: true,
                follows_tool: prompt.follows_tool,
            };
            batch.feed_with(0, &tokens, Goal::Draw(draw), media_embeddings);
        }
        Ok(Reply {
            batch: Some(batch),
            files: self.files.clone(),
            end_tokens,
            cut,
            decoder: prompt
                .reasoning
                .map_or_else(|| tokenizer.decoder_after(&tokens), |_| tokenizer.decoder()),
            parser: ReplyParser::new(prompt.expected(&shape)),
            stop: StopStrings::new(if request.stop.is_empty() { &self.defaults.stop } else { &request.stop }),
            streams_calls: request.stream_calls,
            max_calls: if request.allows_several_calls() { usize::MAX } else { 1 },
            calls_made: 0,
            pieces: VecDeque::new(),
            tokens: Vec::new(),
            wants_logprobs: request.logprobs.map(|alternatives| (alternatives, tokenizer.clone())),
            logprobs: Vec::new(),
            finish: None,
            started: None,
            timings: Timings { prompt_tokens: length, ..Timings::default() },
            drafts: Drafts::default(),
        })
    }

    fn grammar(&self, shape: &Shape) -> Result<Grammar> {
        bounds::check_schemas(shape)?;
        let grammars = self.grammars.get_or_init(|| {
            Grammars::new(&self.text.tokenizer, self.engine.vocabulary(), &self.defaults.end_tokens)
                .map_err(|error| error.to_string())
        });
        let grammars = grammars.as_ref().map_err(|problem| Error::Invalid(problem.clone()))?;
        grammars.compile(shape).map_err(Error::from_text)
    }
}

impl Reply {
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
        self.stop.seen()
    }

    /// Known once the last piece has been read.
    pub fn finish(&self) -> Option<Finish> {
        self.finish.filter(|_| self.pieces.is_empty())
    }

    pub fn timings(&self) -> Timings {
        self.timings
    }

    /// They count the tokens read so far.
    pub fn drafts(&self) -> Drafts {
        self.drafts
    }

    /// The next piece, unless `cancelled`, which is asked between the model's steps, ends the reply first.
    pub fn next_unless(&mut self, cancelled: Cancel) -> Option<Result<Piece>> {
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
        let text = match token {
            Some(token) => self.decoder.push(token),
            None => self.decoder.finish(),
        };
        let mut parts = self.parser.push(&text);
        if token.is_none() {
            parts.extend(self.parser.finish(if drawn.is_some() { End::Finished } else { End::Cut }));
        }
        parts.into_iter().try_for_each(|part| self.pass(part))?;
        if token.is_none() {
            self.release_text();
        }
        let is_over = self.is_over();
        self.finish = Some(match (drawn, token) {
            (Some(_), Some(_)) if !is_over => return Ok(()),
            (None, _) if !is_over => self.cut,
            _ if self.calls_made > 0 => Finish::ToolCalls,
            _ if is_over => Finish::StopString,
            _ => Finish::EndToken,
        });
        self.batch = None;
        Ok(())
    }

    /// Whether it must end here, though the model would go on.
    fn is_over(&self) -> bool {
        self.stop.is_stopped() || self.calls_made == self.max_calls
    }

    fn pass(&mut self, part: Parsed) -> Result<()> {
        match part {
            _ if self.is_over() => {}
            Parsed::Reasoning(text) => self.pieces.push_back(Piece::Reasoning(text)),
            Parsed::Text(text) => self.pieces.extend(text_piece(self.stop.push(&text))),
            Parsed::CallName(_) | Parsed::CallArguments(_) if !self.streams_calls => {}
            Parsed::CallName(name) => {
                self.release_text();
                self.pieces.push_back(Piece::CallName(name));
            }
            Parsed::CallArguments(json) => self.pieces.push_back(Piece::CallArguments(json)),
            Parsed::Call(call) => {
                self.release_text();
                self.pieces.push_back(Piece::ToolCall(call));
                self.calls_made += 1;
            }
            Parsed::SetTooSmall => {
                let fault =
                    "the model repeated items of a list with uniqueItems, which left fewer than its minItems";
                return Err(Error::Invalid(format!("{fault}; ask again, or lower minItems")));
            }
        }
        Ok(())
    }

    /// Hands out what was held back as the possible start of a stop string.
    fn release_text(&mut self) {
        self.pieces.extend(text_piece(self.stop.finish()));
    }
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_unless(&mut || false)
    }
}

fn text_piece(text: String) -> Option<Piece> {
    (!text.is_empty()).then_some(Piece::Text(text))
}
