//! Log-probabilities of the model's own distribution, before any bias, penalty, grammar or temperature.

use pewter_text::Tokenizer;

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub token: u32,
    /// Not always whole characters. A control token gives its spelling.
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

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
