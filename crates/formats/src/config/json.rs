//! `config.json`, as model makers publish it and as transformers saves it. Defaults are transformers'.

use pewter_graph::RopePairs;
use serde_json::Value;

use super::{
    Architecture, Biases, DecoderConfig, LayerConfig, MAX_LAYERS, ROPE_THETA, RopeConfig, RopeScaling,
    YARN_BETA_FAST, YARN_BETA_SLOW, check_size, unsupported, unsupported_rope, yarn_attention_factor,
};
use crate::{Error, Fields, Result, mlx};

impl DecoderConfig {
    /// Reads a `config.json`; an error says why the model cannot run. `file` is for errors.
    pub fn from_json(file: &str, json: &Value) -> Result<Self> {
        let config = Fields::new(file, json)?;
        let architecture = Architecture::from_name(file, config.require("model_type")?)?;
        refuse_quantization(config)?;
        refuse_variants(config)?;

        let width: usize = config.require("hidden_size")?;
        let heads: usize = config.require("num_attention_heads")?;
        let head_dim = config.get("head_dim")?.unwrap_or(match architecture {
            Architecture::Qwen3 => 128,
            _ => width / heads.max(1),
        });
        let context = config.get("max_position_embeddings")?.unwrap_or(match architecture {
            Architecture::Llama => 2048,
            Architecture::Mistral => 131_072,
            Architecture::Qwen2 | Architecture::Qwen3 => 32_768,
        });
        let decoder = Self {
            architecture,
            vocabulary: config.require("vocab_size")?,
            width,
            ffn_width: config.require("intermediate_size")?,
            heads,
            kv_heads: config.get("num_key_value_heads")?.unwrap_or(heads),
            head_dim,
            layers: layers(config, architecture)?,
            context,
            norm_eps: config.get("rms_norm_eps")?.unwrap_or(1e-6),
            rope: rope(config, head_dim, context as f64)?,
            biases: biases(config, architecture)?,
            tied_embeddings: config.get("tie_word_embeddings")?.unwrap_or(false),
        };
        decoder.validated(file)
    }
}

fn refuse_quantization(config: Fields) -> Result<()> {
    if mlx::Quantization::of(config)?.is_some() {
        return Ok(());
    }
    let Some(settings) = config.object("quantization_config")?.or(config.object("quantization")?) else {
        return Ok(());
    };
    let method = match settings.get::<&str>("quant_method")? {
        Some(method) => method.to_uppercase(),
        None if settings.value("load_in_4bit").or(settings.value("load_in_8bit")).is_some() => {
            "BITSANDBYTES".into()
        }
        None => "an unnamed".into(),
    };
    let instead = "in F32, F16 or BF16 safetensors, or a GGUF or MLX version of this one";
    Err(unsupported(config.file(), format!("{method} quantisation"), instead))
}

/// Settings that share a supported `model_type` and compute something else.
fn refuse_variants(config: Fields) -> Result<()> {
    let classes: Vec<&str> = config.get("architectures")?.unwrap_or_default();
    let has_other_head = |class: &&str| class.contains("For") && !class.ends_with("ForCausalLM");
    if let Some(class) = classes.into_iter().find(has_other_head) {
        return Err(unsupported(config.file(), format!("the class {class}"), "that generates text"));
    }
    match config.get("hidden_act")? {
        None | Some("silu" | "swish") => {}
        Some(other) => {
            return Err(unsupported(config.file(), format!("the activation {other:?}"), "with SiLU"));
        }
    }
    if config.get("is_causal")? == Some(false) {
        return Err(unsupported(config.file(), "attention in both directions", "that generates text"));
    }
    Ok(())
}

fn biases(config: Fields, architecture: Architecture) -> Result<Biases> {
    let attention = config.get("attention_bias")?.unwrap_or(false);
    let mlp = config.get("mlp_bias")?.unwrap_or(false);
    Ok(match architecture {
        Architecture::Llama => Biases { qkv: attention, attention_output: attention, mlp },
        Architecture::Mistral => Biases::default(),
        Architecture::Qwen2 => Biases { qkv: true, ..Biases::default() },
        Architecture::Qwen3 => Biases { qkv: attention, attention_output: attention, mlp: false },
    })
}

