//! Gemma 4: sliding and full attention, and a norm after each block as well as before.
//!
//! E2B and E4B have an embedding for each layer, and last layers that read the keys and values of earlier ones. Nothing
//! later depends on those layers, so they run only for the output rows. In the larger models, full attention makes its
//! values of its keys, and 26B-A4B has experts beside each MLP. There the tokens of a picture see one another in the
//! sliding layers.

use std::collections::{BTreeMap, HashMap};
use std::f32::consts::FRAC_1_SQRT_2;

use pewter_formats::MlxLayout;
use pewter_formats::settings::{MAX_SIZE, check_above, check_size, expect_activation, unsupported};
use pewter_graph::{
    Activation, Attention, CacheKind, Function, Gating, Keys, Rope, RopePairs, StateId, Tensor, Weight,
};
use serde_json::Value;

use crate::nn::{
    Biases, Decoder, Defaults, GgufConfig, JsonConfig, Mixture, Mlp, ROPE_THETA, Recorder, RopeConfig,
    RopeScaling, TextConfig, all_but_every, unsupported_rope,
};
use crate::{Architecture, Error, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    gguf_names: &["gemma4"],
    rope_order: RopeOrder { safetensors: RopePairs::Halves, gguf: RopePairs::Halves },
    from_json,
    from_gguf,
    towers: &[
        &crate::vision::gemma4::TOWER,
        &crate::audio::gemma4::TOWER,
        &crate::vision::gemma4_unified::TOWER,
        &crate::audio::gemma4_unified::TOWER,
    ],
    exceptions: Exceptions {
        gguf_globals: &[
            ("embed_tokens_per_layer", "per_layer_token_embd"),
            ("per_layer_model_projection", "per_layer_model_proj"),
            ("per_layer_projection_norm", "per_layer_proj_norm"),
        ],
        gguf_in_layer: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("pre_feedforward_layernorm", "ffn_norm"),
            ("post_feedforward_layernorm", "post_ffw_norm"),
            ("per_layer_input_gate", "inp_gate"),
            ("per_layer_projection", "proj"),
            ("post_per_layer_input_norm", "post_norm"),
            ("layer_scalar", "layer_output_scale.weight"),
            ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
            ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
            ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
            ("router.scale", "ffn_gate_inp.scale"),
            ("router.per_expert_scale", "ffn_down_exps.scale"),
        ],
        folder_in_layer: &[("mlp.gate", "router.proj"), ("mlp.experts", "experts")],
        // The towers, as transformers and Ollama name them.
        other_parts: &[
            "vision_tower.",
            "audio_tower.",
            "vision_embedder.",
            "embed_vision.",
            "embed_audio.",
            "v.",
            "a.",
            "mm.",
        ],
        mlx_layout: Some(MlxLayout {
            mark: "language_model.model.embed_tokens.weight",
            prefixes: &[MlxLayout::HEAD, MlxLayout::DECODER, ("", "model.")],
            plus_one: &[],
        }),
        ..Exceptions::NONE
    },
};

const DEFAULTS: Defaults =
    Defaults { heads: 8, head_dim: Some(256), context: 131_072, tied_embeddings: true, ..Defaults::LLAMA };
const FULL_INTERVAL: usize = 6;
const FULL_THETA: f64 = 1e6;
const TWO_WAY: &str = "use_bidirectional_attention";
const SMALL_MODELS: &str = "such as Gemma 4 E2B or E4B";

