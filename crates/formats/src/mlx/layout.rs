//! What MLX changes in a model with towers, quantised or not. It leaves other models as they are.

use super::Stored;
use crate::tensors::Tensors;
use crate::{ElementType, Result, TensorEntry};

struct Layout {
    model_types: &'static [&'static str],
    /// A tensor that has this name only in MLX.
    mark: &'static str,
    /// The start of a name in MLX and in transformers. The first that fits applies.
    prefixes: &'static [(&'static str, &'static str)],
    /// The ends of the names of [`Stored::PlusOne`].
    plus_one: &'static [&'static str],
}

const HEAD: (&str, &str) = ("language_model.lm_head.", "lm_head.");
const DECODER: (&str, &str) = ("language_model.model.", "model.language_model.");
const TOWERS: (&str, &str) = ("", "model.");

const LAYOUTS: [Layout; 3] = [
    Layout {
        model_types: &["qwen3_5"],
        mark: "language_model.model.embed_tokens.weight",
        prefixes: &[HEAD, DECODER, ("vision_tower.", "model.visual.")],
        plus_one: &[
            ".input_layernorm.weight",
            ".post_attention_layernorm.weight",
            ".q_norm.weight",
            ".k_norm.weight",
            "model.norm.weight",
        ],
    },
    Layout {
        model_types: &["gemma4"],
        mark: "language_model.model.embed_tokens.weight",
        prefixes: &[HEAD, DECODER, TOWERS],
        plus_one: &[],
    },
    Layout {
        model_types: &["idefics3", "smolvlm"],
        mark: "language_model.embed_tokens.weight",
        prefixes: &[HEAD, ("language_model.", "model.text_model."), TOWERS],
        plus_one: &[],
    },
];

/// `model` is for errors.
pub(super) fn restore(model: &str, model_type: &str, tensors: &mut Tensors) -> Result<()> {
    let fits = |layout: &&Layout| layout.model_types.contains(&model_type) && tensors.contains(layout.mark);
    let Some(layout) = LAYOUTS.iter().find(fits) else { return Ok(()) };
    // A file may have MLX's names and transformers' values. MLX too tells by the depthwise kernels.
    let is_unchanged =
        |entry: &TensorEntry| entry.name.ends_with("conv1d.weight") && entry.dims.last() != Some(&1);
    if !tensors.entries().any(is_unchanged) {
        layout.restore_values(tensors);
    }
    tensors.rename(model, |name| {
        let renamed = |(mlx, original): &(&str, &str)| Some(format!("{original}{}", name.strip_prefix(mlx)?));
        layout.prefixes.iter().find_map(renamed).unwrap_or_else(|| name.to_owned())
    })
}

impl Layout {
    fn restore_values(&self, tensors: &mut Tensors) {
        let is_kernel =
            |entry: &TensorEntry| entry.dims.len() > 2 && !matches!(entry.element, ElementType::Other(_));
        let is_plus_one = |entry: &TensorEntry| self.plus_one.iter().any(|end| entry.name.ends_with(end));
        let changed = tensors.entries().filter(|entry| entry.name.ends_with(".weight"));
        for mut entry in
            Vec::from_iter(changed.filter(|entry| is_kernel(entry) || is_plus_one(entry)).cloned())
        {
            // One of a type that cannot be used is refused when it is asked for.
            let Ok(Some(weight)) = tensors.weight(&entry.name) else { continue };
            let stored = if is_kernel(&entry) {
                entry.dims[1..].rotate_right(1);
                Stored::ChannelsLast(weight)
            } else {
                Stored::PlusOne(weight)
            };
            tensors.replace(entry, stored);
        }
    }
}
