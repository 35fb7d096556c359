//! From what the user and the model ask for to the settings of each draw.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::{Range, RangeInclusive};

use pewter_formats::GenerationDefaults;
use pewter_graph::{Sampling, Token};

use crate::{Error, Result};

/// How many of the latest tokens, the prompt's included, the repeat penalty applies to.
const PENALTY_WINDOW: usize = 64;
/// With a presence or frequency penalty, all penalties apply to this many of the reply's own tokens instead.
const REPLY_PENALTY_WINDOW: usize = 1024;

/// What the user asked for; the model's own values fill the rest.
#[derive(Debug, Clone, Default)]
pub struct SamplingOptions {
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 keeps all tokens.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    /// Subtracted from the logit of a token that the reply has used.
    pub presence_penalty: Option<f32>,
    /// The same, for each time.
    pub frequency_penalty: Option<f32>,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(u32, f32)>,
    /// By default each reply has a new one.
    pub seed: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct SamplingSettings {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
}

impl SamplingSettings {
    /// The model's distribution as it is.
    const NEUTRAL: Self = Self { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, repeat_penalty: 1.0 };
    /// For a model whose files say nothing on how to draw from it.
    const FALLBACK: Self = Self { temperature: 0.7, top_k: 40, top_p: 0.95, min_p: 0.05, ..Self::NEUTRAL };

    fn new(user: &SamplingOptions, model: &GenerationDefaults) -> Self {
        // A model's values are tuned as a set, so the fallback's are not mixed in with them.
        let is_tuned = model.temperature.or(model.top_p).or(model.min_p).is_some() || model.top_k.is_some();
        let base = if is_tuned { Self::NEUTRAL } else { Self::FALLBACK };
        let greedy = (model.do_sample == Some(false)).then_some(0.0);
        Self {
            temperature: user.temperature.or(greedy).or(model.temperature).unwrap_or(base.temperature),
            top_k: user.top_k.or(model.top_k).unwrap_or(base.top_k),
            top_p: user.top_p.or(model.top_p).unwrap_or(base.top_p),
            min_p: user.min_p.or(model.min_p).unwrap_or(base.min_p),
            repeat_penalty: user.repeat_penalty.or(model.repeat_penalty).unwrap_or(base.repeat_penalty),
        }
    }
}

impl SamplingOptions {
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=100.0;
    pub const REPEAT_PENALTIES: RangeInclusive<f32> = 0.01..=100.0;
    /// For presence and for frequency.
    pub const USE_PENALTIES: RangeInclusive<f32> = -2.0..=2.0;

