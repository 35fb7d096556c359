//! Gemma 4 E2B and E4B: sliding and full attention, a norm after each block as well as before, an embedding
//! for each layer, and last layers that read the keys and values of earlier ones.
//!
//! Nothing later depends on those last layers, so they run only for the output rows.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use pewter_formats::{DecoderConfig, Gemma4Config, Result, RopeScaling, Weights};
use pewter_graph::{Activation, Builder, Function, Norm, Rope, StateId, Tensor, Weight};

use crate::layers::{gated_mlp, linear, rms_norm};
use crate::rope;

/// What the layers with one window share.
struct Kind {
    head_dim: usize,
    rope: Rope,
    window: Option<usize>,
    /// The latest one's cache.
    state: Option<StateId>,
}

/// From the tokens' embeddings to the output rows before the final norm.
pub fn layers(
    g: &mut Builder,
    config: &DecoderConfig,
    own: &Gemma4Config,
    weights: &Weights,
    mut x: Tensor,
) -> Result<Tensor> {
    let DecoderConfig { width, norm_eps: eps, .. } = *config;
    if !matches!(own.full_rope.scaling, RopeScaling::Proportional { .. }) {
        // A GGUF has only this table to say which pairs turn.
        weights.get("rope_divisors.weight", &[own.full_rope.dims / 2])?;
    }
    let (full_rope, mut kinds) = (rope::load(&own.full_rope, weights)?, HashMap::new());
    let mut per_layer =
        (own.per_layer_width > 0).then(|| per_layer_inputs(g, config, own, weights, x)).transpose()?;
    for (index, layer) in config.layers.iter().enumerate() {
        let weights = weights.scope("layers").scope(index);
        let kind = kinds.entry(layer.window).or_insert_with(|| match layer.window {
            Some(_) => Kind {
                head_dim: config.head_dim,
                rope: rope::of(&config.rope),
                window: layer.window,
                state: None,
            },
            None => Kind { head_dim: own.full_head_dim, rope: full_rope.clone(), window: None, state: None },
        });
        let normed = rms_norm(g, &weights.scope("input_layernorm"), x, eps)?;
        let mut attended =
            attention(g, config, &weights.scope("self_attn"), kind, index < own.caching_layers, normed)?;
        if index + 1 == own.caching_layers {
            (attended, x) = (g.select_outputs(attended)?, g.select_outputs(x)?);
            per_layer = per_layer.map(|all| g.select_outputs(all)).transpose()?;
        }
        let update =
            linear(g, &weights.scope("self_attn.o_proj"), attended, width, config.biases.attention_output)?;
        x = add_normed(g, &weights.scope("post_attention_layernorm"), x, update, eps)?;

        let normed = rms_norm(g, &weights.scope("pre_feedforward_layernorm"), x, eps)?;
        let update =
            gated_mlp(g, &weights.scope("mlp"), normed, own.ffn_widths[index], Activation::GeluTanh, false)?;
        x = add_normed(g, &weights.scope("post_feedforward_layernorm"), x, update, eps)?;

        if let Some(all) = per_layer {
            let input = g.slice(
                all,
                1,
                index * own.per_layer_width..index * own.per_layer_width + own.per_layer_width,
            )?;
            let gate = linear(g, &weights.scope("per_layer_input_gate"), x, own.per_layer_width, false)?;
            let gated = g.gated(gate, input, Activation::GeluTanh)?;
            let update = linear(g, &weights.scope("per_layer_projection"), gated, width, false)?;
            x = add_normed(g, &weights.scope("post_per_layer_input_norm"), x, update, eps)?;
        }
        x = g.map(Function::Scale(weights.get("layer_scalar", &[1])?.to_f32()?[0]), &[x])?;
        g.next_layer();
    }
    Ok(x)
}

/// Squeezes logits into `-cap..cap`.
pub fn cap_logits(g: &mut Builder, logits: Tensor, cap: f32) -> Result<Tensor> {
    let steps = [Function::Scale(1.0 / cap), Function::Activate(Activation::Tanh), Function::Scale(cap)];
    Ok(steps.into_iter().try_fold(logits, |x, function| g.map(function, &[x]))?)
}

