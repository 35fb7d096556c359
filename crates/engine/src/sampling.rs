//! From what the user and the model ask for to the settings of each draw.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use pewter_formats::GenerationDefaults;
use pewter_graph::blocks::Random;
use pewter_graph::{Sampling, Token};

use crate::{Error, Result};

/// How many of the latest tokens, the prompt's included, a user's repeat penalty applies to, as in llama.cpp.
const REPEAT_WINDOW: usize = 64;
/// The bias of a token that the model's files forbid.
const BAN: f32 = -1e9;

/// What the user asked for; the model's own values fill the rest.
#[derive(Debug, Clone, Default)]
pub struct SamplingOptions {
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 keeps all tokens.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    /// On the last 64 tokens. The model's own applies to the whole prompt and reply, unless its files say otherwise.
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
        for (token, bias) in &self.logit_bias {
            require!(
                bias.is_finite() && biased.insert(token),
                "token {token} needs one finite bias, and no more"
            );
        }
        Ok(())
    }

    fn settings(&self, model: &GenerationDefaults) -> Sampling {
        // A model's values are tuned as a set, so ours for a model that has none are not mixed in with them.
        let is_tuned = model.temperature.or(model.top_p).or(model.min_p).is_some() || model.top_k.is_some();
        let base = match is_tuned {
            true => Sampling { temperature: 1.0, ..Sampling::greedy() },
            false => Sampling { temperature: 0.7, top_k: 40, top_p: 0.95, min_p: 0.05, ..Sampling::greedy() },
        };
        let greedy = (model.do_sample == Some(false)).then_some(0.0);
        let temperature = self.temperature.or(greedy).or(model.temperature).unwrap_or(base.temperature);
        let top_p = self.top_p.or(model.top_p).unwrap_or(base.top_p);
        let mut bias = BTreeMap::from_iter(model.banned_tokens.iter().map(|&token| (token, BAN)));
        bias.extend(self.logit_bias.iter().copied());
        Sampling {
            // Their limits are greedy, but on a device the one would overflow and the other keep no token.
            temperature: if temperature < 1e-5 || top_p == 0.0 { 0.0 } else { temperature },
            top_p,
            top_k: self.top_k.or(model.top_k).unwrap_or(base.top_k),
            min_p: self.min_p.or(model.min_p).unwrap_or(base.min_p),
            repeat_penalty: self.repeat_penalty.or(model.repeat_penalty).unwrap_or(1.0),
            presence_penalty: self.presence_penalty.or(model.presence_penalty).unwrap_or(0.0),
            frequency_penalty: self.frequency_penalty.or(model.frequency_penalty).unwrap_or(0.0),
            bias: bias.into_iter().collect(),
            seed: self.seed.or(model.seed).unwrap_or_else(|| RandomState::new().hash_one(())),
            ..base
        }
    }

    pub(crate) fn sampler(&self, model: &GenerationDefaults, prompt: &[u32]) -> Sampler {
        let settings = self.settings(model);
        let repeat_window = match model.repeat_window.or(self.repeat_penalty.map(|_| REPEAT_WINDOW)) {
            _ if settings.repeat_penalty == 1.0 => Window::Last(0),
            Some(count) => Window::Last(count),
            None => {
                let distinct = BTreeSet::from_iter(prompt.iter().copied());
                Window::All { distinct: distinct.into_iter().map(Token::Id).collect(), prompt: prompt.len() }
            }
        };
        Sampler { settings, repeat_window }
    }
}

/// The tokens that the repeat penalty applies to.
#[derive(Debug, Clone)]
pub(crate) enum Window {
    Last(usize),
    /// Those of the prompt are listed once each, since a long one has few that differ.
    All {
        distinct: Arc<[Token]>,
        prompt: usize,
    },
}

/// Makes the settings of one sequence's draws. By default they are greedy.
#[derive(Debug, Clone)]
pub(crate) struct Sampler {
    /// What all of them share. Each one's seed follows from this one's.
    pub settings: Sampling,
    pub repeat_window: Window,
}

impl Default for Sampler {
    fn default() -> Self {
        Self { settings: Sampling::greedy(), repeat_window: Window::Last(0) }
    }
}

impl Sampler {
    /// The same, for a model that lacks the ids from `vocabulary` on.
    pub fn within(&self, vocabulary: u32) -> Self {
        let mut sampler = self.clone();
        sampler.settings.bias.retain(|&(token, _)| token < vocabulary);
        sampler
    }