    pub fn validate(&self) -> Result<()> {
        for (name, value, range) in [
            ("the temperature", self.temperature, Self::TEMPERATURES),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("the repeat penalty", self.repeat_penalty, Self::REPEAT_PENALTIES),
            ("the presence penalty", self.presence_penalty, Self::USE_PENALTIES),
            ("the frequency penalty", self.frequency_penalty, Self::USE_PENALTIES),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                let (least, most) = range.into_inner();
                return Err(Error::Invalid(format!("{name} is {value}; make it from {least} to {most}")));
            }
        }
        let mut biased = HashSet::new();
        match self.logit_bias.iter().find(|(token, bias)| !(bias.is_finite() && biased.insert(token))) {
            Some((token, _)) => {
                Err(Error::Invalid(format!("token {token} needs one finite bias, and no more")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn sampler(&self, model: &GenerationDefaults) -> Sampler {
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Sampler {
            presence_penalty: self.presence_penalty.unwrap_or(0.0),
            frequency_penalty: self.frequency_penalty.unwrap_or(0.0),
            bias: self.logit_bias.clone(),
            ..Sampler::new(SamplingSettings::new(self, model), seed)
        }
    }
}

/// Makes the settings of one sequence's draws.
#[derive(Debug, Clone)]
pub(crate) struct Sampler {
    settings: SamplingSettings,
    presence_penalty: f32,
    frequency_penalty: f32,
    bias: Vec<(u32, f32)>,
    seed: u64,
}

impl Sampler {
    pub fn new(mut settings: SamplingSettings, seed: u64) -> Self {
        // Their limits are greedy, but on a device the one would overflow and the other keep no token.
        if settings.temperature < 1e-5 || settings.top_p == 0.0 {
            settings.temperature = 0.0;
        }
        Self { settings, presence_penalty: 0.0, frequency_penalty: 0.0, bias: Vec::new(), seed }
    }

    pub fn greedy() -> Self {
        Self::new(SamplingSettings { temperature: 0.0, ..SamplingSettings::NEUTRAL }, 0)
    }

    /// The same, for a model that lacks the ids from `vocabulary` on.
    pub fn within(&self, vocabulary: u32) -> Self {
        let mut sampler = self.clone();
        sampler.bias.retain(|&(token, _)| token < vocabulary);
        sampler
    }

    /// How to draw the token after the positions of `reply`. It does not depend on how the sequence was cut into steps.
    pub fn draw(&self, reply: Range<usize>, token_at: impl Fn(usize) -> Option<Token>) -> Sampling {
        let SamplingSettings { temperature, top_k, top_p, min_p, repeat_penalty } = self.settings;
        let (Self { presence_penalty, frequency_penalty, .. }, position) = (self, reply.end);
        let window = match () {
            () if *presence_penalty != 0.0 || *frequency_penalty != 0.0 => {
                reply.len().min(REPLY_PENALTY_WINDOW)
            }
            () if repeat_penalty != 1.0 => PENALTY_WINDOW,
            () => 0,
        };
        Sampling {
            recent: (position.saturating_sub(window)..position).filter_map(token_at).collect(),
            presence_penalty: *presence_penalty,
            frequency_penalty: *frequency_penalty,
            bias: self.bias.clone(),
            repeat_penalty,
            temperature,
            top_k,
            top_p,
            min_p,
            seed: split_mix(self.seed, position as u64),
            ..Sampling::greedy()
        }
    }
}

/// Output `index` of the SplitMix64 generator that starts from `seed`.
pub(crate) fn split_mix(seed: u64, index: u64) -> u64 {
    let x = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_outranks_the_model_which_outranks_the_fallback() {
        let (nothing, silent) = (SamplingOptions::default(), GenerationDefaults::default());
        assert_eq!(SamplingSettings::new(&nothing, &silent), SamplingSettings::FALLBACK);

        let tuned = GenerationDefaults { temperature: Some(0.6), top_p: Some(0.9), ..silent };
        let expected =
            SamplingSettings { temperature: 0.6, top_k: 0, top_p: 0.9, min_p: 0.0, repeat_penalty: 1.0 };
        assert_eq!(SamplingSettings::new(&nothing, &tuned), expected);

        let hot = SamplingOptions { temperature: Some(1.5), ..SamplingOptions::default() };
        assert_eq!(SamplingSettings::new(&hot, &tuned), SamplingSettings { temperature: 1.5, ..expected });

        let greedy = GenerationDefaults { do_sample: Some(false), ..tuned };
        assert_eq!(SamplingSettings::new(&nothing, &greedy).temperature, 0.0);
        assert_eq!(SamplingSettings::new(&hot, &greedy).temperature, 1.5);
    }

    #[test]
    fn values_out_of_range_are_refused_by_name() {
        let none = SamplingOptions::default;
        for (options, expected) in [
            (SamplingOptions { temperature: Some(-1.0), ..none() }, "the temperature is -1"),
            (SamplingOptions { temperature: Some(f32::NAN), ..none() }, "the temperature is NaN"),
            (SamplingOptions { top_p: Some(95.0), ..none() }, "top-p is 95; make it from 0 to 1"),
            (SamplingOptions { min_p: Some(1.5), ..none() }, "min-p is 1.5"),
            (SamplingOptions { repeat_penalty: Some(0.0), ..none() }, "the repeat penalty is 0"),
        ] {
            let message = options.validate().unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn no_two_draws_of_neighbouring_seeds_share_their_noise() {
        let draw =
            |seed, position| Sampler::new(SamplingSettings::NEUTRAL, seed).draw(0..position, |_| None).seed;
        let seeds: HashSet<u64> = (0..50).flat_map(|seed| (0..50).map(move |at| draw(seed, at))).collect();
        assert_eq!(seeds.len(), 2500);
    }

    #[test]
    fn the_penalty_sees_the_latest_tokens() {
        let sampler = Sampler::new(SamplingSettings { repeat_penalty: 1.1, ..SamplingSettings::NEUTRAL }, 0);
        let recent = sampler.draw(90..100, |at| Some(Token::Id(at as u32))).recent;
        assert_eq!(recent, Vec::from_iter((36..100).map(Token::Id)));

        let options = SamplingOptions { presence_penalty: Some(0.5), ..SamplingOptions::default() };
        let draw =
            options.sampler(&GenerationDefaults::default()).draw(90..100, |at| Some(Token::Id(at as u32)));
        assert_eq!((draw.presence_penalty, draw.recent), (0.5, Vec::from_iter((90..100).map(Token::Id))));
    }
}
