//! `config.json`, as model makers publish it and as transformers saves it. Defaults are transformers'.

use pewter_graph::RopePairs;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Architecture, Biases, DecoderConfig, Extras, LayerConfig, MAX_LAYERS, ROPE_THETA, RopeConfig,
    RopeScaling, YARN_BETA_FAST, YARN_BETA_SLOW, check_size, gemma4, qwen3_5, unsupported, unsupported_rope,
    yarn_attention_factor,
};
use crate::{Error, Fields, Result, mlx};

/// Models with towers, whose decoder's settings are under `text_config`, and that decoder's usual type.
const WITH_TOWERS: [(&str, &str); 4] =
    [("qwen3_5", "qwen3_5"), ("gemma4", "gemma4"), ("idefics3", "llama"), ("smolvlm", "llama")];

impl DecoderConfig {
    /// Reads a `config.json`; an error says why the model cannot run. `file` is for errors.
    pub fn from_json(file: &str, json: &Value) -> Result<Self> {
        let whole = Fields::new(file, json)?;
        let model_type: &str = whole.require("model_type")?;
        let inner = WITH_TOWERS.iter().find(|(outer, _)| *outer == model_type);
        let (config, model_type) = match inner.zip(whole.object("text_config")?) {
            Some((&(_, usual), config)) => (config, config.get("model_type")?.unwrap_or(usual)),
            None => (whole, model_type),
        };
        let architecture = Architecture::from_name(file, model_type)?;
        refuse_quantization(whole)?;
        refuse_other_heads(whole)?;
        refuse_variants(config, architecture)?;

        let width: usize = config.require("hidden_size")?;
        let heads: usize = match config.value("num_attention_heads") {
            // An inner config leaves out what equals the default.
            None if inner.is_some() && architecture == Architecture::Llama => 32,
            _ => config.require("num_attention_heads")?,
        };
        let head_dim = config.get("head_dim")?.unwrap_or(match architecture {
            Architecture::Qwen3 => 128,
            Architecture::Qwen3_5 | Architecture::Gemma4 => 256,
            _ => width / heads.max(1),
        });
        let context = config.get("max_position_embeddings")?.unwrap_or(match architecture {
            Architecture::Llama => 2048,
            Architecture::Mistral | Architecture::Gemma4 => 131_072,
            Architecture::Qwen2 | Architecture::Qwen3 | Architecture::Qwen3_5 => 32_768,
        });
        let tied = whole.get("tie_word_embeddings")?.or(config.get("tie_word_embeddings")?);
        let mut decoder = Self {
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
            rope: rope(config, architecture, head_dim, context as f64)?,
            biases: biases(config, architecture)?,
            tied_embeddings: tied.unwrap_or(architecture == Architecture::Gemma4),
            extras: Extras::None,
        };
        match architecture {
            Architecture::Qwen3_5 => qwen3_5::add_json(&mut decoder, config)?,
            Architecture::Gemma4 => gemma4::add_json(&mut decoder, config)?,
            _ => {}
        }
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

fn refuse_other_heads(config: Fields) -> Result<()> {
    let classes: Vec<&str> = config.get("architectures")?.unwrap_or_default();
    let has_other_head = |class: &&str| {
        class
            .split_once("For")
            .is_some_and(|(_, head)| !["CausalLM", "ConditionalGeneration"].contains(&head))
    };
    if let Some(class) = classes.into_iter().find(has_other_head) {
        return Err(unsupported(config.file(), format!("the class {class}"), "that generates text"));
    }
    Ok(())
}

/// Settings that share a supported `model_type` and compute something else.
fn refuse_variants(config: Fields, architecture: Architecture) -> Result<()> {
    let (key, known, instead): (_, &[&str], _) = match architecture {
        Architecture::Gemma4 => ("hidden_activation", &["gelu_pytorch_tanh"], "with gelu_pytorch_tanh"),
        _ => ("hidden_act", &["silu", "swish"], "with SiLU"),
    };
    if let Some(other) = config.get::<&str>(key)?.filter(|name| !known.contains(name)) {
        return Err(unsupported(config.file(), format!("the activation {other:?}"), instead));
    }
    if config.get("is_causal")? == Some(false)
        || config.value("use_bidirectional_attention").is_some_and(|kind| *kind != false)
    {
        let instead = "whose tokens see only earlier ones, such as Qwen3 or Gemma 4 E4B";
        return Err(unsupported(config.file(), "attention in both directions", instead));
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
        Architecture::Qwen3_5 if attention => {
            return Err(unsupported(config.file(), "attention_bias", "without it"));
        }
        Architecture::Qwen3 | Architecture::Qwen3_5 | Architecture::Gemma4 => {
            Biases { qkv: attention, attention_output: attention, mlp: false }
        }
    })
}

fn layers(config: Fields, architecture: Architecture) -> Result<Vec<LayerConfig>> {
    let count =
        check_size(config.file(), "number of layers", config.require("num_hidden_layers")?, MAX_LAYERS)?;
    let first_sliding = match architecture {
        // Their own readers tell the layers apart.
        Architecture::Qwen3_5 | Architecture::Gemma4 => return Ok(vec![LayerConfig { window: None }; count]),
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
    let Some(kinds) = layer_types(config, count)? else {
        let slides = |index: usize| first_sliding.is_some_and(|first| index >= first);
        return Ok((0..count)
            .map(|index| LayerConfig { window: window.filter(|_| slides(index)) })
            .collect());
    };
    let layer = |kind: &str| match kind {
        "full_attention" => Ok(LayerConfig { window: None }),
        "sliding_attention" if window.is_some() => Ok(LayerConfig { window }),
        "sliding_attention" => Err(config.wrong("layer_types", "it has sliding layers, but no window is on")),
        _ => Err(unsupported(config.file(), format!("layers of {kind:?}"), "with full or sliding attention")),
    };
    kinds.into_iter().map(layer).collect()
}

fn layer_types(config: Fields<'_>, count: usize) -> Result<Option<Vec<&str>>> {
    match config.get::<Vec<&str>>("layer_types")? {
        Some(kinds) if kinds.len() != count => {
            Err(config.wrong("layer_types", format!("it lists {} layers of {count}", kinds.len())))
        }
        kinds => Ok(kinds),
    }
}

/// Which layers are of `kind`, where the others have full attention: by default every `interval`th.
pub(super) fn layers_of_kind(config: Fields, kind: &str, count: usize, interval: usize) -> Result<Vec<bool>> {
    let Some(kinds) = layer_types(config, count)? else {
        return Ok((1..=count).map(|number| !number.is_multiple_of(interval)).collect());
    };
    match kinds.iter().find(|other| ![kind, "full_attention"].contains(other)) {
        Some(other) => Err(unsupported(
            config.file(),
            format!("layers of {other:?}"),
            &format!("with full_attention and {kind}"),
        )),
        None => Ok(kinds.into_iter().map(|other| other == kind).collect()),
    }
}

/// Someone who adds `rope_scaling` to a newer config means it, so it comes first.
fn rope_places(config: Fields<'_>) -> Result<[Option<Fields<'_>>; 3]> {
    Ok([config.object("rope_scaling")?, config.object("rope_parameters")?, Some(config)])
}

pub(super) fn rope_setting<'a, T: Deserialize<'a>>(config: Fields<'a>, key: &str) -> Result<Option<T>> {
    rope_places(config)?.iter().flatten().find_map(|place| place.get(key).transpose()).transpose()
}

fn rope(config: Fields, architecture: Architecture, head_dim: usize, context: f64) -> Result<RopeConfig> {
    let anywhere = |key: &str| rope_setting::<f64>(config, key);
    let dims = match (architecture, anywhere("partial_rotary_factor")?) {
        (Architecture::Qwen3_5, share) => (head_dim as f64 * share.unwrap_or(0.25)) as usize,
        (Architecture::Gemma4, _) | (_, None | Some(1.0)) => head_dim,
        _ => return Err(unsupported(config.file(), "a partial_rotary_factor", "that rotates whole heads")),
    };
    // Gemma 4 has settings for each kind of layer, which its own reader takes.
    let places = if architecture == Architecture::Gemma4 { [None; 3] } else { rope_places(config)? };
    let (scaling, attention_factor) = match places[..2].iter().flatten().find(|place| !place.is_empty()) {
        Some(&settings) => {
            let original_context = anywhere("original_max_position_embeddings")?.unwrap_or(context);
            scaling(settings, original_context, context)?
        }
        None => (RopeScaling::None, 1.0),
    };
    let theta = anywhere("rope_theta")?.unwrap_or(ROPE_THETA);
    Ok(RopeConfig { theta, dims, pairs: RopePairs::Halves, scaling, attention_factor })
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
