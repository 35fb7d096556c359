//! Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 with experts, but for the order of its linear layers' rows.

use pewter_formats::MlxLayout;

use super::qwen3_5::{self, Qwen3_5};
use super::qwen3_moe::expect_experts_in_every_layer;
use crate::nn::{GgufConfig, JsonConfig, Mixture};
use crate::{Architecture, Exceptions, Model, Result};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["qwen3_next"],
    gguf_names: &["qwen3next"],
    from_json,
    from_gguf,
    towers: &[],
    exceptions: Exceptions {
        mlx_layout: Some(MlxLayout {
            mark: "model.layers.0.mlp.switch_mlp.up_proj.weight",
            prefixes: &[],
            plus_one: qwen3_5::NORMS,
        }),
        ..qwen3_5::ARCHITECTURE.exceptions
    },
    ..qwen3_5::ARCHITECTURE
};

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    expect_experts_in_every_layer(json)?;
    let experts = Mixture {
        renormalize: json.get_or("norm_topk_prob", true)?,
        shared_width: Some(json.get_or("shared_expert_intermediate_size", 512)?),
        weighs_shared: true,
        ..Mixture::from_json(json, [512, 10], json.get_or("moe_intermediate_size", 512)?)?
    };
    Ok(Box::new(qwen3_5::from_json(json, Some(experts))?))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    let shared_width = Some(gguf.require("expert_shared_feed_forward_length")?);
    let model = qwen3_5::from_gguf(
        gguf,
        Some(Mixture { shared_width, weighs_shared: true, ..Mixture::from_gguf(gguf)? }),
    )?;
    Ok(Box::new(Qwen3_5 { tiled_heads: false, ..model }))
}
