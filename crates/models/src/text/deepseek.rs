//! DeepSeek V2, V3 and R1, and GLM-4.7-Flash: latent attention, and experts after the first layers.
//!
//! Every head's key and value are products of one short vector, the latent. Only that is cached, with the part of the key
//! that rotates. So the keys' matrix is applied to the queries instead, and the values' to what attention gives.

use pewter_formats::settings::{MAX_SIZE, check_above, check_size, unsupported};
use pewter_graph::RopePairs::{Adjacent, Halves};
use pewter_graph::blocks::transposed;
use pewter_graph::{Experts, Groups, Rope, Scoring, Tensor, Weight};

use crate::nn::{
    Block, Decoder, Defaults, GgufConfig, JsonConfig, Mixer, Mixture, Recorder, RopeConfig, RopeScaling,
    TextConfig, yarn_attention_factor,
};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["deepseek_v3", "deepseek_v2", "glm4_moe_lite"],
    gguf_names: &["deepseek2"],
    rope_order: RopeOrder { safetensors: Adjacent, gguf: Adjacent },
    from_json,
    from_gguf,
    towers: &[],
    exceptions: Exceptions {
        gguf_in_layer: &[
            ("self_attn.q_a_proj", "attn_q_a"),
            ("self_attn.q_a_layernorm", "attn_q_a_norm"),
            ("self_attn.q_b_proj", "attn_q_b"),
            ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
            ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
            ("self_attn.kv_b_proj", "attn_kv_b"),
            // Its two parts, as MLX names them.
            ("self_attn.embed_q", "attn_k_b"),
            ("self_attn.unembed_out", "attn_v_b"),
        ],
        folder_in_layer: &[("mlp.shared_expert", "mlp.shared_experts")],
        gguf_draft_layers: true,
        ..Exceptions::NONE
    },
};

/// The norms within attention have it, whatever the config says.
const LATENT_EPS: f32 = 1e-6;

#[derive(Debug)]
struct DeepSeek {
    /// Its head size is that of a query, of which only the last elements rotate.
    decoder: Decoder,
    /// The width that queries are made of, if not the model's.
    query_rank: Option<usize>,
    rank: usize,
    value_dim: usize,
    /// YaRN's factor for the whole of a query and a key.
    mscale: f64,
}

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    json.expect("attention_bias", false)?;
    json.expect("moe_layer_freq", 1)?;
    let (kind, sigmoid) =
        (json.require("model_type")?, |count, chosen, width| Mixture::new(count, chosen, width).by_sigmoid());
    // With each type's usual experts, rank of queries, and sizes of a key and a value.
    let (usual, query_rank, [key_dim, value_dim]) = match kind {
        "glm4_moe_lite" => (Mixture { scale: 1.8, dense_layers: 1, ..sigmoid(64, 4, 1536) }, 768, [192, 256]),
        "deepseek_v2" => (Mixture { renormalize: false, ..Mixture::new(64, 6, 1407) }, 1536, [128; 2]),
        _ => {
            let groups = Some(Groups { count: 8, kept: 4 });
            (Mixture { scale: 2.5, dense_layers: 3, groups, ..sigmoid(256, 8, 2048) }, 1536, [128; 2])
        }
    };
    let shared_width = Some(usual.width * if kind == "deepseek_v2" { 2 } else { 1 });
    let mut experts = Mixture::from_deepseeks_json(json, Mixture { shared_width, ..usual })?;
    if kind == "deepseek_v2" {
        json.expect("norm_topk_prob", false)?;
        experts.groups =
            experts.groups.filter(|_| json.value("topk_method").is_some_and(|method| method != "greedy"));
    }
    if let Some(kinds) = json.get::<Vec<&str>>("mlp_layer_types")? {
        experts.dense_layers = kinds.iter().take_while(|&&kind| kind == "dense").count();
    }
    let norm_eps = if kind == "glm4_moe_lite" { 1e-5 } else { 1e-6 };
    let Decoder { config, rope, .. } =
        json.plain_decoder(&Defaults { context: 4096, norm_eps, ..Defaults::LLAMA }, 1.0)?;
    let dims = json.get_or("qk_rope_head_dim", 64)?;
    let head_dim = json.get_or::<usize>("qk_nope_head_dim", key_dim)?.saturating_add(dims);
    let pairs = if json.get_or("rope_interleave", true)? { rope.pairs } else { Halves };
    Ok(Box::new(DeepSeek {
        mscale: mscale(&rope, json.rope_setting("mscale_all_dim")?.unwrap_or(0.0)),
        decoder: Decoder {
            experts: Some(experts),
            ..Decoder::new(TextConfig { head_dim, kv_heads: 1, ..config }, RopeConfig { dims, pairs, ..rope })
        },
        query_rank: (!json.is_null("q_lora_rank"))
            .then(|| json.get_or("q_lora_rank", query_rank))
            .transpose()?,
        rank: json.get_or("kv_lora_rank", 512)?,
        value_dim: json.get_or("v_head_dim", value_dim)?,
    }))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    gguf.expect_silu()?;
    let mut config = gguf.text_config(&["attention.value_length"])?;
    // Later converters give the plain keys the sizes of the cache.
    (config.head_dim, config.kv_heads) = (gguf.get_or("attention.key_length_mla", config.head_dim)?, 1);
    let mut rope = gguf.rope(&mut config)?;
    // The converter writes a tenth of `mscale_all_dim`, which equals `mscale` in every published model.
    let all_dim = 10.0 * gguf.get_or("rope.scaling.yarn_log_multiplier", 0.0)?;
    if all_dim != 0.0 {
        rope.attention_factor = 1.0;
    }
    // GLM's files may not say how they score.
    let has_bias = gguf.has_tensor(&format!("blk.{}.exp_probs_b.bias", config.layers - 1));
    let experts =
        Mixture::from_deepseeks_gguf(gguf, if has_bias { Scoring::Sigmoid } else { Scoring::Softmax })?;
    Ok(Box::new(DeepSeek {
        mscale: mscale(&rope, all_dim),
        decoder: Decoder { experts: Some(experts), ..Decoder::new(config, rope) },
        query_rank: gguf.nonzero("attention.q_lora_rank")?,
        rank: gguf.require("attention.kv_lora_rank")?,
        value_dim: gguf
            .get("attention.value_length_mla")?
            .map_or_else(|| gguf.require("attention.value_length"), Ok)?,
    }))
}

