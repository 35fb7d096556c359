//! How a model's makers want it sampled, and where its replies end.

use serde::Deserialize;

use crate::gguf::{Metadata, Strings};
use crate::{Error, Fields, Result};

/// GGUF's `token_type` of a special token.
const CONTROL: i64 = 3;

/// A GGUF keeps one `eos_token_id` of a config's list; these texts give away the rest.
const END_TEXTS: [&str; 7] =
    ["</s>", "<end_of_turn>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"];

/// What the files state; `None` where they say nothing.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GenerationDefaults {
    /// `Some(false)` asks for greedy decoding.
    pub do_sample: Option<bool>,
    pub temperature: Option<f32>,
    /// 0 keeps all tokens.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    /// How many of the last tokens `repeat_penalty` covers. By default it is all, with the prompt.
    pub repeat_window: Option<usize>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub seed: Option<u64>,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// Tokens that are never drawn.
    pub banned_tokens: Vec<u32>,
    /// The system message of a conversation that has none.
    pub system: Option<String>,
    /// Roles and texts that come before every conversation, after its system message.
    pub messages: Vec<(String, String)>,
    /// Every token that ends a reply, in ascending order.
    pub end_tokens: Vec<u32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl GenerationDefaults {
    pub(crate) fn from_json(config: Fields, generation: Option<Fields>) -> Result<Self> {
        // Models from before `generation_config.json` keep these settings in their config.
        let settings = generation.unwrap_or(config);
        let mut end_tokens = Vec::new();
        for place in [config.object("text_config")?, Some(config), generation].into_iter().flatten() {
            match place.get("eos_token_id")? {
                Some(Ids::One(id)) => end_tokens.push(id),
                Some(Ids::Many(ids)) => end_tokens.extend(ids),
                None => {}
            }
        }
        let defaults = Self {
            do_sample: settings.get("do_sample")?,
            temperature: settings.get("temperature")?,
            top_k: settings.get("top_k")?.map(top_k),
            top_p: settings.get("top_p")?,
            min_p: settings.get("min_p")?,
            repeat_penalty: settings.get("repetition_penalty")?,
            end_tokens,
            ..Self::default()
        };
        defaults.validated(settings.file())
    }

    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let mut end_tokens = Vec::new();
        for kind in ["eos", "eot", "eom"] {
            end_tokens.extend(metadata.get::<u32>(&format!("tokenizer.ggml.{kind}_token_id"))?);
        }
        for &id in metadata.get::<&[i64]>("tokenizer.ggml.eos_token_ids")?.unwrap_or_default() {
            let wrong = |_| Error::damaged(metadata.file(), format!("it lists the end token {id}"));
            end_tokens.push(u32::try_from(id).map_err(wrong)?);
        }
        if let Some(tokens) = metadata.get::<&Strings>("tokenizer.ggml.tokens")? {
            let types = metadata.get::<&[i64]>("tokenizer.ggml.token_type")?.unwrap_or_default();
            let ends = |(text, kind): (&str, &i64)| *kind == CONTROL && END_TEXTS.contains(&text);
            let numbered = tokens.iter().zip(types).zip(0..);
            end_tokens.extend(numbered.filter_map(|(token, id)| ends(token).then_some(id)));
        }
        let defaults = Self {
            do_sample: None,
            temperature: metadata.get("general.sampling.temp")?,
            top_k: metadata.get("general.sampling.top_k")?.map(top_k),
            top_p: metadata.get("general.sampling.top_p")?,
            min_p: metadata.get("general.sampling.min_p")?,
            repeat_penalty: metadata.get("general.sampling.penalty_repeat")?,
            end_tokens,
            ..Self::default()
        };
        defaults.validated(metadata.file())
    }

    fn validated(mut self, file: &str) -> Result<Self> {
        for (what, value, range, expected) in [
            ("temperature", self.temperature, 0.0..=f32::MAX, "at least 0"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("repetition penalty", self.repeat_penalty, f32::MIN_POSITIVE..=f32::MAX, "above 0"),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(Error::Invalid(format!("{file} sets {what} to {value}; make it {expected}")));
            }
        }
        self.end_tokens.sort_unstable();
        self.end_tokens.dedup();
        Ok(self)
    }
}

/// Some engines write -1 to keep all tokens.
fn top_k(value: i64) -> u32 {
    value.clamp(0, u32::MAX.into()) as u32
}
