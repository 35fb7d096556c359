//! LFM2 and LFM2.5: most layers have a gated short convolution in the place of attention.

use pewter_formats::Tensors;
use pewter_formats::settings::{MAX_KERNEL_SIZE, check_size};
use pewter_graph::RopePairs::Halves;
use pewter_graph::{Function, Tensor};

use crate::nn::{AttentionMode, Block, Decoder, Defaults, GgufConfig, JsonConfig, Mixer, Mixture, Recorder};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["lfm2"],
    gguf_names: &["lfm2"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json: |json| from_json(json, ffn_width(json)?, None),
    from_gguf: |gguf| from_gguf(gguf, None),
    towers: &[],
    exceptions: Exceptions {
        gguf_globals: &[("norm", "token_embd_norm")],
        gguf_in_layer: &[
            ("conv.in_proj", "shortconv.in_proj"),
            ("conv.conv", "shortconv.conv"),
            ("conv.out_proj", "shortconv.out_proj"),
        ],
        folder_in_layer: &[
            ("input_layernorm", "operator_norm"),
            ("post_attention_layernorm", "ffn_norm"),
            ("self_attn.q_norm", "self_attn.q_layernorm"),
            ("self_attn.k_norm", "self_attn.k_layernorm"),
            ("self_attn.o_proj", "self_attn.out_proj"),
            ("mlp.gate_proj", "feed_forward.w1"),
            ("mlp.up_proj", "feed_forward.w3"),
            ("mlp.down_proj", "feed_forward.w2"),
            ("mlp.gate.e_score_correction_bias", "feed_forward.expert_bias"),
            ("mlp", "feed_forward"),
        ],
        rearrange,
        ..Exceptions::NONE
    },
};

const DEFAULTS: Defaults =
    Defaults { kv_heads: Some(8), context: 128_000, rope_theta: 1e6, ..Defaults::LLAMA };

#[derive(Debug)]
struct Lfm2 {
    decoder: Decoder,
    /// Which layers have attention.
    attends: Vec<bool>,
    convolution: Convolution,
}

#[derive(Debug)]
struct Convolution {
    kernel_size: usize,
    bias: bool,
}

fn rearrange(model: &str, tensors: &mut Tensors) -> Result<()> {
    tensors.rename(model, |name| name.replace("embedding_norm.", "norm."))
}

/// The stated width may be one that is yet to be narrowed and rounded, as the first Llama's was.
fn ffn_width(json: &JsonConfig) -> Result<usize> {
    let stated: usize = json.get("block_ff_dim")?.map_or_else(|| json.require("intermediate_size"), Ok)?;
    if !json.get_or("block_auto_adjust_ff_dim", true)? {
        return Ok(stated);
    }
    let narrowed = stated.saturating_mul(2) / 3;
    if json.is_null("block_ffn_dim_multiplier") {
        return Ok(narrowed);
    }
    let scaled = (narrowed as f64 * json.get_or("block_ffn_dim_multiplier", 1.0)?) as usize;
    Ok(scaled.checked_next_multiple_of(json.get_or("block_multiple_of", 256)?).unwrap_or(0))
}

pub(super) fn from_json(
    json: &JsonConfig,
    ffn_width: usize,
    experts: Option<Mixture>,
) -> Result<Box<dyn Model>> {
    let (norm_eps, tied_embeddings) = (json.get_or("norm_eps", 1e-5)?, json.get_or("tie_embedding", true)?);
    let usual = Defaults { ffn_width: Some(ffn_width), norm_eps, tied_embeddings, ..DEFAULTS };
    let decoder = Decoder { qk_norm: true, experts, ..json.plain_decoder(&usual, 1.0)? };
    let (count, listed) = (decoder.config.layers, json.get::<Vec<usize>>("full_attn_idxs")?);
    let attends = match json.layers_of_kind("conv", count)? {
        Some(convolves) => convolves.into_iter().map(|convolves| !convolves).collect(),
        None => {
            (0..count).map(|index| listed.as_ref().is_none_or(|listed| listed.contains(&index))).collect()
        }
    };
    let convolution =
        Convolution { kernel_size: json.get_or("conv_L_cache", 3)?, bias: json.flag("conv_bias")? };
    Ok(Box::new(Lfm2 { decoder, attends, convolution }))
}

pub(super) fn from_gguf(gguf: &GgufConfig, experts: Option<Mixture>) -> Result<Box<dyn Model>> {
    let decoder = Decoder { qk_norm: true, experts, ..gguf.decoder()? };
    let bias = gguf.has_tensor("blk.0.shortconv.conv.bias");
    let convolution = Convolution { kernel_size: gguf.require("shortconv.l_cache")?, bias };
    Ok(Box::new(Lfm2 { attends: gguf.attending_layers(decoder.config.layers)?, decoder, convolution }))
}

impl Model for Lfm2 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        check_size(file, "convolution's length", self.convolution.kernel_size, MAX_KERNEL_SIZE).map(drop)
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (decoder, rope) = (&self.decoder, self.decoder.rope.rope());
        g.stack("layers", decoder.config.layers, x, |g, index, x| {
            let attention = decoder.attention(index, AttentionMode::Cached(Some(&rope)));
            let mixer: &dyn Mixer = if self.attends[index] { &attention } else { &self.convolution };
            Block::new(&decoder.config, index).record(g, mixer, decoder, x)
        })
    }
}

impl Mixer for Convolution {
    fn mix(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let width = g.shape(x).last();
        let all = g.project("conv.in_proj", x, 3 * width, self.bias)?;
        let [before, after, x] = [0, 1, 2].map(|part| g.slice(all, 1, part * width..(part + 1) * width));
        let gated = g.map(Function::Mul, &[before?, x?])?;
        let convolved = g.short_convolution("conv.conv", gated, self.kernel_size, self.bias, false)?;
        Ok(g.map(Function::Mul, &[after?, convolved])?)
    }

    fn projection(&self) -> (&'static str, bool) {
        ("conv.out_proj", self.bias)
    }
}
