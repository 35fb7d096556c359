//! Reads a decoder's settings in a GGUF: the keys under its architecture's name, and what its tensors show.

use std::cell::RefCell;
use std::collections::BTreeSet;

use pewter_formats::Tensors;
use pewter_formats::gguf::{FromValue, Metadata, Strings, Value};
use pewter_formats::settings::{MAX_LAYERS, check_size, expect_activation, unsupported};
use pewter_graph::RopePairs;

use super::rope::{YARN_BETA_FAST, YARN_BETA_SLOW, yarn_attention_factor};
use super::{Biases, Decoder, ROPE_THETA, RopeConfig, RopeScaling, TextConfig, unsupported_rope};
use crate::{Error, Result};

const KV_HEADS: &str = "attention.head_count_kv";
const RMS_EPS: &str = "attention.layer_norm_rms_epsilon";

/// Keys that change what a model computes, and so are refused unless its architecture reads them. Writers put 0, or
/// 1 for a factor, where one is off.
const FOREIGN_TERMS: [&str; 8] = [
    "final_logit_softcapping",
    "attn_logit_softcapping",
    "attention.max_alibi_bias",
    "attention.clamp_kqv",
    "attention.temperature_scale",
    "use_parallel_residual",
    "rope.scaling.alpha",
    "swin_norm",
];
const FOREIGN_FACTORS: [&str; 9] = [
    "expert_weights_scale",
    "expert_group_count",
    "expert_gating_func",
    "logit_scale",
    "embedding_scale",
    "residual_scale",
    "attention.output_scale",
    "attention.value_scale",
    "num_loops",
];

/// Whether a GGUF's vocabulary has it.
pub fn has_token(metadata: &Metadata, spelling: &str) -> bool {
    let tokens = metadata.get::<&Strings>("tokenizer.ggml.tokens").ok().flatten();
    tokens.is_some_and(|tokens| tokens.iter().any(|token| token == spelling))
}

pub struct GgufConfig<'a> {
    pub metadata: &'a Metadata,
    pub pairs: RopePairs,
    architecture: &'a str,
    tensors: &'a Tensors,
    /// The keys that have been asked for.
    read: RefCell<BTreeSet<String>>,
}

impl<'a> GgufConfig<'a> {
    /// Refuses what no architecture supports.
    pub(crate) fn new(metadata: &'a Metadata, tensors: &'a Tensors, pairs: RopePairs) -> Result<Self> {
        let (file, architecture) = (metadata.file(), metadata.require("general.architecture")?);
        let gguf = Self { metadata, pairs, architecture, tensors, read: RefCell::default() };
        if metadata.get("general.type")? == Some("adapter") {
            return Err(Error::Unsupported(format!(
                "{file} is an adapter, not a model; merge it into its model"
            )));
        }
        if gguf.get("attention.causal")? == Some(false) {
            return Err(unsupported(file, "attention in both directions", "that generates text"));
        }
        // The first file of a split model may hold nothing but metadata.
        if tensors.names().next().is_none() && metadata.get::<usize>("split.tensors.count")?.unwrap_or(0) == 0
        {
            return Err(Error::Invalid(format!(
                "{file} holds a vocabulary but no weights; name a model's file"
            )));
        }
        tensors.check_types(file)?;
        Ok(gguf)
    }

