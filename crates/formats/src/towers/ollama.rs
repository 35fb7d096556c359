//! The towers that Ollama's converter puts into a model's own GGUF file, presented as an mmproj file has them.

use crate::Result;
use crate::gguf::{Gguf, Metadata, Value};

/// How a name starts in Ollama's file, and in an mmproj file. The first that fits applies.
const OUTSIDE_LAYERS: [(&str, &str); 7] = [
    ("v.patch_embed.", "v.patch_embd."),
    ("v.pos_embed.", "v.position_embd."),
    ("v.merger.norm.", "v.post_ln."),
    ("v.merger.linear_fc1.", "mm.0."),
    ("v.merger.linear_fc2.", "mm.2."),
    ("a.pre_encode.out.", "a.input_projection."),
    ("mm.a.fc.", "a.pre_encode.out."),
];

const IN_VISION_LAYER: [(&str, &str); 4] = [
    ("norm1.", "ln1."),
    ("norm2.", "ln2."),
    ("mlp.linear_fc1.", "ffn_up."),
    ("mlp.linear_fc2.", "ffn_down."),
];

const IN_AUDIO_LAYER: [(&str, &str); 4] = [
    ("ln1.", "attn_pre_norm."),
    ("ln2.", "attn_post_norm."),
    ("layer_pre_norm.", "ln2."),
    ("linear_pos.", "attn_k_rel."),
];

/// `None` if `model` holds no tower.
pub(super) fn towers(model: &Gguf) -> Result<Option<Gguf>> {
    let (metadata, architecture) = (model.metadata(), model.metadata().require("general.architecture")?);
    let mut tensors = model.tensors.renamed_view(in_mmproj);
    let holds = |tower: &str| tensors.entries().any(|entry| entry.name.starts_with(tower));
    let (sees, hears) = (holds("v."), holds("a."));
    if !matches!(architecture, "qwen35" | "gemma4") || !(sees || hears) {
        return Ok(None);
    }
    let size = |size: usize| Value::Integer(size as i128);
    let rows = |name: &str| tensors.entry(name).and_then(|entry| entry.dims.first().copied()).unwrap_or(0);
    let (projector, mean, deviation) = match architecture {
        "qwen35" => ("qwen3vl_merger", 0.5, 0.5),
        _ => ("gemma4v", 0.0, 1.0),
    };
    let width = size(metadata.require(&format!("{architecture}.embedding_length"))?);
    // What Ollama's converter leaves out. The file's own keys come later, and so prevail.
    let implied = [
        ("has_vision_encoder", Value::Bool(sees)),
        ("has_audio_encoder", Value::Bool(hears)),
        ("vision.projector_type", Value::String(projector.into())),
        ("audio.projector_type", Value::String("gemma4a".into())),
        ("vision.projection_dim", width),
        ("vision.feed_forward_length", size(rows("v.blk.0.ffn_up.weight"))),
        ("vision.attention.layer_norm_epsilon", Value::Float(1e-6)),
        ("vision.image_mean", Value::Floats(vec![mean; 3])),
        ("vision.image_std", Value::Floats(vec![deviation; 3])),
    ];
    let stated = metadata.iter().filter_map(|(key, value)| {
        let key = match key.strip_prefix(architecture)?.strip_prefix('.')? {
            "vision.shortest_edge" => "vision.image_min_pixels",
            "vision.longest_edge" => "vision.image_max_pixels",
            key if key.starts_with("vision.") || key.starts_with("audio.") => key,
            _ => return None,
        };
        Some((key, value.clone()))
    });
    let keys = implied.into_iter().chain(stated).map(|(key, value)| (format!("clip.{key}"), value));
    let metadata = Metadata::new(metadata.file(), keys);

    // GGUF has four dimensions at most, so the outputs and the channels of Qwen3.5's convolution share one.
    if let Some(kernel) = tensors.weight("v.patch_embd.weight")?.filter(|_| architecture == "qwen35")
        && let &[packed, frames, height, width] = kernel.dims()
    {
        tensors.put("v.patch_embd.weight", &kernel.reshaped(&[packed / 3, 3, frames, height, width])?)?;
    }
    Ok(Some(Gguf::from_parts(metadata, tensors)))
}

/// `None` for a tensor of the language model.
fn in_mmproj(name: &str) -> Option<String> {
    let translate = |table: &[(&str, &str)], name: &str| {
        let renamed =
            table.iter().find_map(|(own, usual)| Some(format!("{usual}{}", name.strip_prefix(own)?)));
        renamed.unwrap_or_else(|| name.into())
    };
    match Vec::from_iter(name.splitn(4, '.'))[..] {
        ["v", "blk", layer, rest] => Some(format!("v.blk.{layer}.{}", translate(&IN_VISION_LAYER, rest))),
        ["a", "blk", layer, rest] => Some(format!("a.blk.{layer}.{}", translate(&IN_AUDIO_LAYER, rest))),
        ["v" | "a" | "mm", ..] => Some(translate(&OUTSIDE_LAYERS, name)),
        _ => None,
    }
}