#[derive(Debug, Clone, PartialEq)]
pub struct Gemma4 {
    /// Its head size and its RoPE are those of the sliding layers.
    pub decoder: Decoder,
    /// Those of the layers without a window.
    pub full_head_dim: usize,
    pub full_kv_heads: usize,
    pub full_rope: RopeConfig,
    /// Whether those layers have no projection for values.
    pub keys_are_values: bool,
    pub sees_pictures_whole: bool,
    /// A GGUF in NVFP4 or FP8 has them in its weights' own scales.
    pub has_expert_scales: bool,
    /// The leading layers, which make keys and values. Each later one reads those of the last of its kind.
    pub caching_layers: usize,
    /// The width of a token's embedding for each layer, or 0.
    pub per_layer_width: usize,
    pub ffn_widths: Vec<usize>,
    pub logit_cap: Option<f32>,
    /// The token whose per-layer embeddings go with a picture's or a sound's rows.
    pub pad_token: u32,
}

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    expect_activation(json.file(), json.get("hidden_activation")?, &["gelu_pytorch_tanh"])?;
    let config = json.text_config(&DEFAULTS)?;
    let (file, count) = (json.file(), config.layers);
    // 12B has a type of its own, with other defaults.
    let is_unified = json.whole().require::<&str>("model_type")?.contains("unified");
    let per_layer_width = if is_unified { 0 } else { json.get_or("hidden_size_per_layer_input", 256)? };
    if per_layer_width > 0
        && json.get_or("vocab_size_per_layer_input", config.vocabulary)? != config.vocabulary
    {
        return Err(unsupported(file, "per-layer embeddings for some tokens only", SMALL_MODELS));
    }
    let window = json.get_or("sliding_window", if is_unified { 1024 } else { 512 })?;
    let listed = json.layers_of_kind("sliding_attention", count)?;
    let mut slides = listed.unwrap_or_else(|| all_but_every(FULL_INTERVAL, count));
    // transformers has it so, whatever the config says.
    slides[count - 1] = false;

    let caching_layers = count.saturating_sub(json.get_or("num_kv_shared_layers", 0)?);
    let doubles = json.flag("use_double_wide_mlp")?;
    let ffn_width =
        |index| config.ffn_width.saturating_mul(if doubles && index >= caching_layers { 2 } else { 1 });
    let keys_are_values = json.flag("attention_k_eq_v")?;
    let [full_head_dim, full_kv_heads] = full_heads(json, &slides, &config, keys_are_values)?;
    let experts = json.flag("enable_moe_block")?.then(|| {
        let sizes = ["num_experts", "top_k_experts", "moe_intermediate_size"].map(|key| json.require(key));
        let [count, chosen, width] = sizes;
        Result::Ok(with_gelu(Mixture::new(count?, chosen?, width?)))
    });
    let windows = slides.iter().map(|slides| slides.then_some(window)).collect();
    let biases = Biases { mlp: false, ..json.biases()? };
    let rope = rope_of(json, "sliding_attention", config.head_dim, DEFAULTS.rope_theta, 1.0)?;
    Ok(Box::new(Gemma4 {
        decoder: Decoder { config, rope, windows, biases, qk_norm: true, experts: experts.transpose()? },
        full_head_dim,
        full_kv_heads,
        keys_are_values,
        sees_pictures_whole: json
            .value(TWO_WAY)
            .map_or(is_unified && !json.is_null(TWO_WAY), |kind| kind == "vision"),
        has_expert_scales: json.get_or("enable_moe_block", false)?,
        full_rope: rope_of(json, "full_attention", full_head_dim, FULL_THETA, 0.25)?,
        caching_layers,
        per_layer_width,
        ffn_widths: (0..count).map(ffn_width).collect(),
        logit_cap: json.get("final_logit_softcapping")?,
        pad_token: json.get_or("pad_token_id", 0)?,
    }))
}

fn with_gelu(experts: Mixture) -> Mixture {
    Mixture { gating: Gating::Plain(Activation::GeluTanh), ..experts }
}

/// The head size and the KV heads of the layers without a window. Each is published as one key, and transformers saves
/// them for each layer.
fn full_heads(
    json: &JsonConfig,
    slides: &[bool],
    config: &TextConfig,
    keys_are_values: bool,
) -> Result<[usize; 2]> {
    let Some(layers) = json.get::<BTreeMap<&str, BTreeMap<&str, Value>>>("per_layer_config")? else {
        let kv_heads = json.get("num_global_key_value_heads")?.filter(|_| keys_are_values);
        return Ok([json.get_or("global_head_dim", 512)?, kv_heads.unwrap_or(config.kv_heads)]);
    };
    let other =
        || unsupported(json.file(), "this per_layer_config", "whose full layers differ only in their heads");
    let usual = [config.head_dim, config.kv_heads];
    let mut sizes = vec![usual; slides.len()];
    for (index, settings) in layers {
        let sizes = index.parse().ok().and_then(|index: usize| sizes.get_mut(index)).ok_or_else(other)?;
        for (key, value) in settings.into_iter().filter(|(key, value)| json.value(key) != Some(value)) {
            let place = ["head_dim", "num_key_value_heads"].iter().position(|known| *known == key);
            sizes[place.ok_or_else(other)?] = value.as_u64().ok_or_else(other)? as usize;
        }
    }
    of_full_layers(&sizes, slides, usual).ok_or_else(other)
}

