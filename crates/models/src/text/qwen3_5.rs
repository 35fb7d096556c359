//! Qwen3.5: most layers have linear attention by the gated delta rule, and the others gated full attention.

use pewter_formats::MlxLayout;
use pewter_formats::settings::{MAX_KERNEL_SIZE, MAX_SIZE, check_size, unsupported};
use pewter_graph::RopePairs::Halves;
use pewter_graph::{Activation, Delta, Rope, Tensor, Weight};

use crate::nn::{
    Attention, AttentionMode, Block, Decoder, Defaults, GgufConfig, JsonConfig, Mixer, Mixture, Recorder,
    TextConfig, all_but_every,
};
use crate::{Architecture, Error, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["qwen3_5", "qwen3_5_text"],
    gguf_names: &["qwen35"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json: |json| Ok(Box::new(from_json(json, None)?)),
    from_gguf: |gguf| Ok(Box::new(from_gguf(gguf, None)?)),
    towers: &[&crate::vision::qwen3_5::TOWER],
    exceptions: Exceptions {
        gguf_in_layer: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("linear_attn.in_proj_qkv", "attn_qkv"),
            ("linear_attn.in_proj_z", "attn_gate"),
            ("linear_attn.in_proj_b", "ssm_beta"),
            ("linear_attn.in_proj_a", "ssm_alpha"),
            ("linear_attn.conv1d", "ssm_conv1d"),
            ("linear_attn.dt_bias", "ssm_dt.bias"),
            // Ollama's name for it.
            ("linear_attn.dt", "ssm_dt"),
            ("linear_attn.norm", "ssm_norm"),
            ("linear_attn.out_proj", "ssm_out"),
            // Only GGUF has these: `-exp(A_log)`, and in its newer layout two pairs of projections as one.
            ("linear_attn.rate", "ssm_a"),
            ("linear_attn.in_proj_qkv_z", "attn_qkv_gate"),
            ("linear_attn.in_proj_b_a", "ssm_beta_alpha"),
            // Qwen3-Next's, which are in the order of the key heads.
            ("linear_attn.in_proj_qkvz", "ssm_in"),
            ("linear_attn.in_proj_ba", "ssm_ba"),
        ],
        gguf_draft_layers: true,
        // The draft head, and the tower as transformers, MLX and Ollama name it.
        other_parts: &["mtp.", "visual.", "vision_tower.", "v.", "mm."],
        is_less_one: |name| name.ends_with("norm.weight") && !name.ends_with("linear_attn.norm.weight"),
        mlx_layout: Some(MlxLayout {
            mark: "language_model.model.embed_tokens.weight",
            prefixes: &[MlxLayout::HEAD, MlxLayout::DECODER, ("vision_tower.", "model.visual.")],
            plus_one: NORMS,
        }),
        ..Exceptions::NONE
    },
};

/// Those to whose weights it adds 1.
pub(super) const NORMS: &[&str] = &[
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
    "model.norm.weight",
];
const DEFAULTS: Defaults = Defaults { heads: 16, head_dim: Some(256), context: 32_768, ..Defaults::LLAMA };
const FULL_INTERVAL: usize = 4;
const ROPE_SECTIONS: [usize; 3] = [11, 11, 10];

#[derive(Debug, Clone, PartialEq)]
pub struct Qwen3_5 {
    pub decoder: Decoder,
    /// Which layers have linear attention.
    pub linear: Vec<bool>,
    /// The sizes of linear attention.
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_dim: usize,
    /// The width of all value heads, as the file states it.
    pub value_width: usize,
    pub kernel_size: usize,
    /// The value heads go through the key heads again and again, as llama.cpp's converter orders them.
    pub tiled_heads: bool,
    /// How many of RoPE's pairs follow a token's time, row and column.
    pub rope_sections: [usize; 3],
}

pub(super) fn from_json(json: &JsonConfig, experts: Option<Mixture>) -> Result<Qwen3_5> {
    json.expect("attention_bias", false)?;
    json.expect("attn_output_gate", true)?;
    let decoder = Decoder { qk_norm: true, experts, ..json.plain_decoder(&DEFAULTS, 0.25)? };
    let config = decoder.config;
    let usual = all_but_every(json.get_or("full_attention_interval", FULL_INTERVAL)?, config.layers);
    let value_heads = json.get_or("linear_num_value_heads", 32)?;
    Ok(Qwen3_5 {
        decoder,
        linear: json.layers_of_kind("linear_attention", config.layers)?.unwrap_or(usual),
        key_heads: json.get_or("linear_num_key_heads", 16)?,
        value_heads,
        head_dim: json.get_or("linear_key_head_dim", 128)?,
        value_width: json.get_or("linear_value_head_dim", 128usize)?.saturating_mul(value_heads),
        kernel_size: json.get_or("linear_conv_kernel_dim", 4)?,
        tiled_heads: false,
        rope_sections: sections_in_json(json)?.unwrap_or(ROPE_SECTIONS),
    })
}

