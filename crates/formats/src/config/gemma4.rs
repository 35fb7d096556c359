//! What Gemma 4 adds to a decoder's settings. The decoder's own head size and RoPE are those of sliding layers.

use std::collections::BTreeMap;

use pewter_graph::RopePairs;
use serde_json::Value;

use super::gguf::Keys;
use super::{
    DecoderConfig, Extras, LayerConfig, MAX_HEAD_DIM, MAX_SIZE, ROPE_THETA, RopeConfig, RopeScaling,
    check_size, json, unsupported, unsupported_rope,
};
use crate::{Error, Fields, Result};

const FULL_INTERVAL: usize = 6;
const FULL_THETA: f64 = 1e6;
const SMALL_MODELS: &str = "such as Gemma 4 E2B or E4B";

#[derive(Debug, Clone, PartialEq)]
pub struct Gemma4Config {
    /// Of the layers without a window.
    pub full_head_dim: usize,
    pub full_rope: RopeConfig,
    /// The leading layers, which make keys and values. Each later one reads those of the last of its kind.
    pub caching_layers: usize,
    /// Of a token's embedding for each layer, or 0.
    pub per_layer_width: usize,
    pub ffn_widths: Vec<usize>,
    pub logit_cap: Option<f32>,
    /// The token whose per-layer embeddings go with a picture's or a sound's rows.
    pub pad_token: u32,
}

pub(super) fn add_json(decoder: &mut DecoderConfig, config: Fields) -> Result<()> {
    let (file, count) = (config.file(), decoder.layers.len());
    for (key, what) in [("enable_moe_block", "experts"), ("attention_k_eq_v", "keys that are also values")] {
        if config.get(key)? == Some(true) {
            return Err(unsupported(file, what, SMALL_MODELS));
        }
    }
    if config.get("vocab_size_per_layer_input")?.is_some_and(|rows: usize| rows != decoder.vocabulary) {
        return Err(unsupported(file, "per-layer embeddings for some tokens only", SMALL_MODELS));
    }
    let window = config.get("sliding_window")?.unwrap_or(512);
    let mut slides = json::layers_of_kind(config, "sliding_attention", count, FULL_INTERVAL)?;
    // transformers has it so, whatever the config says.
    slides[count - 1] = false;
    decoder.layers = slides.iter().map(|&slides| LayerConfig { window: slides.then_some(window) }).collect();
    decoder.rope = rope(config, "sliding_attention", decoder.head_dim, (ROPE_THETA, 1.0))?;

    let caching_layers = count.saturating_sub(config.get("num_kv_shared_layers")?.unwrap_or(0));
    let doubles = config.get("use_double_wide_mlp")? == Some(true);
    let ffn_width =
        |index| decoder.ffn_width.saturating_mul(if doubles && index >= caching_layers { 2 } else { 1 });
    let full_head_dim = full_head_dim(config, &slides, decoder.head_dim)?;
    let own = Gemma4Config {
        full_head_dim,
        full_rope: rope(config, "full_attention", full_head_dim, (FULL_THETA, 0.25))?,
        caching_layers,
        per_layer_width: config.get("hidden_size_per_layer_input")?.unwrap_or(256),
        ffn_widths: (0..count).map(ffn_width).collect(),
        logit_cap: config.get("final_logit_softcapping")?,
        pad_token: config.get("pad_token_id")?.unwrap_or(0),
    };
    decoder.extras = own.validated(file, decoder)?;
    Ok(())
}

/// It is published as one key, and transformers saves it for each layer.
fn full_head_dim(config: Fields, slides: &[bool], usual: usize) -> Result<usize> {
    let Some(layers) = config.get::<BTreeMap<&str, BTreeMap<&str, Value>>>("per_layer_config")? else {
        return Ok(config.get("global_head_dim")?.unwrap_or(512));
    };
    let other =
        || unsupported(config.file(), "this per_layer_config", "whose full layers differ only in head_dim");
    let mut sizes = vec![usual; slides.len()];
    for (index, settings) in layers {
        let size = index.parse().ok().and_then(|index: usize| sizes.get_mut(index)).ok_or_else(other)?;
        for (key, value) in settings.into_iter().filter(|(key, value)| config.value(key) != Some(value)) {
            *size = value.as_u64().filter(|_| key == "head_dim").ok_or_else(other)? as usize;
        }
    }
    let full = sizes[slides.len() - 1];
    let agrees = sizes.iter().zip(slides).all(|(&size, &slides)| size == if slides { usual } else { full });
    agrees.then_some(full).ok_or_else(other)
}