/// What the layers without a window have, if they agree and the others have the `usual`.
fn of_full_layers<T: Copy + PartialEq>(each: &[T], slides: &[bool], usual: T) -> Option<T> {
    let layers = || each.iter().copied().zip(slides.iter().copied());
    let full = layers().find(|&(_, slides)| !slides).map_or(usual, |(own, _)| own);
    layers().all(|(own, slides)| own == if slides { usual } else { full }).then_some(full)
}

/// The RoPE of a `kind` of layer, given its usual base and share of turning pairs.
fn rope_of(json: &JsonConfig, kind: &str, dims: usize, mut theta: f64, mut share: f64) -> Result<RopeConfig> {
    if let Some(all) = json.object("rope_parameters")?
        && let Some(settings) = all.object(kind)?
    {
        theta = settings.get_or("rope_theta", theta)?;
        share = settings.get_or("partial_rotary_factor", 1.0)?;
        match settings.get_or("rope_type", "default")? {
            "default" if share == 1.0 => {}
            "proportional" if settings.get("factor")?.is_none_or(|factor: f64| factor == 1.0) => {}
            other => return Err(unsupported_rope(json.file(), other)),
        }
    }
    Ok(RopeConfig {
        scaling: RopeScaling::Proportional { share },
        ..RopeConfig::plain(theta, dims, json.pairs)
    })
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    const KV_HEADS: &str = "attention.head_count_kv";
    gguf.expect_activation(&["gelu_pytorch_tanh", "gelu", "geglu"])?;
    gguf.expect_attention_scale(1.0)?;
    // The file's plain keys are those of the layers without a window.
    let mut full = gguf.text_config(&["feed_forward_length", KV_HEADS])?;
    let (full_rope, count) = (gguf.rope(&mut full)?, full.layers);
    let head_dim = gguf.require("attention.key_length_swa")?;
    let dims = gguf.get_or("rope.dimension_count_swa", head_dim)?;
    let rope = RopeConfig::plain(gguf.get_or("rope.freq_base_swa", ROPE_THETA)?, dims, gguf.pairs);
    let (config, windows) = (TextConfig { head_dim, ..full }, gguf.windows(count)?);
    let slides = Vec::from_iter(windows.iter().map(Option::is_some));
    let kv_heads = gguf.value(KV_HEADS).map_or(Ok(Vec::new()), |_| gguf.each_layer(KV_HEADS, count))?;
    let full_kv_heads = of_full_layers(&kv_heads, &slides, config.kv_heads);
    let first_full = slides.iter().position(|slides| !slides).unwrap_or(0);
    let has = |module: &str| gguf.has_tensor(&format!("blk.{first_full}.{module}.weight"));
    let experts = gguf
        .nonzero::<usize>("expert_count")?
        .map(|_| Mixture::from_gguf(gguf).map(with_gelu))
        .transpose()?;
    let per_layer_width = gguf.get_or("embedding_length_per_layer_input", 0)?;
    Ok(Box::new(Gemma4 {
        decoder: Decoder { config, rope, windows, biases: gguf.biases(), qk_norm: true, experts },
        full_head_dim: full.head_dim,
        full_kv_heads: full_kv_heads.ok_or_else(|| gguf.differs_by_layer(KV_HEADS))?,
        keys_are_values: has("attn_k") && !has("attn_v"),
        // No key says so, but it holds for all that lack those embeddings.
        sees_pictures_whole: per_layer_width == 0,
        has_expert_scales: gguf.has_tensor("blk.0.ffn_down_exps.scale"),
        full_rope,
        caching_layers: count.saturating_sub(gguf.get_or("attention.shared_kv_layers", 0)?),
        per_layer_width,
        ffn_widths: gguf.each_layer("feed_forward_length", count)?,
        logit_cap: gguf.nonzero("final_logit_softcapping")?,
        pad_token: gguf.metadata.get("tokenizer.ggml.padding_token_id")?.unwrap_or(0),
    }))
}

