use crate::logprobs::normalizer;
use crate::{Error, Result, TextModel};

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
        let (engine, tokenizer) = (self.engine(), self.text().tokenizer());
        let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
        let context = engine.context();
        if context < 3 {
            return Err(Error::Invalid(format!(
                "a context of {context} leaves nothing to score; use at least 3"
            )));
        }
        let tokens: Vec<u32> = bos.into_iter().chain(self.text().encode_plain(text)?).collect();
        if tokens.len() < 2 * context {
            return Err(Error::Invalid(format!(
                "perplexity with a context of {context} needs at least {} tokens, but the text has {}; use a longer text or a smaller context",
                2 * context,
                tokens.len()
            )));
        }
        let mut score = Perplexity { total_chunks: tokens.len() / context, ..Perplexity::default() };
        for chunk in tokens.chunks_exact(context) {
            let mut chunk = chunk.to_vec();
            chunk[0] = bos.unwrap_or(chunk[0]);
            let mut targets = chunk[context / 2 + 1..].iter();
            for rows in engine.logit_rows(&chunk, context / 2..context - 1, None)? {
                for (row, &target) in rows?.chunks_exact(engine.vocabulary()).zip(&mut targets) {
                    score.negative_log_likelihood -= log_probability(row, target);
                    score.tokens += 1;
                }
            }
            score.chunks += 1;
            on_chunk(&score);
        }
        Ok(score)
    }
}

fn log_probability(logits: &[f32], token: u32) -> f64 {
    let (largest, log_sum) = normalizer(logits);
    f64::from(logits[token as usize] - largest) - log_sum
}
