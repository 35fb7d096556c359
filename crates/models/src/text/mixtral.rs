//! Mixtral: Mistral with experts.

use pewter_graph::RopePairs::{Adjacent, Halves};

use crate::nn::{Biases, Decoder, Defaults, JsonConfig, Mixture};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["mixtral"],
    gguf_names: &["llama"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Adjacent },
    from_json,
    from_gguf: |gguf| Ok(Box::new(Decoder { experts: Some(Mixture::from_gguf(gguf)?), ..gguf.decoder()? })),
    towers: &[],
    exceptions: Exceptions {
        folder_in_layer: &[("mlp", "block_sparse_moe")],
        gguf_mark: Some(|metadata| matches!(metadata.get::<usize>("llama.expert_count"), Ok(Some(1..)))),
        ..Exceptions::NONE
    },
};

const DEFAULTS: Defaults = Defaults { context: 131_072, norm_eps: 1e-5, rope_theta: 1e6, ..Defaults::LLAMA };

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    // Unlike Mistral, it has a window only if it names one.
    let decoder = json.decoder(&DEFAULTS, Biases::NONE, json.value("sliding_window").map(|_| 0))?;
    let experts = Mixture::from_json(json, [8, 2], decoder.config.ffn_width)?;
    Ok(Box::new(Decoder { experts: Some(experts), ..decoder }))
}