fn layers(config: Fields, architecture: Architecture) -> Result<Vec<LayerConfig>> {
    let count =
        check_size(config.file(), "number of layers", config.require("num_hidden_layers")?, MAX_LAYERS)?;
    let first_sliding = match architecture {
        Architecture::Mistral => Some(0),
        Architecture::Qwen2 | Architecture::Qwen3 if config.get("use_sliding_window")? == Some(true) => {
            Some(config.get("max_window_layers")?.unwrap_or(28))
        }
        _ => None,
    };
    // Here `null` switches the window off, while leaving the key out does not.
    let window = match first_sliding {
        Some(_) if !config.is_null("sliding_window") => Some(config.get("sliding_window")?.unwrap_or(4096)),
        _ => None,
    };
    let Some(kinds) = config.get::<Vec<&str>>("layer_types")? else {
        let slides = |index: usize| first_sliding.is_some_and(|first| index >= first);
        return Ok((0..count)
            .map(|index| LayerConfig { window: window.filter(|_| slides(index)) })
            .collect());
    };
    if kinds.len() != count {
        return Err(config.wrong("layer_types", format!("it lists {} layers of {count}", kinds.len())));
    }
    let layer = |kind: &str| match kind {
        "full_attention" => Ok(LayerConfig { window: None }),
        "sliding_attention" if window.is_some() => Ok(LayerConfig { window }),
        "sliding_attention" => Err(config.wrong("layer_types", "it has sliding layers, but no window is on")),
        _ => Err(unsupported(config.file(), format!("layers of {kind:?}"), "with full or sliding attention")),
    };
    kinds.into_iter().map(layer).collect()
}

fn rope(config: Fields, head_dim: usize, context: f64) -> Result<RopeConfig> {
    // Someone who adds `rope_scaling` to a newer config means it, so it comes first.
    let places = [config.object("rope_scaling")?, config.object("rope_parameters")?, Some(config)];
    let anywhere = |key: &str| -> Result<Option<f64>> {
        places.iter().flatten().find_map(|place| place.get(key).transpose()).transpose()
    };
    if anywhere("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
        return Err(unsupported(config.file(), "a partial_rotary_factor", "that rotates whole heads"));
    }
    let (scaling, attention_factor) = match places[..2].iter().flatten().find(|place| !place.is_empty()) {
        Some(&settings) => {
            let original_context = anywhere("original_max_position_embeddings")?.unwrap_or(context);
            scaling(settings, original_context, context)?
        }
        None => (RopeScaling::None, 1.0),
    };
    let theta = anywhere("rope_theta")?.unwrap_or(ROPE_THETA);
    Ok(RopeConfig { theta, dims: head_dim, pairs: RopePairs::Halves, scaling, attention_factor })
}

/// The scaling and its attention factor.
fn scaling(settings: Fields, original_context: f64, context: f64) -> Result<(RopeScaling, f64)> {
    let file = settings.file();
    if settings.value("full_attention").or(settings.value("sliding_attention")).is_some() {
        return Err(unsupported(file, "RoPE settings for each kind of layer", "whose layers share them"));
    }
    let scaling = match settings.get("rope_type")?.or(settings.get("type")?) {
        None if settings.value("factor").is_some() => {
            return Err(Error::Invalid(format!(
                "{file} gives a RoPE factor without its kind; add \"rope_type\""
            )));
        }
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear { factor: settings.require("factor")? },
        Some("llama3") => RopeScaling::Llama3 {
            factor: settings.require("factor")?,
            original_context,
            low_freq_factor: settings.require("low_freq_factor")?,
            high_freq_factor: settings.require("high_freq_factor")?,
        },
        Some("yarn") => return yarn(settings, original_context, context),
        Some(other) => return Err(unsupported_rope(file, other)),
    };
    Ok((scaling, 1.0))
}

fn yarn(settings: Fields, original_context: f64, context: f64) -> Result<(RopeScaling, f64)> {
    // transformers takes 0 for absent in these.
    let nonzero = |key: &str| Ok::<_, Error>(settings.get::<f64>(key)?.filter(|&value| value != 0.0));
    let factor = settings.get("factor")?.unwrap_or(context / original_context);
    let fitted = match nonzero("mscale")?.zip(nonzero("mscale_all_dim")?) {
        Some((above, below)) => yarn_attention_factor(factor, above) / yarn_attention_factor(factor, below),
        None => yarn_attention_factor(factor, 1.0),
    };
    let scaling = RopeScaling::Yarn {
        factor,
        original_context,
        beta_fast: nonzero("beta_fast")?.unwrap_or(YARN_BETA_FAST),
        beta_slow: nonzero("beta_slow")?.unwrap_or(YARN_BETA_SLOW),
        truncate: settings.get("truncate")?.unwrap_or(true),
    };
    Ok((scaling, settings.get("attention_factor")?.unwrap_or(fitted)))
}
