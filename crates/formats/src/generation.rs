//! How a model's makers want it sampled, and where its replies end.

use serde_json::Value;

use crate::gguf::{Metadata, Strings};
use crate::ollama::Modelfile;
use crate::{Error, Fields, Result};

/// GGUF's `token_type` of a special token.
const CONTROL: i64 = 3;

/// A GGUF keeps one `eos_token_id` of a config's list; these texts give away the rest.
const END_TEXTS: [&str; 7] =
    ["</s>", "<end_of_turn>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"];

/// The ways of choosing tokens that transformers has and Pewter lacks, each with the number that switches it off.
/// So do `false` and an empty list.
const OTHER_DECODING: [(&str, f64); 20] = [
    ("num_beams", 1.0),
    ("penalty_alpha", 0.0),
    ("dola_layers", 0.0),
    ("guidance_scale", 1.0),
    ("typical_p", 1.0),
    ("top_h", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("exponential_decay_length_penalty", 0.0),
    ("min_new_tokens", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("forced_bos_token_id", -1.0),
    ("force_words_ids", 0.0),
    ("constraints", 0.0),
    ("sequence_bias", 0.0),
    ("token_healing", 0.0),
    ("watermarking_config", 0.0),
];

/// Ollama's own default for `repeat_last_n`.
const OLLAMA_REPEAT_WINDOW: i64 = 64;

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

impl GenerationDefaults {
    pub(crate) fn from_json(config: Fields, generation: Option<Fields>) -> Result<Self> {
        // Models from before `generation_config.json` keep these settings in their config.
        let settings = generation.unwrap_or(config);
        for (key, off) in OTHER_DECODING {
            refuse_unless_off(settings, key, off)?;
        }
        let mut defaults = Self {
            do_sample: settings.get("do_sample")?,
            repeat_penalty: settings.get("repetition_penalty")?,
            // `max_length` counts the prompt, and is most often the 20 that transformers once wrote everywhere.
            max_tokens: settings.get("max_new_tokens")?.and_then(positive),
            stop: settings.list("stop_strings", "a text")?,
            banned_tokens: settings.get("suppress_tokens")?.unwrap_or_default(),
            ..Self::default()
        };
        defaults.read_sampler(settings)?;
        for place in [config.object("text_config")?, Some(config), generation].into_iter().flatten() {
            defaults.end_tokens.extend(place.list::<u32>("eos_token_id", "a token id")?);
        }
        for word in settings.get::<Vec<Vec<u32>>>("bad_words_ids")?.unwrap_or_default() {
            match word[..] {
                // transformers leaves a reply its end.
                [id] if defaults.end_tokens.contains(&id) => {}
                [id] => defaults.banned_tokens.push(id),
                _ => return Err(unsupported(settings.file(), "bad_words_ids of several tokens")),
            }
        }
        defaults.validated(settings.file())
    }

    pub(crate) fn from_gguf(metadata: &Metadata, modelfile: Option<&Modelfile>) -> Result<Self> {
        let key = |name: &str| format!("general.sampling.{name}");
        for name in ["mirostat", "xtc_probability"] {
            if metadata.get::<f64>(&key(name))?.is_some_and(|value| value != 0.0) {
                return Err(unsupported(metadata.file(), &key(name)));
            }
        }
        let mut defaults = Self {
            temperature: metadata.get(&key("temp"))?,
            top_k: metadata.get(&key("top_k"))?.map(top_k),
            top_p: metadata.get(&key("top_p"))?,
            min_p: metadata.get(&key("min_p"))?,
            repeat_penalty: metadata.get(&key("penalty_repeat"))?,
            banned_tokens: ids(metadata, "tokenizer.ggml.suppress_tokens")?,
            end_tokens: ids(metadata, "tokenizer.ggml.eos_token_ids")?,
            ..Self::default()
        };
        let mut window = metadata.get(&key("penalty_last_n"))?;
        if let Some(modelfile) = modelfile {
            (defaults.system, defaults.messages) = (modelfile.system.clone(), modelfile.messages.clone());
            if let Some(parameters) = modelfile.parameters()? {
                defaults.read_parameters(parameters)?;
                let usual = parameters.value("repeat_penalty").map(|_| OLLAMA_REPEAT_WINDOW);
                window = parameters.get("repeat_last_n")?.or(window).or(usual);
            }
        }
        // A window of -1 covers everything, and one of 0 nothing.
        defaults.repeat_window = window.and_then(positive);
        if window == Some(0) {
            defaults.repeat_penalty = Some(1.0);
        }

        for kind in ["eos", "eot", "eom"] {
            let id = metadata.get::<i64>(&format!("tokenizer.ggml.{kind}_token_id"))?;
            // Some converters write -1, in either signedness, for a token that the model lacks.
            defaults.end_tokens.extend(id.and_then(|id| u32::try_from(id).ok()).filter(|&id| id != u32::MAX));
        }
        if let Some(tokens) = metadata.get::<&Strings>("tokenizer.ggml.tokens")? {
            let types = metadata.get::<&[i64]>("tokenizer.ggml.token_type")?.unwrap_or_default();
            // A control token has no text in a reply, so a stop string could never match it.
            let ends = |text: &str| {
                END_TEXTS.contains(&text) || !text.is_empty() && defaults.stop.iter().any(|stop| stop == text)
            };
            let controls = tokens.iter().zip(types).zip(0..).filter(|((_, kind), _)| **kind == CONTROL);
            let ids = Vec::from_iter(controls.filter_map(|((text, _), id)| ends(text).then_some(id)));
            defaults.end_tokens.extend(ids);
        }
        defaults.validated(modelfile.map_or(metadata.file(), |modelfile| &modelfile.file))
    }

    /// The settings that transformers, vLLM and Ollama spell alike.
    fn read_sampler(&mut self, settings: Fields) -> Result<()> {
        self.top_k = settings.get("top_k")?.map(top_k).or(self.top_k);
        for (key, value) in [
            ("temperature", &mut self.temperature),
            ("top_p", &mut self.top_p),
            ("min_p", &mut self.min_p),
            ("presence_penalty", &mut self.presence_penalty),
            ("frequency_penalty", &mut self.frequency_penalty),
        ] {
            *value = settings.get(key)?.or(*value);
        }
        Ok(())
    }

    /// A Modelfile's `PARAMETER` lines. The others place the model on a device, or are ones that Ollama has dropped.
    fn read_parameters(&mut self, parameters: Fields) -> Result<()> {
        for (key, off) in [("typical_p", 1.0), ("mirostat", 0.0)] {
            refuse_unless_off(parameters, key, off)?;
        }
        self.read_sampler(parameters)?;
        self.repeat_penalty = parameters.get("repeat_penalty")?.or(self.repeat_penalty);
        self.seed = parameters.get::<i64>("seed")?.and_then(|seed| seed.try_into().ok());
        self.max_tokens = parameters.get("num_predict")?.and_then(positive);
        self.stop = parameters.list("stop", "a text")?;
        Ok(())
    }

    fn validated(mut self, file: &str) -> Result<Self> {
        for (what, value, range, expected) in [
            ("temperature", self.temperature, 0.0..=f32::MAX, "at least 0"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("repetition penalty", self.repeat_penalty, f32::MIN_POSITIVE..=f32::MAX, "above 0"),
            ("presence_penalty", self.presence_penalty, f32::MIN..=f32::MAX, "finite"),
            ("frequency_penalty", self.frequency_penalty, f32::MIN..=f32::MAX, "finite"),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(Error::Invalid(format!("{file} sets {what} to {value}; make it {expected}")));
            }
        }
        self.stop.retain(|text| !text.is_empty());
        for tokens in [&mut self.end_tokens, &mut self.banned_tokens] {
            tokens.sort_unstable();
            tokens.dedup();
        }
        Ok(self)
    }
}

fn refuse_unless_off(settings: Fields, key: &str, off: f64) -> Result<()> {
    match settings.value(key) {
        None | Some(Value::Bool(false)) => Ok(()),
        Some(Value::Array(items)) if items.is_empty() => Ok(()),
        Some(value) if value.as_f64() == Some(off) => Ok(()),
        Some(_) => Err(unsupported(settings.file(), key)),
    }
}

fn unsupported(file: &str, setting: &str) -> Error {
    Error::Unsupported(format!(
        "{file} sets {setting}, a way of choosing tokens that is not supported; take that setting out, \
         or use another version of the model"
    ))
}

fn ids(metadata: &Metadata, key: &str) -> Result<Vec<u32>> {
    let id =
        |&id: &i64| u32::try_from(id).map_err(|_| Error::damaged(metadata.file(), format!("{key} has {id}")));
    metadata.get::<&[i64]>(key)?.unwrap_or_default().iter().map(id).collect()
}

/// Engines write 0 or less for no limit.
pub(crate) fn positive(count: i64) -> Option<usize> {
    count.try_into().ok().filter(|&count| count > 0)
}

/// Some engines write -1 to keep all tokens.
fn top_k(value: i64) -> u32 {
    value.clamp(0, u32::MAX.into()) as u32
}
