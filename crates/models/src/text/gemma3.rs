//! Gemma 3: five sliding layers to each full one, and a norm after each half of a layer as well as before.

use pewter_formats::settings::{check_above, expect_activation, unsupported};
use pewter_graph::RopePairs::Halves;
use pewter_graph::{Activation, Tensor};

use crate::nn::{
    Attention, AttentionMode, Biases, Decoder, Defaults, GgufConfig, JsonConfig, Mixer, Mlp, ROPE_THETA,
    Recorder, RopeConfig, TextConfig, all_but_every,
};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["gemma3", "gemma3_text"],
    gguf_names: &["gemma3"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json,
    from_gguf,
    towers: &[&crate::vision::gemma3::TOWER],
    exceptions: Exceptions {
        gguf_in_layer: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("pre_feedforward_layernorm", "ffn_norm"),
            ("post_feedforward_layernorm", "post_ffw_norm"),
        ],
        other_parts: &["vision_tower.", "multi_modal_projector."],
        // transformers has dropped this module from the names in memory, and may come to save them so.
        rearrange: |model, tensors| {
            let is_bare = |name: &&str| !name.contains(".vision_model.");
            tensors.rename(model, |name| {
                Some(name)
                    .filter(is_bare)
                    .map_or(name.into(), |name| name.replace("vision_tower.", "vision_tower.vision_model."))
            })
        },
        is_less_one: |name| name.ends_with("norm.weight"),
        ..Exceptions::NONE
    },
};

const DEFAULTS: Defaults = Defaults {
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    vocabulary: Some(262_208),
    context: 131_072,
    rope_theta: 1e6,
    tied_embeddings: true,
    ..Defaults::LLAMA
};
const FULL_INTERVAL: usize = 6;
/// A GGUF does not say what divides the scores. Only 27B, which has this many layers, takes other than the head size.
const LAYERS_OF_27B: usize = 62;

#[derive(Debug)]
struct Gemma3 {
    /// Its RoPE is that of the layers without a window.
    decoder: Decoder,
    sliding_rope: RopeConfig,
    attention_scale: f32,
}

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    expect_activation(json.file(), json.get("hidden_activation")?, &["gelu_pytorch_tanh"])?;
    if let Some(key) =
        ["attn_logit_softcapping", "final_logit_softcapping"].iter().find(|key| json.value(key).is_some())
    {
        return Err(unsupported(json.file(), key, "without it"));
    }
    let mut config = json.text_config(&DEFAULTS)?;
    let (rope, sliding_rope) = match json.of_kind("full_attention")?.zip(json.of_kind("sliding_attention")?) {
        Some((full, sliding)) => {
            (full.rope(&mut config, DEFAULTS.rope_theta)?, sliding.rope(&mut config, ROPE_THETA)?)
        }
        None => {
            let theta = json.get_or("rope_local_base_freq", ROPE_THETA)?;
            (
                json.rope(&mut config, DEFAULTS.rope_theta)?,
                RopeConfig::plain(theta, config.head_dim, json.pairs),
            )
        }
    };
    let usual = all_but_every(json.get_or("sliding_window_pattern", FULL_INTERVAL)?, config.layers);
    let slides = json.layers_of_kind("sliding_attention", config.layers)?.unwrap_or(usual);
    let window = json.get_or("sliding_window", 4096)?;
    let windows = slides.into_iter().map(|slides| slides.then_some(window)).collect();
    let biases = Biases { mlp: false, ..json.biases()? };
    let decoder = Decoder { config, rope, windows, biases, qk_norm: true, experts: None };
    Ok(Box::new(Gemma3 {
        decoder,
        sliding_rope,
        attention_scale: json.get_or("query_pre_attn_scalar", 256f32)?.powf(-0.5),
    }))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    gguf.expect_activation(&["gelu_pytorch_tanh", "gelu", "geglu"])?;
    let mut config = gguf.text_config(&[])?;
    let (rope, mut windows) = (gguf.rope(&mut config)?, gguf.windows(config.layers)?);
    if gguf.value("attention.sliding_window_pattern").is_none() {
        windows.iter_mut().skip(FULL_INTERVAL - 1).step_by(FULL_INTERVAL).for_each(|window| *window = None);
    }
    let divisor =
        if config.layers == LAYERS_OF_27B { config.width / config.heads.max(1) } else { config.head_dim };
    Ok(Box::new(Gemma3 {
        sliding_rope: RopeConfig::plain(
            gguf.get_or("rope.freq_base_swa", ROPE_THETA)?,
            rope.dims,
            gguf.pairs,
        ),
        decoder: Decoder { config, rope, windows, biases: gguf.biases(), qk_norm: true, experts: None },
        attention_scale: gguf.nonzero("attention.scale")?.unwrap_or((divisor as f32).powf(-0.5)),
    }))
}

impl Model for Gemma3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        check_above(file, "attention scale", self.attention_scale, 0.0)?;
        self.sliding_rope.check(file, self.decoder.config.head_dim)
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let TextConfig { layers, width, ffn_width, norm_eps: eps, .. } = self.decoder.config;
        let ropes = [self.decoder.rope.rope(), self.sliding_rope.rope()];
        g.stack("layers", layers, x, |g, index, mut x| {
            let rope = &ropes[usize::from(self.decoder.windows[index].is_some())];
            let usual = self.decoder.attention(index, AttentionMode::Cached(Some(rope)));
            let attention = Attention {
                scale: self.attention_scale,
                keeps_only_window: true,
                two_way: g.media_rows.is_some(),
                ..usual
            };
            let normed = g.decoder_norm("input_layernorm", x, eps)?;
            let mut attended = attention.mix(g, normed)?;
            if index + 1 == layers {
                (attended, x) = (g.select_outputs(attended)?, g.select_outputs(x)?);
            }
            let update = g.project("self_attn.o_proj", attended, width, attention.biases.attention_output)?;
            x = g.add_normed("post_attention_layernorm", x, update, eps)?;
            let normed = g.decoder_norm("pre_feedforward_layernorm", x, eps)?;
            let update =
                Mlp { width: ffn_width, activation: Activation::GeluTanh, bias: false }.record(g, normed)?;
            g.add_normed("post_feedforward_layernorm", x, update, eps)
        })
    }

    fn sees_pictures_whole(&self) -> bool {
        true
    }

    fn embedding_scale(&self) -> f32 {
        (self.decoder.config.width as f32).sqrt()
    }
}
