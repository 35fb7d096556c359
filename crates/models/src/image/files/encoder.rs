//! The text encoder, which is a Qwen3.

use serde_json::{Value, json};

use super::Transformer;
use crate::{LanguageModel, text};
use pewter_formats::component::Component;
use pewter_formats::component::Shapes;
use pewter_formats::{Checkpoint, Error, Result};

/// Flux.2 klein reads the hidden states after layers 9, 18 and 27.
const FLUX2_STATES: usize = 3;
const FLUX2_LAYERS: usize = 27;
/// Z-Image reads the state before the last layer.
const Z_IMAGE_LAYERS: usize = 2;
/// Seven projections and four norms.
const TENSORS_IN_LAYER: usize = 11;

/// Opens the encoder that `files` hold, if it fits `transformer`.
pub(super) fn open(mut files: Component, transformer: &Transformer) -> Result<Checkpoint> {
    let (file, path) = (files.name(), files.path.clone());
    let encoder = if path.is_dir() || files.tensors.contains("token_embd.weight") {
        crate::open(&path)?
    } else {
        files.restore()?;
        let config = match files.config.take() {
            Some((_, config)) => config,
            None => inferred_config(&Shapes::of(&file, files.tensors.entries()))?,
        };
        Checkpoint::from_tensors(&path, config, files.tensors)
    };
    check_fit(&file, &LanguageModel::read(&encoder)?, transformer)?;
    Ok(encoder)
}

pub(super) fn check_fit(file: &str, model: &LanguageModel, transformer: &Transformer) -> Result<()> {
    if model.architecture.name() != text::qwen3::ARCHITECTURE.name() {
        return Err(no_qwen3(file));
    }
    let (states, text_width, least_layers) = match transformer {
        Transformer::Flux2(config) => (FLUX2_STATES, config.text_width, FLUX2_LAYERS),
        Transformer::ZImage(config) => (1, config.text_width, Z_IMAGE_LAYERS),
    };
    let (width, layers) = (model.config.width, model.config.layers);
    if states * width == text_width && layers >= least_layers {
        return Ok(());
    }
    let wanted = match text_width / states {
        2560 => "Qwen3-4B",
        4096 => "Qwen3-8B",
        _ => "such a Qwen3",
    };
    Err(Error::Invalid(format!(
        "{file} has {layers} layers of width {width}, but the model needs a text encoder with at least \
         {least_layers} of width {}; name {wanted} with --text-encoder",
        text_width as f64 / states as f64
    )))
}

/// What the tensors do not show is the same in every published Qwen3 that these models use.
pub(super) fn inferred_config(shapes: &Shapes) -> Result<Value> {
    let prefix = if shapes.has("embed_tokens.weight") { "" } else { "model." };
    let (table, layer) = (format!("{prefix}embed_tokens.weight"), format!("{prefix}layers.0."));
    let attention = |module: &str| format!("{layer}self_attn.{module}.weight");
    let in_layer = shapes.names().filter(|name| name.starts_with(&layer)).count();
    // Qwen3-VL has the same layers, with another RoPE base.
    let has_tower = shapes.names().any(|name| name.contains("visual."));
    if !shapes.has(&attention("q_norm")) || in_layer != TENSORS_IN_LAYER || has_tower {
        return Err(no_qwen3(&shapes.file));
    }
    let head_dim = shapes.size(&attention("q_norm"), 0)?;
    Ok(json!({
        "model_type": "qwen3",
        "vocab_size": shapes.size(&table, 0)?,
        "hidden_size": shapes.size(&table, 1)?,
        "intermediate_size": shapes.size(&format!("{layer}mlp.up_proj.weight"), 0)?,
        "num_hidden_layers": shapes.count(&format!("{prefix}layers"))?,
        "num_attention_heads": shapes.parts(&attention("q_proj"), 0, head_dim)?,
        "num_key_value_heads": shapes.parts(&attention("k_proj"), 0, head_dim)?,
        "head_dim": head_dim,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": !shapes.has("lm_head.weight"),
    }))
}

fn no_qwen3(file: &str) -> Error {
    Error::Invalid(format!("{file} is no Qwen3, as the text encoder has to be; name one with --text-encoder"))
}