    /// How to draw the token after the positions of `reply`. It does not depend on how the sequence was cut into steps.
    pub fn draw(&self, reply: Range<usize>, token_at: impl Fn(usize) -> Option<Token>) -> Sampling {
        let (Sampling { presence_penalty, frequency_penalty, seed, .. }, position) =
            (&self.settings, reply.end);
        let (earlier, repeated) = match &self.repeat_window {
            Window::Last(count) => (&[][..], position.saturating_sub(*count)),
            Window::All { distinct, prompt } => (&distinct[..], *prompt),
        };
        let counted =
            if *presence_penalty != 0.0 || *frequency_penalty != 0.0 { reply.start } else { position };
        let first = repeated.min(counted);
        Sampling {
            recent: earlier.iter().copied().chain((first..position).filter_map(token_at)).collect(),
            repeat_from: repeated - first,
            count_from: earlier.len() + counted - first,
            seed: split_mix(*seed, position as u64),
            ..self.settings.clone()
        }
    }
}

/// Output `index` of the SplitMix64 generator that starts from `seed`.
pub(crate) fn split_mix(seed: u64, index: u64) -> u64 {
    Random(seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15))).bits()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_outranks_the_model_which_outranks_the_fallback() {
        let (nothing, silent) = (SamplingOptions::default(), GenerationDefaults::default());
        let values = |user: &SamplingOptions, model: &GenerationDefaults| {
            let Sampling { temperature, top_k, top_p, min_p, repeat_penalty, .. } = user.settings(model);
            (temperature, top_k, top_p, min_p, repeat_penalty)
        };
        assert_eq!(values(&nothing, &silent), (0.7, 40, 0.95, 0.05, 1.0));

        let tuned = GenerationDefaults { temperature: Some(0.6), top_p: Some(0.9), ..silent };
        assert_eq!(values(&nothing, &tuned), (0.6, 0, 0.9, 0.0, 1.0));

        let hot = SamplingOptions { temperature: Some(1.5), ..SamplingOptions::default() };
        assert_eq!(values(&hot, &tuned), (1.5, 0, 0.9, 0.0, 1.0));

        let greedy = GenerationDefaults { do_sample: Some(false), ..tuned };
        assert_eq!((values(&nothing, &greedy).0, values(&hot, &greedy).0), (0.0, 1.5));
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
        let draw = |seed, position| {
            let options = SamplingOptions { seed: Some(seed), ..SamplingOptions::default() };
            options.sampler(&GenerationDefaults::default(), &[]).draw(0..position, |_| None).seed
        };
        let seeds: HashSet<u64> = (0..50).flat_map(|seed| (0..50).map(move |at| draw(seed, at))).collect();
        assert_eq!(seeds.len(), 2500);
    }

    #[test]
    fn each_penalty_sees_its_own_tokens() {
        let seen = |user: &SamplingOptions, model: &GenerationDefaults| {
            let token_at = |at: usize| if at < 3000 { at as u32 % 7 } else { at as u32 };
            let sampler = user.sampler(model, &Vec::from_iter((0..3000).map(token_at)));
            let draw = sampler.draw(3000..5000, |at| Some(Token::Id(token_at(at))));
            [draw.repeat_from, draw.count_from].map(|from| draw.recent[from..].to_vec())
        };
        let [prompt, reply, last, none] =
            [0..7, 3000..5000, 4936..5000, 0..0].map(|ids| Vec::from_iter(ids.map(Token::Id)));
        let all = [prompt, reply.clone()].concat();
        let (silent, plain) = (SamplingOptions::default(), GenerationDefaults::default());
        let repeats = SamplingOptions { repeat_penalty: Some(1.1), ..silent.clone() };
        let counts = SamplingOptions { frequency_penalty: Some(0.5), ..silent.clone() };
        let both = SamplingOptions { presence_penalty: Some(0.5), ..repeats.clone() };
        let model = GenerationDefaults { repeat_penalty: Some(1.05), ..plain.clone() };
        let windowed = GenerationDefaults { repeat_window: Some(64), ..model.clone() };
        for (user, model, expected) in [
            (&silent, &plain, [&none, &none]),
            (&repeats, &model, [&last, &none]),
            (&counts, &plain, [&none, &reply]),
            (&both, &plain, [&last, &reply]),
            (&silent, &model, [&all, &none]),
            (&counts, &model, [&all, &reply]),
            (&silent, &windowed, [&last, &none]),
        ] {
            assert!(seen(user, model).each_ref() == expected, "{user:?} with {model:?}");
        }
    }
}
