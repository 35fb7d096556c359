//! Logits, and what follows from them: log-probabilities and perplexity.

use std::num::NonZeroUsize;
use std::ops::Range;

use pewter_text::Tokenizer;

use crate::scheduler::{Goal, Kind, Output, STEP_TOKENS};
use crate::{Engine, MediaEmbeddings, Result, TextModel};

/// Logits that a step may hold when the caller has not fixed its size. With a large vocabulary they
/// would otherwise take more memory than a small model.
const STEP_LOGIT_BYTES: usize = 32 << 20;

impl Engine {
    /// A step has room for the logits of each row that it gives out, so rows are given out a few at a time.
    pub(crate) fn rows_per_step(&self) -> usize {
        (STEP_LOGIT_BYTES / size_of::<f32>() / self.vocabulary()).max(1)
    }

    /// The logits after each of `tokens`, as `[tokens, vocabulary]`, fed `step` tokens at a time.
    pub fn logits(&self, tokens: &[u32], step: Option<NonZeroUsize>) -> Result<Vec<f32>> {
        let rows = self.logit_rows(tokens, 0..tokens.len(), step, Vec::new())?;
        Ok(rows.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The logits at `positions`, a few whole rows at a time. The `media` take the place of some embeddings.
    pub fn logit_rows(
        &self,
        tokens: &[u32],
        positions: Range<usize>,
        step: Option<NonZeroUsize>,
        media: Vec<MediaEmbeddings>,
    ) -> Result<impl Iterator<Item = Result<Vec<f32>>> + use<>> {
        self.check_tokens(tokens, 0)?;
        self.check_media(&media, tokens.len())?;
        let step = step.map(|step| step.get().min(tokens.len()));
        let (batch, rows_per_step) =
            (self.batch(1, step.unwrap_or(STEP_TOKENS)), step.unwrap_or(self.rows_per_step()));
        batch.feed_with(0, tokens, Goal::Rows { kind: Kind::Logits, positions, rows_per_step }, media);
        Ok(std::iter::from_fn(move || match batch.next(0) {
            Ok(Some(Output::Rows(rows))) => Some(Ok(rows)),
            Ok(_) => None,
            Err(error) => Some(Err(error)),
        }))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub token: u32,
    /// Not always whole characters. A control token gives its spelling.
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

/// They come from the model's own distribution, before any bias, penalty, grammar or temperature.
#[derive(Debug, Clone, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Candidate,
    /// The likeliest tokens, best first.
    pub top: Vec<Candidate>,
}

impl TokenLogprobs {
    pub(crate) fn new(logits: &[f32], chosen: u32, alternatives: usize, tokenizer: &Tokenizer) -> Self {
        let (largest, log_sum) = normalizer(logits);
        let candidate = |token: u32| Candidate {
            token,
            bytes: tokenizer.token_bytes(token).into(),
            logprob: logits[token as usize] - largest - log_sum as f32,
        };
        let mut top: Vec<(f32, u32)> = Vec::with_capacity(alternatives + 1);
        for (&logit, token) in logits.iter().zip(0..) {
            if top.len() < alternatives || top.last().is_some_and(|&(worst, _)| logit > worst) {
                top.insert(top.partition_point(|&(better, _)| better >= logit), (logit, token));
                top.truncate(alternatives);
            }
        }
        Self { chosen: candidate(chosen), top: top.into_iter().map(|(_, token)| candidate(token)).collect() }
    }
}

/// What to take from a logit to make it a log-probability. It is in two parts, of which the first is the largest
/// logit, so that nothing is lost to rounding.
pub(crate) fn normalizer(logits: &[f32]) -> (f32, f64) {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    (largest, logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln())
}

/// Perplexity over the chunks scored so far.
#[derive(Debug, Clone, Copy, Default)]
pub struct Perplexity {
    pub chunks: usize,
    pub total_chunks: usize,
    /// How many tokens were predicted.
    pub tokens: usize,
    negative_log_likelihood: f64,
}

impl Perplexity {
    pub fn value(&self) -> f64 {
        (self.negative_log_likelihood / self.tokens as f64).exp()
    }
}

impl TextModel {
    /// Perplexity as llama-perplexity computes it. The text is cut into chunks of the context's length,
    /// and what is left over is dropped. Each chunk starts afresh, with BOS in place of its first token if
    /// the model uses one, and the predictions made in its second half are scored.
    pub fn perplexity(&self, text: &str, mut on_chunk: impl FnMut(&Perplexity)) -> Result<Perplexity> {
        let (engine, tokenizer) = (self.engine(), &self.text.tokenizer);
        let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
        let context = engine.context();
        require!(context >= 3, "a context of {context} leaves nothing to score; use at least 3");
        let tokens: Vec<u32> = bos.into_iter().chain(self.text().encode_plain(text)?).collect();
        require!(
            tokens.len() >= 2 * context,
            "perplexity with a context of {context} needs at least {} tokens, but the text has {}; use a longer text or a smaller context",
            2 * context,
            tokens.len()
        );
        let mut score = Perplexity { total_chunks: tokens.len() / context, ..Perplexity::default() };
        for chunk in tokens.chunks_exact(context) {
            let mut chunk = chunk.to_vec();
            chunk[0] = bos.unwrap_or(chunk[0]);
            let mut targets = chunk[context / 2 + 1..].iter();
            for rows in engine.logit_rows(&chunk, context / 2..context - 1, None, Vec::new())? {
                for (row, &target) in rows?.chunks_exact(engine.vocabulary()).zip(&mut targets) {
                    let (largest, log_sum) = normalizer(row);
                    score.negative_log_likelihood -= f64::from(row[target as usize] - largest) - log_sum;
                    score.tokens += 1;
                }
            }
            score.chunks += 1;
            on_chunk(&score);
        }
        Ok(score)
    }
}