/// Of a `kind` of layer, with its usual base and share of turning pairs.
fn rope(config: Fields, kind: &str, dims: usize, (mut theta, mut share): (f64, f64)) -> Result<RopeConfig> {
    if let Some(settings) =
        config.object("rope_parameters")?.map(|all| all.object(kind)).transpose()?.flatten()
    {
        theta = settings.get("rope_theta")?.unwrap_or(theta);
        share = settings.get("partial_rotary_factor")?.unwrap_or(1.0);
        match settings.get("rope_type")?.unwrap_or("default") {
            "default" if share == 1.0 => {}
            "proportional" if settings.get("factor")?.is_none_or(|factor: f64| factor == 1.0) => {}
            other => return Err(unsupported_rope(config.file(), other)),
        }
    }
    Ok(RopeConfig { scaling: RopeScaling::Proportional { share }, ..plain_rope(theta, dims) })
}

fn plain_rope(theta: f64, dims: usize) -> RopeConfig {
    RopeConfig { theta, dims, pairs: RopePairs::Halves, scaling: RopeScaling::None, attention_factor: 1.0 }
}

/// `decoder` has the file's plain keys, which are those of full layers.
pub(super) fn add_gguf(decoder: &mut DecoderConfig, keys: &Keys) -> Result<()> {
    let count = decoder.layers.len();
    let own = Gemma4Config {
        full_head_dim: decoder.head_dim,
        full_rope: decoder.rope.clone(),
        caching_layers: count.saturating_sub(keys.get("attention.shared_kv_layers")?.unwrap_or(0)),
        per_layer_width: keys.get("embedding_length_per_layer_input")?.unwrap_or(0),
        ffn_widths: keys.each_layer("feed_forward_length", count)?,
        logit_cap: keys.nonzero("final_logit_softcapping")?,
        pad_token: keys.metadata.get("tokenizer.ggml.padding_token_id")?.unwrap_or(0),
    };
    decoder.head_dim = keys.require("attention.key_length_swa")?;
    let dims = keys.get("rope.dimension_count_swa")?.unwrap_or(decoder.head_dim);
    decoder.rope = plain_rope(keys.get("rope.freq_base_swa")?.unwrap_or(ROPE_THETA), dims);
    decoder.extras = own.validated(keys.metadata.file(), decoder)?;
    Ok(())
}

impl Gemma4Config {
    fn validated(self, file: &str, decoder: &DecoderConfig) -> Result<Extras> {
        self.full_rope.check(file, check_size(file, "head size", self.full_head_dim, MAX_HEAD_DIM)?)?;
        for &width in &self.ffn_widths {
            check_size(file, "feed-forward width", width, MAX_SIZE)?;
        }
        if self.per_layer_width > MAX_SIZE || !self.per_layer_width.is_multiple_of(32) {
            let what = format!("per-layer embeddings of {}", self.per_layer_width);
            return Err(unsupported(file, what, "in which they are a multiple of 32"));
        }
        let (caching, reading) = decoder.layers.split_at(self.caching_layers);
        if !reading.iter().all(|layer| caching.contains(layer)) {
            return Err(Error::damaged(file, "a layer shares keys and values with no layer of its kind"));
        }
        if let Some(cap) = self.logit_cap.filter(|&cap| !(cap.is_normal() && cap > 0.0)) {
            return Err(Error::damaged(file, format!("its logit cap is {cap}, not a number above 0")));
        }
        if self.pad_token as usize >= decoder.vocabulary {
            return Err(Error::damaged(
                file,
                format!("its pad token {} is outside its vocabulary", self.pad_token),
            ));
        }
        Ok(Extras::Gemma4(self))
    }
}
