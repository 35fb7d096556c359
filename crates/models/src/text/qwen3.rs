//! Qwen3: Llama with a norm on each head of q and k.

use pewter_formats::{Checkpoint, Pooling};
use pewter_graph::RopePairs::Halves;

use super::qwen2::first_sliding_layer;
use crate::language::has_head;
use crate::nn::{Biases, Decoder, Defaults, JsonConfig};
use crate::{Architecture, Error, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["qwen3"],
    gguf_names: &["qwen3"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json,
    from_gguf: |gguf| Ok(Box::new(Decoder { qk_norm: true, ..gguf.decoder()? })),
    towers: &[],
    exceptions: Exceptions { pooling, ..Exceptions::NONE },
};

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), context: 32_768, ..Defaults::LLAMA };

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    let biases = Biases { mlp: false, ..json.biases()? };
    Ok(Box::new(Decoder { qk_norm: true, ..json.decoder(&DEFAULTS, biases, first_sliding_layer(json)?)? }))
}

/// MLX's converters drop the head of Qwen3-Embedding, and the folder that names its pooling.
fn pooling(checkpoint: &Checkpoint) -> Result<Option<Pooling>> {
    let stated = checkpoint.pooling();
    let is_lost =
        matches!(stated, Ok(None) | Err(Error::Invalid(_))) && !checkpoint.path().join("1_Pooling").exists();
    let embeds = |json: &serde_json::Value| {
        !has_head(checkpoint) && (json["tie_word_embeddings"] == false || checkpoint.appends_token())
    };
    if is_lost && checkpoint.json().is_some_and(embeds) { Ok(Some(Pooling::LastToken)) } else { stated }
}