/// `[tokens, layers * per_layer_width]`: the sum, over √2, of a row of a table and a projection of `x`.
fn per_layer_inputs(
    g: &mut Builder,
    config: &DecoderConfig,
    own: &Gemma4Config,
    weights: &Weights,
    x: Tensor,
) -> Result<Tensor> {
    let (layers, each) = (config.layers.len(), own.per_layer_width);
    let table = g.weight(weights.get("embed_tokens_per_layer.weight", &[config.vocabulary, layers * each])?);
    let rows = g.host_rows(table)?;
    let projected = linear(g, &weights.scope("per_layer_model_projection"), x, layers * each, false)?;
    let projected = g.reshape(projected, &[layers, each])?;
    let scale = g.weight(
        weights.get("per_layer_projection_norm.weight", &[each])?.map(|scale| scale * FRAC_1_SQRT_2)?,
    );
    // The projection is meant to be divided by the root of the width first, which only the epsilon feels.
    let normed = g.rms_norm(projected, scale, config.norm_eps * config.width as f32)?;
    let normed = g.reshape(normed, &[layers * each])?;
    Ok(g.map(Function::AddScaled((each as f32).sqrt() * FRAC_1_SQRT_2), &[normed, rows])?)
}

/// `x + rms_norm(update)`.
fn add_normed(g: &mut Builder, weights: &Weights, x: Tensor, update: Tensor, eps: f32) -> Result<Tensor> {
    let scale = g.weight(weights.get("weight", &[g.shape(x).last()])?.map(|scale| scale)?);
    Ok(g.norm(update, Norm { shift: Some(x), ..Norm::rms(Some(scale), eps) })?)
}

/// Up to the output projection. A layer that `caches` makes keys and values.
fn attention(
    g: &mut Builder,
    config: &DecoderConfig,
    weights: &Weights,
    kind: &mut Kind,
    caches: bool,
    x: Tensor,
) -> Result<Tensor> {
    let (DecoderConfig { heads, kv_heads, norm_eps: eps, biases, .. }, head_dim) = (config, kind.head_dim);
    let project = |g: &mut Builder, name: &str, heads: usize| -> Result<Tensor> {
        let flat = linear(g, &weights.scope(name), x, heads * head_dim, biases.qkv)?;
        Ok(g.reshape(flat, &[heads, head_dim])?)
    };
    let query = |g: &mut Builder, q: Tensor| -> Result<Tensor> {
        let q = rms_norm(g, &weights.scope("q_norm"), q, *eps)?;
        Ok(g.rope(q, &kind.rope)?)
    };
    let q = project(g, "q_proj", *heads)?;
    let (q, state) = match kind.state.filter(|_| !caches) {
        Some(state) => {
            // Checkpoints ship these all the same.
            ["k_proj", "v_proj", "k_norm"].into_iter().for_each(|name| weights.scope(name).pass_over());
            (query(g, q)?, state)
        }
        None => {
            let (k, v) = (project(g, "k_proj", *kv_heads)?, project(g, "v_proj", *kv_heads)?);
            let ones = g.weight(Weight::from_f32("v_norm", &[head_dim], &vec![1.0; head_dim])?);
            let (k, v) = (rms_norm(g, &weights.scope("k_norm"), k, *eps)?, g.rms_norm(v, ones, *eps)?);
            let (k, q) = (g.rope(k, &kind.rope)?, query(g, q)?);
            let state = match kind.window {
                Some(window) => g.ring_state(*kv_heads, head_dim, window)?,
                None => g.kv_state(*kv_heads, head_dim)?,
            };
            g.cache_write(k, v, state)?;
            (q, state)
        }
    };
    kind.state = Some(state);
    let attended = g.attention(q, state, 1.0, kind.window)?;
    Ok(g.reshape(attended, &[heads * head_dim])?)
}
