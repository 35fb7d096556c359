//! SmolLM3: Llama with no RoPE in every fourth layer.

use pewter_graph::RopePairs::{Adjacent, Halves};
use pewter_graph::Tensor;

use crate::nn::{AttentionMode, Decoder, Defaults, GgufConfig, JsonConfig, Recorder, all_but_every};
use crate::{Architecture, Error, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["smollm3"],
    gguf_names: &["smollm3"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Adjacent },
    from_json,
    from_gguf,
    towers: &[],
    exceptions: Exceptions::NONE,
};

const DEFAULTS: Defaults =
    Defaults { heads: 16, context: 32_768, rope_theta: 2e6, tied_embeddings: true, ..Defaults::LLAMA };
/// For files that list no layers, as older GGUFs do not.
const NO_ROPE_INTERVAL: usize = 4;

#[derive(Debug)]
struct SmolLm3 {
    decoder: Decoder,
    /// Which layers have RoPE.
    rotates: Vec<bool>,
}

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    json.expect("use_sliding_window", false)?;
    let decoder = json.decoder(&DEFAULTS, json.biases()?, None)?;
    let rotates = match json.get::<Vec<u8>>("no_rope_layers")? {
        // Despite the key's name, 1 marks a layer that has RoPE.
        Some(flags) => flags.into_iter().map(|flag| flag != 0).collect(),
        None => {
            all_but_every(json.get_or("no_rope_layer_interval", NO_ROPE_INTERVAL)?, decoder.config.layers)
        }
    };
    Ok(Box::new(SmolLm3 { decoder, rotates }))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    let decoder = gguf.decoder()?;
    let listed = gguf.get("attention.rope_pattern")?.map(<[bool]>::to_vec);
    let rotates = listed.unwrap_or_else(|| all_but_every(NO_ROPE_INTERVAL, decoder.config.layers));
    Ok(Box::new(SmolLm3 { decoder, rotates }))
}

impl Model for SmolLm3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        if self.rotates.len() < self.decoder.config.layers {
            return Err(Error::damaged(file, "it says for too few layers whether they have RoPE"));
        }
        Ok(())
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let rope = self.decoder.rope.load(&g.weights)?;
        g.stack("layers", self.decoder.config.layers, x, |g, index, x| {
            let mode = AttentionMode::Cached(self.rotates[index].then_some(&rope));
            self.decoder.layer(g, mode, index, x)
        })
    }
}