impl Model for Gemma4 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        self.full_rope.check(file, self.full_head_dim)?;
        let (heads, kv_heads) = (self.decoder.config.heads, self.full_kv_heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::damaged(file, format!("{heads} heads cannot share {kv_heads} KV heads")));
        }
        for &width in &self.ffn_widths {
            check_size(file, "feed-forward width", width, MAX_SIZE)?;
        }
        if self.per_layer_width > MAX_SIZE || !self.per_layer_width.is_multiple_of(32) {
            let what = format!("per-layer embeddings of {}", self.per_layer_width);
            return Err(unsupported(file, what, "in which they are a multiple of 32"));
        }
        let (caching, reading) = self.decoder.windows.split_at(self.caching_layers);
        if !reading.iter().all(|layer| caching.contains(layer)) {
            return Err(Error::damaged(file, "a layer shares keys and values with no layer of its kind"));
        }
        self.logit_cap.map_or(Ok(()), |cap| check_above(file, "logit cap", cap, 0.0))?;
        if self.pad_token as usize >= self.decoder.config.vocabulary {
            let cause = format!("its pad token {} is outside its vocabulary", self.pad_token);
            return Err(Error::damaged(file, cause));
        }
        Ok(())
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let Decoder { config: TextConfig { layers, width, norm_eps: eps, .. }, biases, .. } = self.decoder;
        if !matches!(self.full_rope.scaling, RopeScaling::Proportional { .. }) {
            // A GGUF has only this table to say which pairs turn.
            g.weights.get("rope_divisors.weight", &[self.full_rope.dims / 2])?;
        }
        let (sliding_rope, full_rope) = (self.decoder.rope.rope(), self.full_rope.load(&g.weights)?);
        let mut per_layer = (self.per_layer_width > 0).then(|| self.per_layer_inputs(g, x)).transpose()?;
        let mut caches = HashMap::new();
        g.stack("layers", layers, x, |g, index, mut x| {
            let rope = if self.decoder.windows[index].is_some() { &sliding_rope } else { &full_rope };
            let normed = g.decoder_norm("input_layernorm", x, eps)?;
            let mut attended = self.attention(&mut g.scope("self_attn"), index, rope, &mut caches, normed)?;
            if index + 1 == self.caching_layers {
                (attended, x) = (g.select_outputs(attended)?, g.select_outputs(x)?);
                per_layer = per_layer.map(|all| g.select_outputs(all)).transpose()?;
            }
            let update = g.project("self_attn.o_proj", attended, width, biases.attention_output)?;
            x = g.add_normed("post_attention_layernorm", x, update, eps)?;

            let normed = g.decoder_norm("pre_feedforward_layernorm", x, eps)?;
            let mlp = Mlp { width: self.ffn_widths[index], activation: Activation::GeluTanh, bias: false };
            let mut update = mlp.record(g, normed)?;
            if let Some(experts) = &self.decoder.experts {
                let dense = g.decoder_norm("post_feedforward_layernorm_1", update, eps)?;
                let routed = self.routed(g, experts, x)?;
                update = g.add_normed("post_feedforward_layernorm_2", dense, routed, eps)?;
            }
            x = g.add_normed("post_feedforward_layernorm", x, update, eps)?;

            if let Some(all) = per_layer {
                let input =
                    g.slice(all, 1, index * self.per_layer_width..(index + 1) * self.per_layer_width)?;
                let gate = g.project("per_layer_input_gate", x, self.per_layer_width, false)?;
                let gated = g.gated(gate, input, Activation::GeluTanh)?;
                let update = g.project("per_layer_projection", gated, width, false)?;
                x = g.add_normed("post_per_layer_input_norm", x, update, eps)?;
            }
            let scalar = g.weights.get("layer_scalar", &[1])?.to_f32()?[0];
            Ok(g.map(Function::Scale(scalar), &[x])?)
        })
    }

    fn embedding_scale(&self) -> f32 {
        (self.decoder.config.width as f32).sqrt()
    }

    fn media_stand_in(&self) -> Option<u32> {
        Some(self.pad_token)
    }

    fn sees_pictures_whole(&self) -> bool {
        self.sees_pictures_whole
    }

    /// Squeezes them into `-cap..cap`.
    fn adjust_logits(&self, g: &mut Recorder, logits: Tensor) -> Result<Tensor> {
        let Some(cap) = self.logit_cap else { return Ok(logits) };
        let steps = [Function::Scale(1.0 / cap), Function::Activate(Activation::Tanh), Function::Scale(cap)];
        Ok(steps.into_iter().try_fold(logits, |x, function| g.map(function, &[x]))?)
    }
}

