//! Granite 3 with experts.

use super::granite;
use crate::nn::{Decoder, Defaults, GgufConfig, JsonConfig, Mixture};
use crate::{Architecture, Exceptions, Model, Result};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["granitemoe"],
    gguf_names: &["granitemoe"],
    from_json,
    from_gguf: |gguf| Ok(Box::new(granite::from_gguf(gguf, experts_in_gguf(gguf)?)?)),
    exceptions: Exceptions {
        folder_in_layer: &[
            ("mlp.gate", "block_sparse_moe.router.layer"),
            ("mlp.gate", "block_sparse_moe.router"),
            ("mlp", "block_sparse_moe"),
        ],
        ..Exceptions::NONE
    },
    ..granite::ARCHITECTURE
};

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    let experts = Some(Mixture::from_json(json, [8, 2], json.require("intermediate_size")?)?);
    Ok(Box::new(granite::from_json(
        json,
        Decoder { experts, ..json.decoder(&Defaults::LLAMA, json.biases()?, None)? },
    )?))
}

pub(super) fn experts_in_gguf(gguf: &GgufConfig) -> Result<Option<Mixture>> {
    let shared_width = gguf.nonzero("expert_shared_feed_forward_length")?;
    gguf.nonzero::<usize>("expert_count")?
        .map(|_| Ok(Mixture { shared_width, ..Mixture::from_gguf(gguf)? }))
        .transpose()
}
