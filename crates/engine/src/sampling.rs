//! From what the user and the model ask for to the settings of each draw.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use pewter_formats::GenerationDefaults;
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

    pub(crate) fn sampler(&self, model: &GenerationDefaults, prompt: &[u32]) -> Sampler {
        let seed = self.seed.or(model.seed).unwrap_or_else(|| RandomState::new().hash_one(()));
        let settings = SamplingSettings::new(self, model);
        let mut bias = BTreeMap::from_iter(model.banned_tokens.iter().map(|&token| (token, BAN)));
        bias.extend(self.logit_bias.iter().copied());
        let repeat_window = match model.repeat_window.or(self.repeat_penalty.map(|_| REPEAT_WINDOW)) {
            _ if settings.repeat_penalty == 1.0 => Window::Last(0),
            Some(count) => Window::Last(count),
            None => {
                let distinct = BTreeSet::from_iter(prompt.iter().copied());
                Window::All { distinct: distinct.into_iter().map(Token::Id).collect(), prompt: prompt.len() }
            }
        };
        Sampler {
            presence_penalty: self.presence_penalty.or(model.presence_penalty).unwrap_or(0.0),
            frequency_penalty: self.frequency_penalty.or(model.frequency_penalty).unwrap_or(0.0),
            repeat_window,
            bias: bias.into_iter().collect(),
            ..Sampler::new(settings, seed)
        }
    }
}

/// The tokens that the repeat penalty applies to.
#[derive(Debug, Clone)]
enum Window {
    Last(usize),
    /// Those of the prompt are listed once each, since a long one has few that differ.
    All {
        distinct: Arc<[Token]>,
        prompt: usize,
    },
}

/// Makes the settings of one sequence's draws.
#[derive(Debug, Clone)]
pub(crate) struct Sampler {
    settings: SamplingSettings,
    presence_penalty: f32,
    frequency_penalty: f32,
    repeat_window: Window,
    bias: Vec<(u32, f32)>,
    seed: u64,
}

impl Sampler {
    pub fn new(mut settings: SamplingSettings, seed: u64) -> Self {
        // Their limits are greedy, but on a device the one would overflow and the other keep no token.
        if settings.temperature < 1e-5 || settings.top_p == 0.0 {
            settings.temperature = 0.0;
        }
        let repeat_window = Window::Last(if settings.repeat_penalty == 1.0 { 0 } else { REPEAT_WINDOW });
        Self {
            settings,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repeat_window,
            bias: Vec::new(),
            seed,
        }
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
