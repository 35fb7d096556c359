//! Llama 2 and 3, and the models that keep their form, such as TinyLlama and SmolLM2.

use pewter_graph::RopePairs::{Adjacent, Halves};

use crate::nn::{Decoder, Defaults, GgufConfig, JsonConfig};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["llama"],
    gguf_names: &["llama"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Adjacent },
    from_json,
    from_gguf: |gguf| Ok(Box::new(from_gguf(gguf)?)),
    towers: &[],
    exceptions: Exceptions::NONE,
};

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    Ok(Box::new(json.decoder(&Defaults::LLAMA, json.biases()?, None)?))
}

pub(super) fn from_gguf(gguf: &GgufConfig) -> Result<Decoder> {
    let mut decoder = gguf.decoder()?;
    // Converters, Ollama's among them, have derived this from the width although the heads have their own size.
    if decoder.rope.dims == decoder.config.width / decoder.config.heads.max(1) {
        decoder.rope.dims = decoder.config.head_dim;
    }
    Ok(decoder)
}
