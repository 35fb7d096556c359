//! Qwen3.5 and Qwen3.6 with experts, of which one is shared.

use super::qwen3_5;
use crate::nn::{GgufConfig, JsonConfig, Mixture};
use crate::{Architecture, Model, Result};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    gguf_names: &["qwen35moe"],
    from_json,
    from_gguf,
    ..qwen3_5::ARCHITECTURE
};

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    let experts = Mixture::from_json(json, [256, 8], json.require("moe_intermediate_size")?)?;
    let shared_width = Some(json.get_or("shared_expert_intermediate_size", 512)?);
    Ok(Box::new(qwen3_5::from_json(json, Some(Mixture { shared_width, weighs_shared: true, ..experts }))?))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    let shared_width = Some(gguf.require("expert_shared_feed_forward_length")?);
    Ok(Box::new(qwen3_5::from_gguf(
        gguf,
        Some(Mixture { shared_width, weighs_shared: true, ..Mixture::from_gguf(gguf)? }),
    )?))
}
