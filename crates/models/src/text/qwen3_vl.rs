//! Qwen3-VL: Qwen3 with RoPE over three axes, whose first layers each add rows from within the tower (DeepStack).

use pewter_formats::MlxLayout;
use pewter_graph::Tensor;

use super::qwen3_5::{interleaved, sections_in_gguf, sections_in_json};
use crate::nn::{AttentionMode, Biases, Decoder, Defaults, GgufConfig, JsonConfig, Mixture, Recorder};
use crate::{Architecture, Error, Exceptions, Model, Result};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["qwen3_vl", "qwen3_vl_text"],
    gguf_names: &["qwen3vl"],
    from_json: |json| from_json(json, &DEFAULTS, None),
    from_gguf: |gguf| from_gguf(gguf, None),
    exceptions: Exceptions {
        other_parts: &["visual.", "vision_tower."],
        mlx_layout: Some(MlxLayout {
            mark: "language_model.model.embed_tokens.weight",
            prefixes: &[MlxLayout::HEAD, MlxLayout::DECODER, ("vision_tower.", "model.visual.")],
            plus_one: &[],
        }),
        ..Exceptions::NONE
    },
    ..super::qwen3_5::ARCHITECTURE
};

pub(super) const DEFAULTS: Defaults =
    Defaults { head_dim: Some(128), context: 128_000, rope_theta: 5e5, ..Defaults::LLAMA };
const ROPE_SECTIONS: [usize; 3] = [24, 20, 20];

#[derive(Debug)]
struct Qwen3Vl {
    decoder: Decoder,
    rope_sections: [usize; 3],
    deepstack_layers: usize,
}

pub(super) fn from_json(
    json: &JsonConfig,
    usual: &Defaults,
    experts: Option<Mixture>,
) -> Result<Box<dyn Model>> {
    let decoder = json.decoder(usual, Biases { mlp: false, ..json.biases()? }, None)?;
    let tower = json.whole().object("vision_config")?;
    Ok(Box::new(Qwen3Vl {
        decoder: Decoder { qk_norm: true, experts, ..decoder },
        rope_sections: sections_in_json(json)?.unwrap_or(ROPE_SECTIONS),
        deepstack_layers: tower
            .map(crate::vision::qwen3_5::deepstack_in_json)
            .transpose()?
            .map_or(0, |layers| layers.len()),
    }))
}

pub(super) fn from_gguf(gguf: &GgufConfig, experts: Option<Mixture>) -> Result<Box<dyn Model>> {
    Ok(Box::new(Qwen3Vl {
        decoder: Decoder { qk_norm: true, experts, ..gguf.decoder()? },
        rope_sections: sections_in_gguf(gguf)?.unwrap_or(ROPE_SECTIONS),
        deepstack_layers: gguf.get_or("n_deepstack_layers", 0)?,
    }))
}

impl Model for Qwen3Vl {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        let (added, layers) = (self.deepstack_layers, self.decoder.config.layers);
        if added >= layers {
            return Err(Error::damaged(file, format!("its tower feeds {added} layers of only {layers}")));
        }
        Ok(())
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (config, rope) = (self.decoder.config, interleaved(self.decoder.rope.rope(), self.rope_sections));
        g.stack("layers", config.layers, x, |g, index, x| {
            let x = self.decoder.layer(g, AttentionMode::Cached(Some(&rope)), index, x)?;
            let Some(rows) = g.media_rows.filter(|_| index < self.deepstack_layers) else { return Ok(x) };
            let more = g.slice(rows, 1, (index + 1) * config.width..(index + 2) * config.width)?;
            Ok(g.add(x, more)?)
        })
    }

    fn deepstack_layers(&self) -> usize {
        self.deepstack_layers
    }
}
