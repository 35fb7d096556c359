//! Qwen2 and Qwen2.5: Llama with biases on q, k and v.

use pewter_graph::RopePairs::Halves;

use crate::nn::{Biases, Defaults, JsonConfig};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["qwen2"],
    gguf_names: &["qwen2"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json,
    from_gguf: |gguf| Ok(Box::new(gguf.decoder()?)),
    towers: &[],
    exceptions: Exceptions::NONE,
};

const DEFAULTS: Defaults = Defaults { context: 32_768, ..Defaults::LLAMA };

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    let biases = Biases { qkv: true, ..Biases::NONE };
    Ok(Box::new(json.decoder(&DEFAULTS, biases, first_sliding_layer(json)?)?))
}

/// Published configs name a window and switch it off.
pub(super) fn first_sliding_layer(json: &JsonConfig) -> Result<Option<usize>> {
    json.flag("use_sliding_window")?.then(|| json.get_or("max_window_layers", 28)).transpose()
}
