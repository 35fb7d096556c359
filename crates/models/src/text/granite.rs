//! Granite's dense models: Llama with four multipliers. Its later models have other mixers in the same layers.

use pewter_formats::settings::check_above;
use pewter_graph::RopePairs::{Adjacent, Halves};
use pewter_graph::{Function, Tensor};

use crate::nn::{
    Attention, AttentionMode, Block, Decoder, Defaults, GgufConfig, JsonConfig, Mamba, Mixer, Mixture,
    Recorder,
};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["granite"],
    gguf_names: &["granite"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Adjacent },
    from_json: |json| Ok(Box::new(from_json(json, json.decoder(&Defaults::LLAMA, json.biases()?, None)?)?)),
    from_gguf: |gguf| Ok(Box::new(from_gguf(gguf, None)?)),
    towers: &[],
    exceptions: Exceptions::NONE,
};

#[derive(Debug)]
pub(super) struct Granite {
    pub decoder: Decoder,
    pub has_rope: bool,
    /// For each layer that has it in the place of attention.
    pub mambas: Vec<Option<Mamba>>,
    embedding_scale: f32,
    /// It takes the place of one over the root of the head size.
    attention_scale: f32,
    residual_scale: f32,
    logit_divisor: f32,
}

pub(super) fn from_json(json: &JsonConfig, decoder: Decoder) -> Result<Granite> {
    Ok(Granite {
        has_rope: true,
        mambas: vec![None; decoder.config.layers],
        decoder,
        embedding_scale: json.get_or("embedding_multiplier", 1.0)?,
        attention_scale: json.get_or("attention_multiplier", 1.0)?,
        residual_scale: json.get_or("residual_multiplier", 1.0)?,
        logit_divisor: json.get_or("logits_scaling", 1.0)?,
    })
}

pub(super) fn from_gguf(gguf: &GgufConfig, experts: Option<Mixture>) -> Result<Granite> {
    let decoder = Decoder { experts, ..gguf.decoder()? };
    let usual_scale = (decoder.config.head_dim as f32).powf(-0.5);
    Ok(Granite {
        // For Granite, llama.cpp takes this key as the switch of RoPE.
        has_rope: gguf.get_or("rope.scaling.finetuned", true)?,
        mambas: vec![None; decoder.config.layers],
        embedding_scale: gguf.nonzero("embedding_scale")?.unwrap_or(1.0),
        attention_scale: gguf.nonzero("attention.scale")?.unwrap_or(usual_scale),
        residual_scale: gguf.nonzero("residual_scale")?.unwrap_or(1.0),
        logit_divisor: gguf.require("logit_scale")?,
        decoder,
    })
}

impl Model for Granite {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        self.mambas.iter().flatten().try_for_each(|mamba| mamba.check(file))?;
        check_above(file, "embedding multiplier", self.embedding_scale, 0.0)?;
        check_above(file, "attention multiplier", self.attention_scale, 0.0)?;
        check_above(file, "residual multiplier", self.residual_scale, 0.0)?;
        check_above(file, "logit scaling", self.logit_divisor, 0.0)
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (decoder, rope) = (&self.decoder, self.decoder.rope.load(&g.weights)?);
        g.stack("layers", decoder.config.layers, x, |g, index, x| {
            let usual = decoder.attention(index, AttentionMode::Cached(self.has_rope.then_some(&rope)));
            let attention = Attention { scale: self.attention_scale, ..usual };
            let block = Block { residual_scale: self.residual_scale, ..Block::new(&decoder.config, index) };
            block.record(
                g,
                self.mambas[index].as_ref().map_or(&attention as &dyn Mixer, |mamba| mamba),
                decoder,
                x,
            )
        })
    }

    fn embedding_scale(&self) -> f32 {
        self.embedding_scale
    }

    fn adjust_logits(&self, g: &mut Recorder, logits: Tensor) -> Result<Tensor> {
        Ok(g.map(Function::Scale(1.0 / self.logit_divisor), &[logits])?)
    }
}
