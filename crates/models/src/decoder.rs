//! Llama, Mistral, Qwen2 and Qwen3: one pre-norm decoder. They differ in their biases and windows, and
//! in that Qwen3 normalises each head of q and k.
//!
//! The GPU fuses neighbouring ops, so the order in which they are recorded matters for speed.

use pewter_formats::{Architecture, DecoderConfig, Result, Weights};
use pewter_graph::{Activation, Builder, Rope, Tensor};

use crate::layers::{gated_mlp, linear, rms_norm};
use crate::rope;

/// How the tokens of a layer find one another.
#[derive(Clone, Copy)]
pub enum AttentionMode<'a> {
    /// Through the cache, at the positions that a step gives them.
    Cached(&'a Rope),
    /// They are one whole sequence, with a row of `cos` and `sin` each. Those where `mask` is 0 are padding, which
    /// no token sees.
    Masked { cos: Tensor, sin: Tensor, mask: Tensor },
}

/// From the tokens' embeddings to the output rows before the final norm.
pub fn layers(g: &mut Builder, config: &DecoderConfig, weights: &Weights, mut x: Tensor) -> Result<Tensor> {
    let rope = rope::load(&config.rope, weights)?;
    for index in 0..config.layers.len() {
        x = layer(g, config, &weights.scope("layers").scope(index), AttentionMode::Cached(&rope), index, x)?;
        g.next_layer();
    }
    Ok(x)
}

pub fn layer(
    g: &mut Builder,
    config: &DecoderConfig,
    weights: &Weights,
    mode: AttentionMode,
    index: usize,
    mut x: Tensor,
) -> Result<Tensor> {
    let DecoderConfig { width, ffn_width, norm_eps, biases, .. } = *config;
    let self_attn = weights.scope("self_attn");

    let normed = rms_norm(g, &weights.scope("input_layernorm"), x, norm_eps)?;
    let mut attended = attention(g, config, &self_attn, mode, config.layers[index].window, normed)?;
    if index + 1 == config.layers.len() && matches!(mode, AttentionMode::Cached(_)) {
        // Every token's keys and values are stored by now, so only the output rows need the rest.
        attended = g.select_outputs(attended)?;
        x = g.select_outputs(x)?;
    }
    let update = linear(g, &self_attn.scope("o_proj"), attended, width, biases.attention_output)?;
    let x = g.add(x, update)?;

    let normed = rms_norm(g, &weights.scope("post_attention_layernorm"), x, norm_eps)?;
    let update = gated_mlp(g, &weights.scope("mlp"), normed, ffn_width, Activation::Silu, biases.mlp)?;
    Ok(g.add(x, update)?)
}

/// Attention up to its output projection: `[tokens, heads * head_dim]`.
fn attention(
    g: &mut Builder,
    config: &DecoderConfig,
    weights: &Weights,
    mode: AttentionMode,
    window: Option<usize>,
    x: Tensor,
) -> Result<Tensor> {
    let DecoderConfig { heads, kv_heads, head_dim, norm_eps, biases, .. } = *config;
    let mut project = |name: &str, heads: usize| -> Result<Tensor> {
        let flat = linear(g, &weights.scope(name), x, heads * head_dim, biases.qkv)?;
        Ok(g.reshape(flat, &[heads, head_dim])?)
    };
    let mut q = project("q_proj", heads)?;
    let mut k = project("k_proj", kv_heads)?;
    let v = project("v_proj", kv_heads)?;
    if config.architecture == Architecture::Qwen3 {
        q = rms_norm(g, &weights.scope("q_norm"), q, norm_eps)?;
        k = rms_norm(g, &weights.scope("k_norm"), k, norm_eps)?;
    }
    let scale = 1.0 / (head_dim as f32).sqrt();
    let attended = match mode {
        AttentionMode::Cached(rope) => {
            let (q, k) = (g.rope(q, rope)?, g.rope(k, rope)?);
            let state = g.kv_state(kv_heads, head_dim)?;
            g.cache_write(k, v, state)?;
            g.attention(q, state, scale, window)?
        }
        AttentionMode::Masked { cos, sin, mask } => {
            let pairs = config.rope.pairs;
            let (q, k) = (g.rotate(q, cos, sin, pairs)?, g.rotate(k, cos, sin, pairs)?);
            g.attend_rows([q, k, v], Some(mask), scale, true)?
        }
    };
    Ok(g.reshape(attended, &[heads * head_dim])?)
}
