//! A decoder's settings, the same whichever format they were read from.

mod gemma4;
mod gguf;
mod json;
mod qwen3_5;

use pewter_graph::RopePairs;

pub use self::gemma4::Gemma4Config;
pub use self::qwen3_5::Qwen3_5Config;
pub(crate) use crate::settings::*;
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Architecture {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3_5,
    Gemma4,
}

impl Architecture {
    const NAMES: [(&str, Self); 6] = [
        ("llama", Self::Llama),
        ("mistral", Self::Mistral),
        ("qwen2", Self::Qwen2),
        ("qwen3", Self::Qwen3),
        ("qwen3_5", Self::Qwen3_5),
        ("gemma4", Self::Gemma4),
    ];
    /// GGUF's spelling, and those of a decoder that is saved without its towers.
    const ALIASES: [(&str, Self); 3] =
        [("qwen35", Self::Qwen3_5), ("qwen3_5_text", Self::Qwen3_5), ("gemma4_text", Self::Gemma4)];

    /// From `model_type` or `general.architecture` in `file`.
    fn from_name(file: &str, name: &str) -> Result<Self> {
        if name == "clip" {
            return Err(Error::Invalid(format!(
                "{file} holds only a model's towers; name the model's own file, and this one with --mmproj"
            )));
        }
        let known = Self::NAMES.iter().chain(&Self::ALIASES).find(|(known, _)| *known == name);
        known.map(|&(_, architecture)| architecture).ok_or_else(|| {
            Error::Unsupported(format!(
                "{file} has the architecture {name:?}, which is not supported; use a model of one of {}",
                Self::NAMES.map(|(name, _)| name).join(", ")
            ))
        })
    }
}

/// Having one means that the model's settings are all supported.
#[derive(Debug, Clone, PartialEq)]
pub struct DecoderConfig {
    pub architecture: Architecture,
    /// Rows of the embedding table, which may be more than the tokenizer has tokens.
    pub vocabulary: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub layers: Vec<LayerConfig>,
    /// The longest sequence that the model is meant for.
    pub context: usize,
    pub norm_eps: f32,
    pub rope: RopeConfig,
    pub biases: Biases,
    /// Whether the embedding table is also the output head.
    pub tied_embeddings: bool,
    pub extras: Extras,
}

/// The settings that only one architecture has.
#[derive(Debug, Clone, PartialEq)]
pub enum Extras {
    None,
    Qwen3_5(Qwen3_5Config),
    Gemma4(Gemma4Config),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LayerConfig {
    /// How many tokens attention sees, the current one included. `None` is all.
    pub window: Option<usize>,
}

/// Which projections add a bias.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RopeConfig {
    pub theta: f64,
    /// How many elements of each head rotate.
    pub dims: usize,
    /// Follows the order in which the file keeps the rows of the q and k projections.
    pub pairs: RopePairs,
    pub scaling: RopeScaling,
    /// Multiplies q and k as they rotate.
    pub attention_factor: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    /// Only this share of the pairs turns: the fastest.
    Proportional {
        share: f64,
    },
    Llama3 {
        factor: f64,
        original_context: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    Yarn {
        factor: f64,
        original_context: f64,
        beta_fast: f64,
        beta_slow: f64,
        truncate: bool,
    },
}

const YARN_BETA_FAST: f64 = 32.0;
const YARN_BETA_SLOW: f64 = 1.0;
const ROPE_THETA: f64 = 10_000.0;

/// The attention factor that the YaRN paper fits to a scaling factor.
fn yarn_attention_factor(factor: f64, mscale: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 1.0 + 0.1 * mscale * factor.ln() }
}

fn unsupported_rope(file: &str, kind: &str) -> Error {
    unsupported(
        file,
        format!("RoPE scaling of the kind {kind:?}"),
        "with default, linear, llama3 or yarn RoPE",
    )
}

impl DecoderConfig {
    /// Checks the numbers, and extends the context as YaRN does.
    fn validated(mut self, file: &str) -> Result<Self> {
        let Self { heads, kv_heads, head_dim, .. } = self;
        check_size(file, "vocabulary", self.vocabulary, MAX_SIZE)?;
        check_size(file, "width", self.width, MAX_SIZE)?;
        check_size(file, "feed-forward width", self.ffn_width, MAX_SIZE)?;
        check_size(file, "number of heads", heads, MAX_SIZE)?;
        check_size(file, "number of KV heads", kv_heads, heads)?;
        check_size(file, "head size", head_dim, MAX_HEAD_DIM)?;
        check_size(file, "context length", self.context, u32::MAX as usize)?;
        for window in self.layers.iter().filter_map(|layer| layer.window) {
            check_size(file, "sliding window", window, u32::MAX as usize)?;
        }
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::damaged(file, format!("{heads} heads cannot share {kv_heads} KV heads")));
        }
        self.rope.check(file, head_dim)?;
        check_above(file, ("norm epsilon", self.norm_eps.into(), 0.0))?;
        // Model cards have users add YaRN to a config and leave its context length as it is.
        if let RopeScaling::Yarn { factor, original_context, .. } = self.rope.scaling {
            self.context = self.context.max((factor * original_context) as u32 as usize);
        }
        Ok(self)
    }
}

impl RopeConfig {
    /// Checks it together with the size of its heads.
    fn check(&self, file: &str, head_dim: usize) -> Result<()> {
        if !head_dim.is_multiple_of(8) {
            return Err(unsupported(
                file,
                format!("heads of {head_dim}"),
                "whose head size is a multiple of 8",
            ));
        }
        if !check_size(file, "number of rotated dimensions", self.dims, head_dim)?.is_multiple_of(2) {
            return Err(Error::damaged(file, "it rotates an odd number of dimensions"));
        }
        self.lower_bounds().into_iter().try_for_each(|setting| check_above(file, setting))
    }

    /// Each setting with its value and what that must exceed.
    fn lower_bounds(&self) -> Vec<(&'static str, f64, f64)> {
        let mut bounds =
            vec![("RoPE base", self.theta, 1.0), ("attention factor", self.attention_factor, 0.0)];
        match self.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear { factor } => bounds.push(("RoPE factor", factor, 0.0)),
            RopeScaling::Proportional { share } => bounds.push(("partial_rotary_factor", share, 0.0)),
            RopeScaling::Llama3 { factor, original_context, low_freq_factor, high_freq_factor } => {
                bounds.extend([
                    ("RoPE factor", factor, 0.0),
                    ("original context length", original_context, 0.0),
                    ("low_freq_factor", low_freq_factor, 0.0),
                    ("high_freq_factor", high_freq_factor, low_freq_factor),
                ]);
            }
            RopeScaling::Yarn { factor, original_context, beta_fast, beta_slow, .. } => bounds.extend([
                ("RoPE factor", factor, 0.0),
                ("original context length", original_context, 0.0),
                ("beta_fast", beta_fast, 0.0),
                ("beta_slow", beta_slow, 0.0),
            ]),
        }
        bounds
    }
}