fn mscale(rope: &RopeConfig, all_dim: f64) -> f64 {
    if let RopeScaling::Yarn { factor, .. } = rope.scaling {
        yarn_attention_factor(factor, all_dim)
    } else {
        1.0
    }
}

impl DeepSeek {
    /// The elements of a query that do not rotate.
    fn key_dim(&self) -> usize {
        self.decoder.config.head_dim - self.decoder.rope.dims
    }
}

impl Model for DeepSeek {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        check_above(file, "mscale", self.mscale, 0.0)?;
        check_size(file, "rank of queries", self.query_rank.unwrap_or(1), MAX_SIZE)?;
        for (what, size) in [("latent", self.rank), ("key", self.key_dim()), ("value", self.value_dim)] {
            if !check_size(file, &format!("{what}'s size"), size, MAX_SIZE)?.is_multiple_of(Experts::GRAIN) {
                let instead = format!("in which that is a multiple of {}", Experts::GRAIN);
                return Err(unsupported(file, format!("a {what} of {size}"), &instead));
            }
        }
        Ok(())
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let decoder = &self.decoder;
        let attention = LatentAttention(self, Rope { first: self.rank, ..decoder.rope.rope() });
        g.stack("layers", decoder.config.layers, x, |g, index, x| {
            Block::new(&decoder.config, index).record(g, &attention, decoder, x)
        })
    }
}

struct LatentAttention<'a>(&'a DeepSeek, Rope);

impl Mixer for LatentAttention<'_> {
    fn mix(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (model @ &DeepSeek { rank, query_rank, .. }, rope, g) =
            (self.0, &self.1, &mut g.scope("self_attn"));
        let (TextConfig { heads, head_dim, .. }, rotated) = (model.decoder.config, model.decoder.rope.dims);
        let both = g.heads("kv_a_proj_with_mqa", x, [1, rank + rotated], false)?;
        let q = match query_rank {
            Some(width) => {
                let narrow = g.project("q_a_proj", x, width, false)?;
                let normed = g.decoder_norm("q_a_layernorm", narrow, LATENT_EPS)?;
                g.heads("q_b_proj", normed, [heads, head_dim], false)?
            }
            None => g.heads("q_proj", x, [heads, head_dim], false)?,
        };
        let [of_keys, of_values] = self.matrices(g)?.map(|stack| g.weight(stack));
        let (plain, turning) =
            (g.slice(q, 2, 0..model.key_dim())?, g.slice(q, 2, model.key_dim()..head_dim)?);
        let absorbed = g.head_linear(plain, of_keys)?;
        let q = g.join_heads(absorbed, turning)?;
        let (latent, turning) = (g.slice(both, 2, 0..rank)?, g.slice(both, 2, rank..rank + rotated)?);
        let latent = g.decoder_norm("kv_a_layernorm", latent, LATENT_EPS)?;
        let k = g.join_heads(latent, turning)?;
        let (k, q) = (g.rope(k, rope)?, g.rope(q, rope)?);
        let state = g.latent_cache(k, rank)?;
        let attended =
            g.attention(q, state, (model.mscale.powi(2) / (head_dim as f64).sqrt()) as f32, None)?;
        let values = g.head_linear(attended, of_values)?;
        Ok(g.reshape(values, &[heads * model.value_dim])?)
    }

    fn projection(&self) -> (&'static str, bool) {
        ("self_attn.o_proj", false)
    }
}

impl LatentAttention<'_> {
    /// For each head: from a query to the latent's space, and from there to a value.
    fn matrices(&self, g: &Recorder) -> Result<[Weight; 2]> {
        let (&DeepSeek { rank, value_dim, .. }, heads, key_dim) =
            (self.0, self.0.decoder.config.heads, self.0.key_dim());
        if !g.weights.contains("kv_b_proj.weight") {
            let of_keys = g.weights.get_stack("embed_q.weight", [heads, rank, key_dim])?;
            return Ok([of_keys, g.weights.get_stack("unembed_out.weight", [heads, value_dim, rank])?]);
        }
        let both = g.weights.get_as_stored("kv_b_proj.weight", &[heads * (key_dim + value_dim), rank])?;
        let part = |first: usize, rows: usize| {
            let starts = (first..both.rows()).step_by(key_dim + value_dim);
            let runs = starts
                .map(|start| both.slice_rows(start..start + rows))
                .collect::<pewter_graph::Result<_>>()?;
            Weight::join(both.name(), runs)?.reshaped(&[heads, rows, rank])
        };
        Ok([transposed(&part(0, key_dim)?)?, part(key_dim, value_dim)?])
    }
}
