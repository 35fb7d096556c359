//! A vision tower's tensors, whichever converter renamed, reordered or split them.

use pewter_graph::Weight;

use super::{TowerFiles, VisionConfig, VisionFamily, mmproj_name};
use crate::{Result, Weights};

/// How a name starts in a published model, and in an mmproj file.
const OUTSIDE_LAYERS: [(&str, &str); 14] = [
    ("visual.patch_embed.proj.", "v.patch_embd."),
    ("visual.pos_embed.", "v.position_embd."),
    ("visual.merger.norm.", "v.post_ln."),
    ("visual.merger.linear_fc1.", "mm.0."),
    ("visual.merger.linear_fc2.", "mm.2."),
    ("vision_tower.patch_embedder.input_proj.", "v.patch_embd."),
    ("vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"),
    ("vision_tower.std_bias", "v.std_bias"),
    ("vision_tower.std_scale", "v.std_scale"),
    ("embed_vision.embedding_projection.", "mm.input_projection."),
    ("vision_model.embeddings.patch_embedding.", "v.patch_embd."),
    ("vision_model.embeddings.position_embedding.", "v.position_embd."),
    ("vision_model.post_layernorm.", "v.post_ln."),
    ("connector.modality_projection.proj.", "mm.model.fc."),
];

const LAYERS: [&str; 3] = ["visual.blocks.", "vision_tower.encoder.layers.", "vision_model.encoder.layers."];

/// The same, within a layer.
const IN_LAYER: [(&str, &str); 24] = [
    ("norm1.", "ln1."),
    ("norm2.", "ln2."),
    ("attn.qkv.", "attn_qkv."),
    ("attn.proj.", "attn_out."),
    ("mlp.linear_fc1.", "ffn_up."),
    ("mlp.linear_fc2.", "ffn_down."),
    ("input_layernorm.", "ln1."),
    ("post_attention_layernorm.", "attn_post_norm."),
    ("pre_feedforward_layernorm.", "ln2."),
    ("post_feedforward_layernorm.", "ffn_post_norm."),
    ("self_attn.q_proj.", "attn_q."),
    ("self_attn.k_proj.", "attn_k."),
    ("self_attn.v_proj.", "attn_v."),
    ("self_attn.o_proj.", "attn_out."),
    ("self_attn.q_norm.", "attn_q_norm."),
    ("self_attn.k_norm.", "attn_k_norm."),
    ("mlp.gate_proj.", "ffn_gate."),
    ("mlp.up_proj.", "ffn_up."),
    ("mlp.down_proj.", "ffn_down."),
    ("layer_norm1.", "ln1."),
    ("layer_norm2.", "ln2."),
    ("self_attn.out_proj.", "attn_out."),
    ("mlp.fc1.", "ffn_up."),
    ("mlp.fc2.", "ffn_down."),
];

fn in_mmproj(name: &str) -> String {
    mmproj_name(name, "v", &LAYERS, &IN_LAYER, &OUTSIDE_LAYERS)
}

/// The converter once gave each of a layer's two feed-forward matrices the other's name, and SmolVLM's
/// published files are from then.
fn in_early_mmproj(name: &str) -> String {
    let name = in_mmproj(name);
    if name.contains("ffn_up") {
        name.replace("ffn_up", "ffn_down")
    } else {
        name.replace("ffn_down", "ffn_up")
    }
}

impl TowerFiles {
    pub(super) fn check_vision_names(&self, layers: usize) -> Result<()> {
        self.refuse_unknown("v", layers, &IN_LAYER, &OUTSIDE_LAYERS)
    }

    pub fn vision_weights(&self, config: &VisionConfig) -> Weights<'_> {
        let down = self.0.tensors().entries().find(|entry| entry.name == "v.blk.0.ffn_down.weight");
        let widens = down.is_some_and(|down| down.dims.first().is_some_and(|&rows| rows > config.width));
        self.weights(if widens { in_early_mmproj } else { in_mmproj })
    }

    /// The weight of the layer `name`, which embeds patches, as a matrix for patches of RGB pixels in rows. The
    /// frames of a convolution over time all see the same picture, so they are summed.
    pub fn patch_weight(&self, config: &VisionConfig, name: &str) -> Result<Weight> {
        let (weights, &VisionConfig { width, patch, .. }) = (self.vision_weights(config).scope(name), config);
        let (area, is_mmproj) = (patch * patch, self.metadata().is_some());
        let (parts, frames) = match config.family {
            VisionFamily::Gemma4 { .. } if !is_mmproj => return weights.get("weight", &[width, 3 * area]),
            VisionFamily::Qwen3_5 { .. } if self.0.tensors().contains("v.patch_embd.weight.1") => {
                (&["weight", "weight.1"][..], None)
            }
            VisionFamily::Qwen3_5 { frames, .. } => (&["weight"][..], Some(frames)),
            _ => (&["weight"][..], None),
        };
        let window = Vec::from_iter(frames.into_iter().chain([patch, patch]));
        let len: usize = window.iter().product();
        let mut matrix = Vec::new();
        for part in parts {
            // PyTorch has the channels before the window, and MLX after it.
            let (weight, [channel_step, pixel_step]) = match weights
                .get(part, &[&[width, 3], &window[..]].concat())
            {
                Ok(weight) => (weight, [len, 1]),
                Err(error) => {
                    (weights.get(part, &[&[width], &window[..], &[3]].concat()).map_err(|_| error)?, [1, 3])
                }
            };
            matrix.resize(width * area * 3, 0.0);
            for (row, stored) in matrix.chunks_mut(area * 3).zip(weight.to_f32()?.chunks(len * 3)) {
                for (pixel, channel) in (0..len).flat_map(|pixel| [0, 1, 2].map(|channel| (pixel, channel))) {
                    row[pixel % area * 3 + channel] += stored[pixel * pixel_step + channel * channel_step];
                }
            }
        }
        Ok(Weight::from_f32(name, &[width, area * 3], &matrix)?)
    }
}
