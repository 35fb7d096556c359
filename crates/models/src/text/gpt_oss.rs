//! gpt-oss: experts with biases and a clamped gate, and attention with sinks that slides in every other layer.

use pewter_formats::Tensors;
use pewter_formats::settings::{check_above, unsupported};
use pewter_graph::RopePairs::Halves;
use pewter_graph::blocks::converted;
use pewter_graph::{Gating, Tensor, Weight};

use crate::nn::{
    Attention, AttentionMode, Biases, Block, Decoder, Defaults, GgufConfig, JsonConfig, Mixture, Recorder,
    RopeScaling, all_but_every,
};
use crate::{Architecture, Error, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["gpt_oss"],
    gguf_names: &["gpt-oss"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json,
    from_gguf,
    towers: &[],
    exceptions: Exceptions {
        gguf_in_layer: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("self_attn.sinks", "attn_sinks.weight"),
        ],
        folder_in_layer: &[("mlp.gate", "mlp.router")],
        quant_method: Some("mxfp4"),
        rearrange,
        ..Exceptions::NONE
    },
};

const DEFAULTS: Defaults = Defaults {
    heads: 64,
    head_dim: Some(64),
    context: 131_072,
    norm_eps: 1e-5,
    rope_theta: 1.5e5,
    ..Defaults::LLAMA
};
const ALPHA: f32 = 1.702;
const LIMIT: f32 = 7.0;

#[derive(Debug)]
struct GptOss(Decoder);

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    if json.value("quantization_config").or(json.value("quantization")).is_none() {
        return Err(unsupported(
            json.file(),
            "experts that are not in MXFP4",
            "as OpenAI publishes it, or a GGUF file",
        ));
    }
    let mut config = json.text_config(&DEFAULTS)?;
    if json.value("rope_scaling").or(json.value("rope_parameters")).is_none() {
        return Err(json.wrong("rope_scaling", "it is missing, and the model needs YaRN"));
    }
    let (rope, window) = (json.rope(&mut config, DEFAULTS.rope_theta)?, json.get_or("sliding_window", 128)?);
    let slides = json.layers_of_kind("sliding_attention", config.layers)?;
    let slides = slides.unwrap_or_else(|| all_but_every(2, config.layers));
    let windows = slides.into_iter().map(|slides| slides.then_some(window)).collect();
    let bias = json.get_or("attention_bias", true)?;
    let gating = Gating::Clamped {
        alpha: json.get_or("swiglu_alpha", ALPHA)?,
        limit: json.get_or("swiglu_limit", LIMIT)?,
    };
    let experts =
        Some(Mixture { gating, bias: true, ..Mixture::from_json(json, [128, 4], config.ffn_width)? });
    let biases = Biases { qkv: bias, attention_output: bias, mlp: false };
    Ok(Box::new(GptOss(Decoder { config, rope, windows, biases, qk_norm: false, experts })))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    let gating = Gating::Clamped { alpha: ALPHA, limit: LIMIT };
    let experts = Some(Mixture { gating, bias: true, ..Mixture::from_gguf(gguf)? });
    let mut decoder = Decoder { experts, ..gguf.decoder()? };
    // The published files are older than the keys for these two.
    if gguf.value("attention.sliding_window_pattern").is_none() {
        decoder.windows.iter_mut().skip(1).step_by(2).for_each(|window| *window = None);
    }
    if let RopeScaling::Yarn { truncate, .. } = &mut decoder.rope.scaling {
        *truncate = gguf.get_or("rope.scaling.yarn_truncate", false)?;
    }
    Ok(Box::new(GptOss(decoder)))
}

/// The published tensors hold the rows of `gate` and `up` by turns.
fn rearrange(model: &str, tensors: &mut Tensors) -> Result<()> {
    let modules = tensors.names().filter_map(|name| name.strip_suffix("gate_up_proj_blocks"));
    for module in Vec::from_iter(modules.map(str::to_owned)) {
        for (stored, parts) in
            [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])]
        {
            let [codes, scales, biases] =
                ["blocks", "scales", "bias"].map(|part| format!("{module}{stored}_{part}"));
            let matrices = tensors.take_mxfp4(model, &codes, [&codes, &scales])?;
            let bias = tensors.weight(&biases)?.ok_or_else(|| Error::lacks_tensor(model, &biases))?;
            let (&[count, rows, _], true) =
                (matrices.dims(), bias.dims() == &matrices.dims()[..matrices.dims().len() - 1])
            else {
                return Err(Error::damaged(
                    model,
                    format!("{matrices:?} and {bias:?} are not of the same experts"),
                ));
            };
            tensors.remove(&biases);
            for (first, part) in parts.iter().enumerate() {
                let taken = |whole: &Weight| every_nth_row(whole, first, parts.len());
                let bias = taken(&bias.reshaped(&[count, rows, 1])?)?;
                tensors.put(&format!("{module}{part}.weight"), &taken(&matrices)?)?;
                tensors.put(&format!("{module}{part}.bias"), &bias)?;
            }
        }
    }
    Ok(())
}

fn every_nth_row(stack: &Weight, first: usize, step: usize) -> Result<Weight> {
    let (dims, source) = ([stack.dims()[0], stack.dims()[1] / step, stack.columns()], stack.clone());
    Ok(converted(stack.name(), stack.dtype(), &dims, 1 << 19, move |start, out| {
        let (mut rows, len) = (vec![0; step * out.len()], source.row_bytes());
        source.read_rows(step * start, &mut rows)?;
        let taken = rows.chunks_exact(len).skip(first).step_by(step);
        out.chunks_exact_mut(len).zip(taken).for_each(|(out, row)| out.copy_from_slice(row));
        Ok(())
    })?)
}

impl Model for GptOss {
    fn decoder(&self) -> &Decoder {
        &self.0
    }

    fn check(&self, file: &str) -> Result<()> {
        let Some(Mixture { gating: Gating::Clamped { alpha, limit }, .. }) = self.0.experts else {
            return Ok(());
        };
        check_above(file, "swiglu_alpha", alpha, 0.0).and(check_above(file, "swiglu_limit", limit, 0.0))
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (decoder, rope) = (&self.0, self.0.rope.rope());
        g.stack("layers", decoder.config.layers, x, |g, index, x| {
            let attention =
                Attention { sinks: true, ..decoder.attention(index, AttentionMode::Cached(Some(&rope))) };
            Block::new(&decoder.config, index).record(g, &attention, decoder, x)
        })
    }
}
