//! Models name tensors as transformers does, without its leading `model.`; this finds them in a file.

use crate::Architecture;

/// Names in a model and in a GGUF.
type Table = &'static [(&'static str, &'static str)];

const GLOBAL: Table = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    // Only GGUF has it: what each RoPE frequency is divided by.
    ("rope_divisors", "rope_freqs"),
];

/// Under `layers.N` in a model and under `blk.N` in a GGUF.
const IN_LAYER: Table = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

const LLAMA_LAYER: Table = &[("post_attention_layernorm", "ffn_norm")];

const QWEN3_5_LAYER: Table = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    // Ollama's name for it.
    ("linear_attn.dt", "ssm_dt"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    // Only GGUF has these: `-exp(A_log)`, and in its newer layout two pairs of projections as one.
    ("linear_attn.rate", "ssm_a"),
    ("linear_attn.in_proj_qkv_z", "attn_qkv_gate"),
    ("linear_attn.in_proj_b_a", "ssm_beta_alpha"),
];

const GEMMA4_GLOBAL: Table = &[
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
];

const GEMMA4_LAYER: Table = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
];

/// What comes before a decoder's tensors: alone, or beside towers.
pub(crate) const PREFIXES: [&str; 4] = ["model.", "", "model.language_model.", "model.text_model."];

/// The parts of a folder that are not its decoder: towers, and Qwen3.5's draft head.
const OTHER_PARTS: [&str; 8] = [
    "audio_tower",
    "connector",
    "embed_audio",
    "embed_vision",
    "mtp",
    "vision_model",
    "vision_tower",
    "visual",
];

/// The same in a GGUF file that Ollama wrote.
const OTHER_PARTS_IN_GGUF: [&str; 5] = ["v.", "a.", "mm.", "mtp.", "model.vision_tower."];

#[derive(Debug, Clone, Copy)]
pub(crate) enum Naming {
    /// Blocks past `layers` are a draft head.
    Gguf {
        architecture: Architecture,
        layers: usize,
    },
    /// `prefix` comes before everything but the output head.
    Transformers {
        architecture: Architecture,
        prefix: &'static str,
    },
    By(fn(&str) -> String),
}

impl crate::Naming for Naming {
    fn name_in_file(&self, name: &str) -> String {
        match *self {
            Self::Gguf { architecture, .. } => {
                gguf_name(architecture, name).unwrap_or_else(|| name.to_owned())
            }
            Self::Transformers { .. } if name.starts_with("lm_head.") => name.to_owned(),
            Self::Transformers { prefix, .. } => format!("{prefix}{name}"),
            Self::By(rename) => rename(name),
        }
    }

    /// Whether the decoder is right without a tensor: another part's, or a table that is computed anew.
    fn is_redundant(&self, name_in_file: &str) -> bool {
        match *self {
            Self::Gguf { architecture, layers } => {
                let number = split_layer(name_in_file, "blk.").and_then(|(layer, _)| layer.parse().ok());
                let is_other_part = OTHER_PARTS_IN_GGUF.iter().any(|part| name_in_file.starts_with(part));
                match architecture {
                    Architecture::Qwen3_5 => is_other_part || number.is_some_and(|at: usize| at >= layers),
                    Architecture::Gemma4 => is_other_part,
                    // Early converters copied `rotary_emb.inv_freq`.
                    _ => name_in_file.trim_end_matches(".weight").ends_with(".attn_rot_embd"),
                }
            }
            Self::Transformers { .. } => {
                let part = name_in_file.strip_prefix("model.").unwrap_or(name_in_file).split('.').next();
                name_in_file.ends_with(".rotary_emb.inv_freq")
                    || part.is_some_and(|part| OTHER_PARTS.contains(&part))
            }
            Self::By(_) => false,
        }
    }

    /// Whether a tensor is a norm's weight less one, where models take the weight itself.
    fn is_less_one(&self, name_in_file: &str) -> bool {
        matches!(self, Self::Transformers { architecture: Architecture::Qwen3_5, .. })
            && name_in_file.ends_with("norm.weight")
            && !name_in_file.ends_with("linear_attn.norm.weight")
    }
}

/// Whether a model of this architecture could ask for the tensor.
pub(crate) fn is_known_in_gguf(architecture: Architecture, name: &str) -> bool {
    let (in_layer, name) = split_layer(name, "blk.").map_or((false, name), |(_, name)| (true, name));
    names(architecture, in_layer).any(|(_, known)| part_of(name, known).is_some())
}

fn gguf_name(architecture: Architecture, name: &str) -> Option<String> {
    let translate = |in_layer: bool, name: &str| {
        names(architecture, in_layer)
            .find_map(|(known, translated)| Some(format!("{translated}{}", part_of(name, known)?)))
    };
    match split_layer(name, "layers.") {
        Some((layer, name)) => Some(format!("blk.{layer}.{}", translate(true, name)?)),
        None => translate(false, name),
    }
}

fn names(architecture: Architecture, in_layer: bool) -> impl Iterator<Item = (&'static str, &'static str)> {
    let tables: [Table; 2] = match (architecture, in_layer) {
        (Architecture::Gemma4, true) => [IN_LAYER, GEMMA4_LAYER],
        (Architecture::Gemma4, false) => [GLOBAL, GEMMA4_GLOBAL],
        (Architecture::Qwen3_5, true) => [IN_LAYER, QWEN3_5_LAYER],
        (_, true) => [IN_LAYER, LLAMA_LAYER],
        (_, false) => [GLOBAL, &[]],
    };
    tables.into_iter().flatten().copied()
}

/// What follows `module` in the name of one of its tensors.
fn part_of<'a>(name: &'a str, module: &str) -> Option<&'a str> {
    name.strip_prefix(module).filter(|part| ["", ".weight", ".bias"].contains(part))
}

fn split_layer<'a>(name: &'a str, prefix: &str) -> Option<(&'a str, &'a str)> {
    name.strip_prefix(prefix)?.split_once('.')
}