    pub fn file(&self) -> &'a str {
        self.metadata.file()
    }

    fn full_key(&self, key: &str) -> String {
        self.read.borrow_mut().insert(key.to_owned());
        format!("{}.{key}", self.architecture)
    }

    pub fn value(&self, key: &str) -> Option<&'a Value> {
        self.metadata.value(&self.full_key(key))
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full_key(key))
    }

    pub fn get_or<T: FromValue<'a>>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&self.full_key(key))
    }

    /// Writers put 0 for a setting that is off.
    pub fn nonzero<T: FromValue<'a> + Default + PartialEq>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.get(key)?.filter(|value| *value != T::default()))
    }

    /// A size that is given once, or for each of `count` layers.
    pub fn each_layer(&self, key: &str, count: usize) -> Result<Vec<usize>> {
        match self.value(key) {
            Some(Value::Integers(sizes)) if sizes.len() == count + self.draft_layers()? => {
                Ok(sizes[..count].iter().map(|&size| size as usize).collect())
            }
            _ => Ok(vec![self.require(key)?; count]),
        }
    }

    /// Which of `count` layers have attention. The others have no KV heads.
    pub fn attending_layers(&self, count: usize) -> Result<Vec<bool>> {
        let heads = self.value(KV_HEADS).map_or(Ok(vec![1; count]), |_| self.each_layer(KV_HEADS, count))?;
        Ok(heads.into_iter().map(|heads| heads > 0).collect())
    }

    /// Those after the model's own, which predict further tokens.
    fn draft_layers(&self) -> Result<usize> {
        Ok(self.get_or("nextn_predict_layers", 0)?.min(MAX_LAYERS))
    }

    /// Llama's decoder.
    pub fn decoder(&self) -> Result<Decoder> {
        self.expect_silu()?;
        let mut config = self.text_config(&[])?;
        let rope = self.rope(&mut config)?;
        let windows = self.windows(config.layers)?;
        Ok(Decoder { config, rope, windows, biases: self.biases(), qk_norm: false, experts: None })
    }

    /// The sizes under the keys in `varying` may differ between layers, or from that of a key, and the result has the
    /// first that is not 0. Any may be 0 in some layers.
    pub fn text_config(&self, varying: &[&str]) -> Result<TextConfig> {
        let (file, metadata) = (self.file(), self.metadata);
        let vocabulary = match self.tensors.entry("token_embd.weight").and_then(|table| table.dims.first()) {
            Some(&rows) => rows,
            None if metadata.value("tokenizer.ggml.tokens").is_none() => self.require("vocab_size")?,
            None => metadata.require::<&Strings>("tokenizer.ggml.tokens")?.len(),
        };
        let width: usize = self.require("embedding_length")?;
        let heads: usize = self.require("attention.head_count")?;
        let head_dim = self.get_or("attention.key_length", width / heads.max(1))?;
        if !varying.contains(&"attention.value_length")
            && self.get_or("attention.value_length", head_dim)? != head_dim
        {
            return Err(unsupported(file, "keys and values of different sizes", "in which they are equal"));
        }
        let layers = self.require::<usize>("block_count")?.saturating_sub(self.draft_layers()?);
        let layers = check_size(file, "number of layers", layers, MAX_LAYERS)?;
        let size = |key: &str| {
            let mut sizes = self.each_layer(key, layers)?;
            sizes.retain(|&size| size != 0);
            if !varying.contains(&key) && sizes.iter().any(|&size| size != sizes[0]) {
                return Err(self.differs_by_layer(key));
            }
            Ok(sizes.first().copied().unwrap_or(0))
        };
        let (ffn, experts) = ("feed_forward_length", "expert_feed_forward_length");
        Ok(TextConfig {
            layers,
            width,
            ffn_width: size(if self.value(ffn).is_none() && self.value(experts).is_some() {
                experts
            } else {
                ffn
            })?,
            heads,
            kv_heads: self.value(KV_HEADS).map_or(Ok(heads), |_| size(KV_HEADS))?,
            head_dim,
            vocabulary,
            context: self.require("context_length")?,
            norm_eps: match (self.get::<f32>(RMS_EPS)?, self.get("attention.layer_norm_epsilon")?) {
                (None, Some(eps)) => eps,
                _ => self.require(RMS_EPS)?,
            },
            tied_embeddings: !self.tensors.contains("output.weight"),
        })
    }

    pub fn differs_by_layer(&self, key: &str) -> Error {
        unsupported(self.file(), format!("a {key} for each layer"), "whose layers share it")
    }

    pub fn expect_silu(&self) -> Result<()> {
        self.expect_activation(&["silu", "swish", "swiglu"])
    }

    /// Refuses an activation that has none of these `names`.
    pub fn expect_activation(&self, names: &[&str]) -> Result<()> {
        expect_activation(self.file(), self.get("hidden_activation")?, names)
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.tensors.contains(name)
    }

    pub fn biases(&self) -> Biases {
        let has = |module: &str| self.has_tensor(&format!("blk.0.{module}.bias"));
        Biases { qkv: has("attn_q"), attention_output: has("attn_output"), mlp: has("ffn_up") }
    }

    pub fn windows(&self, count: usize) -> Result<Vec<Option<usize>>> {
        let window = self.nonzero("attention.sliding_window")?;
        match self.value("attention.sliding_window_pattern") {
            None => Ok(vec![window; count]),
            Some(Value::Bools(slides)) if slides.len() == count => {
                Ok(slides.iter().map(|&slides| window.filter(|_| slides)).collect())
            }
            Some(_) => {
                Err(unsupported(self.file(), "this sliding_window_pattern", "that has a flag for each layer"))
            }
        }
    }

    /// YaRN raises the context of `config`.
    pub fn rope(&self, config: &mut TextConfig) -> Result<RopeConfig> {
        let factor = self.nonzero("rope.scaling.factor")?.or(self.nonzero("rope.scale_linear")?);
        let (scaling, attention_factor) = match (self.get("rope.scaling.type")?, factor) {
            (Some("none"), _) | (None | Some("linear"), None) => (RopeScaling::None, 1.0),
            (None | Some("linear"), Some(factor)) => (RopeScaling::Linear { factor }, 1.0),
            (Some("yarn"), _) => self.yarn(config.context as f64)?,
            (Some(other), _) => return Err(unsupported_rope(self.file(), other)),
        };
        let rope = RopeConfig {
            theta: self.get_or("rope.freq_base", ROPE_THETA)?,
            dims: self.get_or("rope.dimension_count", config.head_dim)?,
            pairs: self.pairs,
            scaling,
            attention_factor: attention_factor * self.get_or("rope.scaling.attn_factor", 1.0)?,
        };
        rope.extend_context(config);
        Ok(rope)
    }

    fn yarn(&self, context: f64) -> Result<(RopeScaling, f64)> {
        // llama.cpp writes -1 for its default, which is 1.
        if self.get("rope.scaling.yarn_ext_factor")?.is_some_and(|mix: f64| mix >= 0.0 && mix != 1.0) {
            return Err(unsupported(self.file(), "a yarn_ext_factor other than 1", "with plain YaRN"));
        }
        let factor = self.require("rope.scaling.factor")?;
        let scaling = RopeScaling::Yarn {
            factor,
            original_context: self.nonzero("rope.scaling.original_context_length")?.unwrap_or(context),
            beta_fast: self.nonzero("rope.scaling.yarn_beta_fast")?.unwrap_or(YARN_BETA_FAST),
            beta_slow: self.nonzero("rope.scaling.yarn_beta_slow")?.unwrap_or(YARN_BETA_SLOW),
            truncate: self.get_or("rope.scaling.yarn_truncate", true)?,
        };
        let mscale_all_dim = self.get_or("rope.scaling.yarn_log_multiplier", 0.0)?;
        let fitted = yarn_attention_factor(factor, 1.0) / yarn_attention_factor(factor, mscale_all_dim);
        // The converter copies either of two settings to this key. transformers takes `attention_factor`, which is
        // above 1, in place of the fitted factor. It ignores `attn_factor`, which is 1 or damps that factor.
        let stated = self.get("rope.scaling.yarn_attn_factor")?.filter(|&stated: &f64| stated > 1.0);
        Ok((scaling, stated.unwrap_or(fitted)))
    }

    /// Refuses an `attention.scale` other than the `usual` one.
    pub fn expect_attention_scale(&self, usual: f64) -> Result<()> {
        if self.nonzero("attention.scale")?.is_some_and(|scale: f64| (scale / usual - 1.0).abs() > 1e-6) {
            return Err(unsupported(self.file(), "its own attention.scale", "without it"));
        }
        Ok(())
    }

    /// Refuses the keys that would change the result, but that the architecture has not read.
    pub(crate) fn refuse_unread_keys(&self, config: &TextConfig) -> Result<()> {
        let (file, read) = (self.file(), self.read.take());
        let unread = |key: &str| self.value(key).filter(|_| !read.contains(key));
        if unread("expert_count").is_some()
            && let Some(experts) = self.nonzero::<usize>("expert_count")?
        {
            return Err(unsupported(file, format!("a mixture of {experts} experts"), "without experts"));
        }
        let is_on = |key: &&str| match unread(key) {
            Some(Value::Integer(number)) => *number != 0,
            Some(Value::Float(number)) => *number != 0.0,
            Some(Value::Bool(flag)) => *flag,
            other => other.is_some(),
        };
        let is_not_one = |key: &&str| !matches!(unread(key), Some(Value::Integer(1) | Value::Float(1.0)));
        let factors = FOREIGN_FACTORS.into_iter().filter(is_not_one);
        if let Some(key) = FOREIGN_TERMS.into_iter().chain(factors).find(is_on) {
            return Err(unsupported(file, key, "without it"));
        }
        if let Some(Value::Bools(rotates)) = unread("attention.rope_pattern")
            && rotates.contains(&false)
        {
            return Err(unsupported(file, "layers without RoPE", "whose layers all have it"));
        }
        unread("attention.scale")
            .map_or(Ok(()), |_| self.expect_attention_scale((config.head_dim as f64).powf(-0.5)))
    }
}