pub(super) fn from_gguf(gguf: &GgufConfig, experts: Option<Mixture>) -> Result<Qwen3_5> {
    let decoder = Decoder { qk_norm: true, experts, ..gguf.decoder()? };
    let (count, attends) = (decoder.config.layers, gguf.attending_layers(decoder.config.layers)?);
    let linear = match gguf.get::<&[bool]>("attention.recurrent_layers")? {
        Some(flags) => {
            flags.get(..count).ok_or_else(|| Error::damaged(gguf.file(), "it lists too few layers"))?.to_vec()
        }
        // Ollama marks the linear layers so.
        None if attends.contains(&false) => attends.into_iter().map(|attends| !attends).collect(),
        None => all_but_every(gguf.get_or("full_attention_interval", FULL_INTERVAL)?, count),
    };
    Ok(Qwen3_5 {
        decoder,
        linear,
        key_heads: gguf.require("ssm.group_count")?,
        value_heads: gguf.require("ssm.time_step_rank")?,
        head_dim: gguf.require("ssm.state_size")?,
        value_width: gguf.require("ssm.inner_size")?,
        kernel_size: gguf.require("ssm.conv_kernel")?,
        tiled_heads: gguf.get_or("ssm.v_head_reordered", true)?,
        rope_sections: sections_in_gguf(gguf)?.unwrap_or(ROPE_SECTIONS),
    })
}

pub(super) fn sections_in_json(json: &JsonConfig) -> Result<Option<[usize; 3]>> {
    expect_interleaved(json.file(), json.rope_setting("mrope_interleaved")?)?;
    json.rope_setting("mrope_section")
}

pub(super) fn sections_in_gguf(gguf: &GgufConfig) -> Result<Option<[usize; 3]>> {
    let file = gguf.file();
    expect_interleaved(file, gguf.get("rope.mrope_interleaved")?)?;
    if let Some(order) = gguf.get::<&str>("rope.section_order")?.filter(|&order| order != "tyxz") {
        return Err(unsupported(file, format!("RoPE axes in the order {order:?}"), "with time first"));
    }
    match gguf.get::<&[i64]>("rope.dimension_sections")? {
        Some(&[time, rows, columns, ..]) if time.min(rows).min(columns) >= 0 => {
            Ok(Some([time, rows, columns].map(|pairs| pairs as usize)))
        }
        Some(_) => Err(Error::damaged(file, "its RoPE sections are not three counts")),
        None => Ok(None),
    }
}

fn expect_interleaved(file: &str, stated: Option<bool>) -> Result<()> {
    match stated {
        Some(false) => Err(unsupported(file, "RoPE axes that do not interleave", "with mrope_interleaved")),
        _ => Ok(()),
    }
}

impl Model for Qwen3_5 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        let Self { key_heads, value_heads, head_dim, value_width: values, .. } = *self;
        check_size(file, "number of value heads", value_heads, MAX_SIZE)?;
        check_size(file, "convolution's length", self.kernel_size, MAX_KERNEL_SIZE)?;
        if !value_heads.is_multiple_of(key_heads) {
            let cause = format!("{value_heads} value heads cannot share {key_heads} key heads");
            return Err(Error::damaged(file, cause));
        }
        if ![32, 64, 96, 128].contains(&head_dim) || values != value_heads * head_dim {
            let what =
                format!("linear attention with keys of {head_dim} and values of {}", values / value_heads);
            return Err(unsupported(file, what, "in which both are 32, 64, 96 or 128"));
        }
        Ok(())
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (decoder, rope) = (&self.decoder, interleaved(self.decoder.rope.rope(), self.rope_sections));
        g.stack("layers", decoder.config.layers, x, |g, index, x| {
            let full = GatedAttention(decoder.attention(index, AttentionMode::Cached(Some(&rope))));
            let mixer: &dyn Mixer = if self.linear[index] { &LinearAttention(self) } else { &full };
            Block::new(&decoder.config, index).record(g, mixer, decoder, x)
        })
    }
}

/// The pairs follow time, row and column in turn, and time once the other two have had their sections.
pub(super) fn interleaved(rope: Rope, sections: [usize; 3]) -> Rope {
    let axis = |pair: usize| if pair / 3 < sections[pair % 3] { (pair % 3) as u8 } else { 0 };
    Rope { axes: Some((0..rope.frequencies.len()).map(axis).collect()), ..rope }
}

struct LinearAttention<'a>(&'a Qwen3_5);

