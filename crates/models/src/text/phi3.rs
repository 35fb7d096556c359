//! Phi-3 and Phi-4: Llama with joined projections. Some turn only a part of each head, and some have LongRoPE, which
//! slows each pair by a factor of its own: one set for contexts up to the original, and another for longer ones.

use pewter_formats::settings::{check_size, is_positive};
use pewter_graph::RopePairs::Halves;
use pewter_graph::{Activation, Tensor};

use crate::nn::{
    Attention, AttentionMode, Biases, Block, Decoder, Defaults, FeedForward, GgufConfig, JsonConfig, Mixer,
    Recorder, RopeConfig, TextConfig,
};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["phi3"],
    gguf_names: &["phi3"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json,
    from_gguf,
    towers: &[],
    exceptions: Exceptions {
        gguf_globals: &[("short_factor", "rope_factors_short"), ("long_factor", "rope_factors_long")],
        gguf_in_layer: &[("self_attn.qkv_proj", "attn_qkv"), ("mlp.gate_up_proj", "ffn_up")],
        ..Exceptions::NONE
    },
};

const DEFAULTS: Defaults = Defaults { context: 4096, norm_eps: 1e-5, ..Defaults::LLAMA };
const FACTORS: [&str; 2] = ["short_factor", "long_factor"];

#[derive(Debug)]
struct Phi3 {
    decoder: Decoder,
    /// Only with LongRoPE.
    original_context: Option<usize>,
    /// The short and the long ones, unless they are tensors.
    factors: Option<[Vec<f32>; 2]>,
}

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    json.expect_silu()?;
    let mut config = json.text_config(&DEFAULTS)?;
    let dims = (config.head_dim as f64 * json.rope_setting("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
    let (mut original_context, mut factors) = (None, None);
    let rope = if json.rope_setting::<Vec<f32>>(FACTORS[1])?.is_some() {
        let [short, long] = FACTORS.map(|key| {
            let is_sound =
                |all: &Vec<f32>| all.len() == dims / 2 && all.iter().all(|&factor| is_positive(factor));
            let found = json.rope_setting(key)?.filter(is_sound);
            found.ok_or_else(|| json.wrong(key, format!("expected {} positive numbers", dims / 2)))
        });
        let original = json.rope_setting("original_max_position_embeddings")?.unwrap_or(DEFAULTS.context);
        let stretch = json.rope_setting("factor")?.unwrap_or(config.context as f64 / original as f64);
        let fitted = (1.0 + stretch.max(1.0).ln() / (original as f64).ln()).sqrt();
        (original_context, factors) = (Some(original), Some([short?, long?]));
        RopeConfig {
            attention_factor: json.rope_setting("attention_factor")?.unwrap_or(fitted),
            ..RopeConfig::plain(
                json.rope_setting("rope_theta")?.unwrap_or(DEFAULTS.rope_theta),
                dims,
                json.pairs,
            )
        }
    } else {
        RopeConfig { dims, ..json.rope(&mut config, DEFAULTS.rope_theta)? }
    };
    let windows = vec![json.get("sliding_window")?; config.layers];
    let decoder = Decoder { config, rope, windows, biases: Biases::NONE, qk_norm: false, experts: None };
    Ok(Box::new(Phi3 { decoder, original_context, factors }))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    let is_long = gguf.has_tensor("rope_factors_long.weight");
    let original_context =
        is_long.then(|| gguf.require("rope.scaling.original_context_length")).transpose()?;
    Ok(Box::new(Phi3 { decoder: gguf.decoder()?, original_context, factors: None }))
}

impl Model for Phi3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        check_size(file, "original context length", self.original_context.unwrap_or(1), u32::MAX as usize)
            .map(drop)
    }

    fn short_context(&self) -> Option<usize> {
        self.original_context
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (decoder, mut rope) = (&self.decoder, self.decoder.rope.rope());
        if let Some(original) = self.original_context {
            let which = usize::from(g.context.is_some_and(|context| context > original));
            g.weights.scope(FACTORS[1 - which]).pass_over();
            rope = match &self.factors {
                Some(factors) => decoder.rope.slowed(&factors[which]),
                None => decoder
                    .rope
                    .slowed_by(&g.weights.scope(FACTORS[which]).get("weight", &[decoder.rope.dims / 2])?)?,
            };
        }
        g.stack("layers", decoder.config.layers, x, |g, index, x| {
            let attention = Joined(decoder.attention(index, AttentionMode::Cached(Some(&rope))));
            Block::new(&decoder.config, index).record(g, &attention, self, x)
        })
    }
}

impl FeedForward for Phi3 {
    fn add_to(&self, g: &mut Recorder, block: &Block, x: Tensor) -> Result<Tensor> {
        let (TextConfig { width, ffn_width, .. }, normed) = (self.decoder.config, block.normed(g, x)?);
        let [gate, up] = g.matrices("mlp.gate_up_proj", [ffn_width; 2], width)?;
        let (gate, up) = (g.linear(normed, gate, None)?, g.linear(normed, up, None)?);
        let hidden = g.gated(gate, up, Activation::Silu)?;
        let update = g.project("mlp.down_proj", hidden, width, false)?;
        block.add(g, x, update)
    }
}

struct Joined<'a>(Attention<'a>);

impl Mixer for Joined<'_> {
    fn mix(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let TextConfig { width, heads, kv_heads, head_dim, .. } = self.0.config;
        let heads = [heads, kv_heads, kv_heads];
        let mut qkv = g.matrices("self_attn.qkv_proj", heads.map(|heads| heads * head_dim), width)?;
        for (part, heads) in qkv.iter_mut().zip(heads) {
            let flat = g.linear(x, *part, None)?;
            *part = g.reshape(flat, &[heads, head_dim])?;
        }
        self.0.attend(g, qkv)
    }

    fn projection(&self) -> (&'static str, bool) {
        self.0.projection()
    }
}
