//! Qwen3-VL with experts.

use pewter_formats::Tensors;
use pewter_graph::blocks::transposed;

use super::qwen3_moe::expect_experts_in_every_layer;
use super::qwen3_vl;
use crate::nn::{Defaults, JsonConfig, Mixture};
use crate::{Architecture, Exceptions, Model, Result};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["qwen3_vl_moe", "qwen3_vl_moe_text"],
    gguf_names: &["qwen3vlmoe"],
    from_json,
    from_gguf: |gguf| qwen3_vl::from_gguf(gguf, Some(Mixture::from_gguf(gguf)?)),
    exceptions: Exceptions { rearrange, ..qwen3_vl::ARCHITECTURE.exceptions },
    ..qwen3_vl::ARCHITECTURE
};

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    expect_experts_in_every_layer(json)?;
    let experts = Mixture::from_json(json, [60, 4], json.get_or("moe_intermediate_size", 1408)?)?;
    qwen3_vl::from_json(json, &Defaults { head_dim: None, ..qwen3_vl::DEFAULTS }, Some(experts))
}

/// As published, an expert's matrices have a row for each input. transformers now saves them the usual way.
fn rearrange(_: &str, tensors: &mut Tensors) -> Result<()> {
    let modules = tensors.names().filter_map(|name| name.strip_suffix(".gate_up_proj"));
    for module in Vec::from_iter(modules.map(str::to_owned)) {
        let names = ["gate_up_proj", "down_proj"].map(|name| format!("{module}.{name}"));
        let Some((both, down)) = tensors.weight(&names[0])?.zip(tensors.weight(&names[1])?) else { continue };
        if matches!(*down.dims(), [count, inner, outer] if both.dims() == [count, outer, 2 * inner]) {
            tensors.put(&names[0], &transposed(&both)?)?;
            tensors.put(&names[1], &transposed(&down)?)?;
        }
    }
    Ok(())
}