impl Gemma4 {
    fn routed(&self, g: &mut Recorder, experts: &Mixture, x: Tensor) -> Result<Tensor> {
        let TextConfig { width, norm_eps: eps, .. } = self.decoder.config;
        let scale =
            g.weight(g.weights.get("router.scale", &[width])?.map(|scale| scale / (width as f32).sqrt())?);
        let normed = g.rms_norm(x, scale, eps)?;
        let logits = experts.logits(g, normed)?;
        let scales =
            self.has_expert_scales.then(|| g.weights.get("router.per_expert_scale", &[experts.count]));
        let routes = experts.route(g, logits, scales.transpose()?, 1.0)?;
        let normed = g.decoder_norm("pre_feedforward_layernorm_2", x, eps)?;
        experts.experts(g, normed, routes)
    }

    /// `[tokens, layers * per_layer_width]`: the sum, over √2, of a row of a table and a projection of `x`.
    fn per_layer_inputs(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (config, layers, each) = (self.decoder.config, self.decoder.config.layers, self.per_layer_width);
        let table = g.weight_of("embed_tokens_per_layer", &[config.vocabulary, layers * each])?;
        let rows = g.host_rows(table)?;
        let projected = g.project("per_layer_model_projection", x, layers * each, false)?;
        let projected = g.reshape(projected, &[layers, each])?;
        let scale = g.weights.get("per_layer_projection_norm.weight", &[each])?;
        let scale = g.weight(scale.map(|scale| scale * FRAC_1_SQRT_2)?);
        // The projection is meant to be divided by the root of the width first, which only the epsilon feels.
        let normed = g.rms_norm(projected, scale, config.norm_eps * config.width as f32)?;
        let normed = g.reshape(normed, &[layers * each])?;
        Ok(g.map(Function::AddScaled((each as f32).sqrt() * FRAC_1_SQRT_2), &[normed, rows])?)
    }

    /// Up to the output projection. `caches` has the latest cache of the layers with each window.
    fn attention(
        &self,
        g: &mut Recorder,
        index: usize,
        rope: &Rope,
        caches: &mut HashMap<Option<usize>, StateId>,
        x: Tensor,
    ) -> Result<Tensor> {
        let (TextConfig { heads, kv_heads, norm_eps: eps, .. }, window) =
            (self.decoder.config, self.decoder.windows[index]);
        let [kv_heads, head_dim] = match window {
            Some(_) => [kv_heads, self.decoder.config.head_dim],
            None => [self.full_kv_heads, self.full_head_dim],
        };
        let q = g.heads("q_proj", x, [heads, head_dim], self.decoder.biases.qkv)?;
        let mut made = None;
        if index < self.caching_layers {
            let k = g.heads("k_proj", x, [kv_heads, head_dim], self.decoder.biases.qkv)?;
            let v = match window.is_none() && self.keys_are_values {
                true => k,
                false => g.heads("v_proj", x, [kv_heads, head_dim], self.decoder.biases.qkv)?,
            };
            let ones = g.weight(Weight::from_f32("v_norm", &[head_dim], &vec![1.0; head_dim])?);
            let (k, v) = (g.decoder_norm("k_norm", k, eps)?, g.rms_norm(v, ones, eps)?);
            made = Some((g.rope(k, rope)?, v));
        } else {
            // Checkpoints ship these all the same.
            ["k_proj", "v_proj", "k_norm"].into_iter().for_each(|name| g.weights.scope(name).pass_over());
        }
        let q = g.decoder_norm("q_norm", q, eps)?;
        let q = g.rope(q, rope)?;
        if let Some((k, v)) = made {
            let kind = window.map_or(CacheKind::Pages, |window| CacheKind::Ring { window });
            caches.insert(window, g.cache_state(kv_heads, [head_dim; 2], kind)?);
            g.cache_write(k, v, caches[&window])?;
        }
        let (plain, two_way) = (
            Attention::new(q, Keys::Cached(caches[&window]), 1.0),
            self.sees_pictures_whole && window.is_some(),
        );
        let attended = g.attention_with(Attention { causal: true, two_way, window, ..plain })?;
        Ok(g.reshape(attended, &[heads * head_dim])?)
    }
}
