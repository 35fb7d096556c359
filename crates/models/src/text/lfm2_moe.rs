//! LFM2 with experts after its first layers.

use pewter_graph::Scoring;

use super::lfm2;
use crate::nn::{GgufConfig, JsonConfig, Mixture};
use crate::{Architecture, Model, Result};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["lfm2_moe"],
    gguf_names: &["lfm2moe"],
    from_json,
    from_gguf,
    ..lfm2::ARCHITECTURE
};

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    let experts = Mixture {
        choice_bias: json.get_or("use_expert_bias", true)?,
        renormalize: json.get_or("norm_topk_prob", true)?,
        scale: json.get_or("routed_scaling_factor", 1.0)?,
        dense_layers: json.get_or("num_dense_layers", 2)?,
        ..Mixture::from_json(json, [32, 4], json.get_or("moe_intermediate_size", 1792)?)?.by_sigmoid()
    };
    lfm2::from_json(json, json.require("intermediate_size")?, Some(experts))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    // The converter does not say so.
    let renormalize = gguf.get_or("expert_weights_norm", true)?;
    lfm2::from_gguf(
        gguf,
        Some(Mixture { renormalize, ..Mixture::from_deepseeks_gguf(gguf, Scoring::Sigmoid)? }),
    )
}