impl Mixer for LinearAttention<'_> {
    fn mix(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let Qwen3_5 { key_heads, value_heads: heads, head_dim, kernel_size, .. } = *self.0;
        let g = &mut g.scope("linear_attn");
        let (keys, values) = (key_heads * head_dim, heads * head_dim);
        let parts = [("qkv", &[keys, keys, values][..]), ("z", &[values])];
        let [qkv, z] = projections(g, x, parts, key_heads, false)?;
        // As one matrix, these share a GPU's kernel with the two above.
        let [b, a] = projections(g, x, [("b", &[heads]), ("a", &[heads])], key_heads, true)?;
        let weights = &g.weights;
        let a_bias =
            weights.get_optional("dt", &[heads])?.map_or_else(|| weights.get("dt_bias", &[heads]), Ok)?;
        let delta = Delta {
            qkv: g.short_convolution("conv1d", qkv, kernel_size, false, true)?,
            z,
            a,
            b,
            rate: g.decay_rates(heads)?,
            a_bias: g.weight(a_bias),
            norm: g.weight_of("norm", &[head_dim])?,
            eps: self.0.decoder.config.norm_eps,
            heads,
            size: head_dim,
            key_heads,
            tiled: self.0.tiled_heads,
            state: g.slot_state(Delta::state_bytes(heads, head_dim))?,
        };
        Ok(g.gated_delta(delta)?)
    }

    fn projection(&self) -> (&'static str, bool) {
        ("linear_attn.out_proj", false)
    }
}

/// Two projections of `x`, by their names and the widths of their parts, whose matrices may be stored as one. If not,
/// they are made one where that is asked for and possible.
fn projections(
    g: &mut Recorder,
    x: Tensor,
    parts: [(&str, &[usize]); 2],
    key_heads: usize,
    join: bool,
) -> Result<[Tensor; 2]> {
    let ([(first, rows), (second, more)], width) =
        (parts.map(|(name, parts)| (name, parts.iter().sum::<usize>())), g.shape(x).last());
    let product = |g: &mut Recorder, matrix: Weight| {
        let matrix = g.weight(matrix);
        g.linear(x, matrix, None)
    };
    let both = |gap: &str| {
        g.weights.get_optional(&format!("in_proj_{first}{gap}{second}.weight"), &[rows + more, width])
    };
    let matrix = match (both("_")?, both("")?) {
        (Some(both), _) => both,
        (_, Some(mixed)) => sorted(&mixed, key_heads, &[parts[0].1, parts[1].1].concat())?,
        _ => {
            let a = g.weights.get(&format!("in_proj_{first}.weight"), &[rows, width])?;
            let b = g.weights.get(&format!("in_proj_{second}.weight"), &[more, width])?;
            if !join || a.dtype() != b.dtype() {
                return Ok([product(g, a)?, product(g, b)?]);
            }
            Weight::join(a.name(), vec![a.clone(), b])?
        }
    };
    let both = product(g, matrix)?;
    Ok([g.slice(both, 1, 0..rows)?, g.slice(both, 1, rows..rows + more)?])
}

/// A matrix in which each of some `heads` has its share of all `parts`, with each part's rows together instead.
fn sorted(mixed: &Weight, heads: usize, parts: &[usize]) -> Result<Weight> {
    let (mut runs, mut first) = (Vec::new(), 0);
    for share in parts.iter().map(|rows| rows / heads) {
        let starts = (first..mixed.rows()).step_by(mixed.rows() / heads);
        runs.extend(starts.map(|start| mixed.slice_rows(start..start + share)));
        first += share;
    }
    Ok(Weight::join(mixed.name(), runs.into_iter().collect::<pewter_graph::Result<_>>()?)?)
}

struct GatedAttention<'a>(Attention<'a>);

impl Mixer for GatedAttention<'_> {
    fn mix(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let TextConfig { width, heads, kv_heads, head_dim, .. } = self.0.config;
        // Each head's query is followed by its gate. All the queries go first, so that their rows are dense.
        let all = heads * head_dim;
        let mixed = g.weights.get("self_attn.q_proj.weight", &[2 * all, width])?;
        let sorted = g.weight(sorted(&mixed, heads, &[all, all])?);
        let both = g.linear(x, sorted, None)?;
        let k = g.heads("self_attn.k_proj", x, [kv_heads, head_dim], false)?;
        let v = g.heads("self_attn.v_proj", x, [kv_heads, head_dim], false)?;
        let (q, gate) = (g.slice(both, 1, 0..all)?, g.slice(both, 1, all..2 * all)?);
        let q = g.reshape(q, &[heads, head_dim])?;
        let attended = self.0.attend(g, [q, k, v])?;
        Ok(g.gated(gate, attended, Activation::Sigmoid)?)
    }

    fn projection(&self) -> (&'static str, bool) {
        self.0.projection()
    }
}
