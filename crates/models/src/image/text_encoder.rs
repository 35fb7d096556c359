//! Qwen3 as the encoder of a prompt: its hidden states, over a sequence that is padded to one length.

use pewter_formats::Checkpoint;
use pewter_formats::component::Component;
use pewter_graph::{Weight, blocks};
use serde_json::{Value, json};

use super::{Denoiser, Family, Pipeline, Recorder, Recording};
use crate::nn::{AttentionMode, Decoder};
use crate::{Error, LanguageModel, Result, TextConfig, text};

pub const MAX_TOKENS: usize = 512;
/// Seven projections and four norms.
const TENSORS_IN_LAYER: usize = 11;

pub struct TextEncoder {
    /// From [`TextEncoder::inputs`] to the chosen hidden states of each of [`MAX_TOKENS`], side by side.
    pub recording: Recording,
    /// The multiplications of one run.
    pub work: f64,
    /// It stays in its file, from which a prompt's few rows are read.
    table: Weight,
}

impl TextEncoder {
    pub fn record(Pipeline { text_encoder: checkpoint, family, .. }: &Pipeline) -> Result<Self> {
        let model = LanguageModel::read(checkpoint)?;
        let TextConfig { layers, width, ffn_width, heads, kv_heads, head_dim, vocabulary, .. } = model.config;
        let (weights, depths) = (model.weights(checkpoint), (family.hidden_states)(layers));
        let depth = depths[depths.len() - 1];
        let sees_all =
            |decoder: &&Decoder| decoder.windows.iter().flatten().all(|&window| window >= MAX_TOKENS);
        let Some(decoder) = model.settings().filter(sees_all) else {
            return Err(Error::Unsupported(format!(
                "{} is not this model's text encoder, which has over {depth} layers of full attention; name \
                 that with --text-encoder",
                checkpoint.path().display()
            )));
        };
        let rope = decoder.rope.load(&weights)?;
        let recording = Recorder::record(&weights, usize::MAX, |g| {
            let (mut x, mask) = (g.argument(&[MAX_TOKENS, width]), g.argument(&[MAX_TOKENS]));
            let angles =
                (0..MAX_TOKENS).flat_map(|at| rope.frequencies.iter().map(move |rate| at as f32 * rate));
            let table = [f32::cos, f32::sin].map(|wave| {
                let values = angles.clone().map(|angle| wave(angle) * rope.scale);
                g.table(&[MAX_TOKENS, 1, rope.frequencies.len()], values)
            });
            let (mode, mut states) = (AttentionMode::Masked { table, pairs: rope.pairs, mask }, Vec::new());
            for index in 0..depth {
                x = decoder.layer(&mut g.scope("layers").scope(index), mode, index, x)?;
                states.extend(depths.contains(&(index + 1)).then_some(x));
                g.next_layer();
            }
            Ok(vec![g.concat(&states, 1)?])
        })?;
        let work = (MAX_TOKENS * depth) as f64
            * (width * (2 * (heads + kv_heads) * head_dim + 3 * ffn_width)) as f64;
        Ok(Self { recording, work, table: weights.get("embed_tokens.weight", &[vocabulary, width])? })
    }

    /// The embeddings of at most [`MAX_TOKENS`] `tokens` and of their padding, and the mask that hides the latter.
    pub fn inputs(&self, tokens: &[u32], padding: u32) -> Result<[Vec<f32>; 2]> {
        let (width, mut stored) = (self.table.columns(), vec![0; self.table.row_bytes()]);
        let mut rows = Vec::with_capacity(MAX_TOKENS * width);
        for (at, &id) in tokens.iter().chain([&padding]).take(MAX_TOKENS).enumerate() {
            self.table.read_rows(id as usize, &mut stored)?;
            rows.resize((at + 1) * width, 0.0);
            blocks::decode(self.table.dtype(), &stored, &mut rows[at * width..]);
        }
        // The padding's row was the last to be decoded.
        while rows.len() < MAX_TOKENS * width {
            rows.extend_from_within(rows.len() - width..);
        }
        Ok([rows, (0..MAX_TOKENS).map(|at| f32::from(at < tokens.len())).collect()])
    }
}

/// Opens the encoder that `files` hold, if it fits the denoiser.
pub(super) fn open(mut files: Component, family: &Family, denoiser: &dyn Denoiser) -> Result<Checkpoint> {
    let (file, path) = (files.name(), files.path.clone());
    let encoder = if path.is_dir() || files.tensors.contains("token_embd.weight") {
        crate::open(&path)?
    } else {
        files.restore()?;
        let config = files.config.take().map_or_else(|| inferred_config(&files), |file| Ok(file.value))?;
        Checkpoint::from_tensors(&path, config, files.tensors)
    };
    check_fit(&file, &LanguageModel::read(&encoder)?, family, denoiser)?;
    Ok(encoder)
}

pub fn check_fit(file: &str, model: &LanguageModel, family: &Family, denoiser: &dyn Denoiser) -> Result<()> {
    if model.architecture.name() != text::qwen3::ARCHITECTURE.name() {
        return Err(no_qwen3(file));
    }
    let (width, layers, text_width) = (model.config.width, model.config.layers, denoiser.sizes().text_width);
    let depths = (family.hidden_states)(layers);
    // The state after the last layer would be a normalised one.
    let (states, least_layers) = (depths.len(), depths[depths.len() - 1] + 1);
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
pub(super) fn inferred_config(shapes: &Component) -> Result<Value> {
    let prefix = if shapes.has("embed_tokens.weight") { "" } else { "model." };
    let (table, layer) = (format!("{prefix}embed_tokens.weight"), format!("{prefix}layers.0."));
    let attention = |module: &str| format!("{layer}self_attn.{module}.weight");
    let in_layer = shapes.tensors.names().filter(|name| name.starts_with(&layer)).count();
    // Qwen3-VL has the same layers, with another RoPE base.
    let has_tower = shapes.tensors.names().any(|name| name.contains("visual."));
    if !shapes.has(&attention("q_norm")) || in_layer != TENSORS_IN_LAYER || has_tower {
        return Err(no_qwen3(&shapes.name()));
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
