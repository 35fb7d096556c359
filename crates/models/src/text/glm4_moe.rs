//! GLM-4.5, 4.5-Air, 4.6 and 4.7: DeepSeek V3's experts, and plain attention that rotates half of each head.

use pewter_graph::RopePairs::Halves;
use pewter_graph::Scoring;

use crate::nn::{Biases, Decoder, Defaults, GgufConfig, JsonConfig, Mixture};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["glm4_moe"],
    gguf_names: &["glm4moe"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json,
    from_gguf,
    towers: &[],
    exceptions: Exceptions {
        gguf_in_layer: &[("post_attention_layernorm", "post_attention_norm")],
        folder_in_layer: &[("mlp.shared_expert", "mlp.shared_experts")],
        gguf_draft_layers: true,
        ..Exceptions::NONE
    },
};

const DEFAULTS: Defaults =
    Defaults { kv_heads: Some(8), context: 131_072, norm_eps: 1e-5, ..Defaults::LLAMA };

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    let usual =
        Mixture { shared_width: Some(1408), dense_layers: 1, ..Mixture::new(128, 8, 1408).by_sigmoid() };
    Ok(Box::new(Decoder {
        biases: Biases { qkv: json.flag("attention_bias")?, ..Biases::NONE },
        qk_norm: json.flag("use_qk_norm")?,
        experts: Some(Mixture::from_deepseeks_json(json, usual)?),
        ..json.plain_decoder(&DEFAULTS, 0.5)?
    }))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    let experts = Some(Mixture::from_deepseeks_gguf(gguf, Scoring::Sigmoid)?);
    Ok(Box::new(Decoder { qk_norm: gguf.has_tensor("blk.0.attn_q_norm.weight"), experts, ..gguf.decoder()? }))
}
