//! Qwen3 with experts, such as 30B-A3B and Qwen3-Coder.

use pewter_formats::settings::unsupported;
use pewter_graph::RopePairs::Halves;

use crate::nn::{Biases, Decoder, Defaults, GgufConfig, JsonConfig, Mixture};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["qwen3_moe"],
    gguf_names: &["qwen3moe"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json,
    from_gguf,
    towers: &[],
    exceptions: Exceptions::NONE,
};

const DEFAULTS: Defaults = Defaults { context: 32_768, ..Defaults::LLAMA };

pub(super) fn expect_experts_in_every_layer(json: &JsonConfig) -> Result<()> {
    let dense_layers: Vec<usize> = json.get_or("mlp_only_layers", Vec::new())?;
    if !dense_layers.is_empty() || json.get_or("decoder_sparse_step", 1)? != 1 {
        return Err(unsupported(json.file(), "some layers without experts", "whose layers all have them"));
    }
    Ok(())
}

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    expect_experts_in_every_layer(json)?;
    let experts = Mixture::from_json(json, [128, 8], json.get_or("moe_intermediate_size", 768)?)?;
    let experts = Some(Mixture { renormalize: json.flag("norm_topk_prob")?, ..experts });
    let (biases, first_sliding) =
        (Biases { mlp: false, ..json.biases()? }, json.flag("use_sliding_window")?.then_some(0));
    Ok(Box::new(Decoder { qk_norm: true, experts, ..json.decoder(&DEFAULTS, biases, first_sliding)? }))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    Ok(Box::new(Decoder { qk_norm: true, experts: Some(Mixture::from_gguf(gguf)?), ..gguf.decoder()? }))
}
