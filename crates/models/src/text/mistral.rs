//! Mistral: Llama without biases, and with a sliding window in every layer.

use pewter_graph::RopePairs::{Adjacent, Halves};

use crate::nn::{Biases, Defaults, JsonConfig};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["mistral"],
    // llama.cpp's converter writes `llama`.
    gguf_names: &["mistral"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Adjacent },
    from_json,
    from_gguf: |gguf| Ok(Box::new(gguf.decoder()?)),
    towers: &[],
    exceptions: Exceptions::NONE,
};

const DEFAULTS: Defaults = Defaults { context: 131_072, ..Defaults::LLAMA };

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    Ok(Box::new(json.decoder(&DEFAULTS, Biases::NONE, Some(0))?))
}
