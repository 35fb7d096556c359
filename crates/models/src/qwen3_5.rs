//! Qwen3.5: most layers have linear attention by the gated delta rule, and the others gated full attention.

use pewter_formats::{DecoderConfig, Qwen3_5Config, Result, Weights};
use pewter_graph::{Activation, Builder, Delta, Rope, Tensor, Weight};

use crate::layers::{gated_mlp, linear, rms_norm};
use crate::rope;

/// From the tokens' embeddings to the output rows before the final norm.
pub fn layers(
    g: &mut Builder,
    config: &DecoderConfig,
    own: &Qwen3_5Config,
    weights: &Weights,
    mut x: Tensor,
) -> Result<Tensor> {
    let DecoderConfig { width, ffn_width, norm_eps, .. } = *config;
    let rope = interleaved(rope::of(&config.rope), own.rope_sections);
    for (index, &is_linear) in own.linear.iter().enumerate() {
        let weights = weights.scope("layers").scope(index);
        let normed = rms_norm(g, &weights.scope("input_layernorm"), x, norm_eps)?;
        let (mut mixed, projection) = if is_linear {
            (linear_attention(g, config, own, &weights.scope("linear_attn"), normed)?, "linear_attn.out_proj")
        } else {
            (attention(g, config, &weights.scope("self_attn"), &rope, normed)?, "self_attn.o_proj")
        };
        if index + 1 == own.linear.len() {
            (mixed, x) = (g.select_outputs(mixed)?, g.select_outputs(x)?);
        }
        let update = linear(g, &weights.scope(projection), mixed, width, false)?;
        x = g.add(x, update)?;

        let normed = rms_norm(g, &weights.scope("post_attention_layernorm"), x, norm_eps)?;
        let update = gated_mlp(g, &weights.scope("mlp"), normed, ffn_width, Activation::Silu, false)?;
        x = g.add(x, update)?;
        g.next_layer();
    }
    Ok(x)
}

/// The pairs follow time, row and column in turn, and time once the other two have had their sections.
fn interleaved(rope: Rope, sections: [usize; 3]) -> Rope {
    let axis = |pair: usize| if pair / 3 < sections[pair % 3] { (pair % 3) as u8 } else { 0 };
    Rope { axes: Some((0..rope.frequencies.len()).map(axis).collect()), ..rope }
}

fn linear_attention(
    g: &mut Builder,
    config: &DecoderConfig,
    own: &Qwen3_5Config,
    weights: &Weights,
    x: Tensor,
) -> Result<Tensor> {
    let Qwen3_5Config { key_heads, value_heads: heads, head_dim, kernel_size, .. } = *own;
    let channels = (2 * key_heads + heads) * head_dim;
    let [qkv, z] = projections(g, weights, x, [("qkv", channels), ("z", heads * head_dim)], false)?;
    // As one matrix, these share a GPU's kernel with the two above.
    let [b, a] = projections(g, weights, x, [("b", heads), ("a", heads)], true)?;
    let rate = match weights.get_optional("rate", &[heads])? {
        Some(rate) => rate,
        None => weights.get("A_log", &[heads])?.map(|log| -log.exp())?,
    };
    let a_bias =
        weights.get_optional("dt", &[heads])?.map_or_else(|| weights.get("dt_bias", &[heads]), Ok)?;
    let delta = Delta {
        qkv,
        z,
        a,
        b,
        convolution: g.weight(
            weights.get("conv1d.weight", &[channels, 1, kernel_size])?.reshaped(&[channels, kernel_size])?,
        ),
        rate: g.weight(rate),
        a_bias: g.weight(a_bias),
        norm: g.weight(weights.get("norm.weight", &[head_dim])?),
        eps: config.norm_eps,
        key_heads,
        tiled: own.tiled_heads,
        state: g.recurrent_state(heads, head_dim, [channels, kernel_size])?,
    };
    Ok(g.gated_delta(delta)?)
}

/// Two projections of `x`, by their names and widths, whose matrices may be stored as one. If not, they are
/// made one where that is asked for and possible.
fn projections(
    g: &mut Builder,
    weights: &Weights,
    x: Tensor,
    parts: [(&str, usize); 2],
    join: bool,
) -> Result<[Tensor; 2]> {
    let ([(first, rows), (second, more)], width) = (parts, g.shape(x).last());
    let matrices =
        match weights.get_optional(&format!("in_proj_{first}_{second}.weight"), &[rows + more, width])? {
            Some(both) => vec![both],
            None => {
                let [a, b] =
                    parts.map(|(name, rows)| weights.get(&format!("in_proj_{name}.weight"), &[rows, width]));
                let (a, b) = (a?, b?);
                if join && a.dtype() == b.dtype() {
                    vec![Weight::join(a.name(), vec![a.clone(), b])?]
                } else {
                    vec![a, b]
                }
            }
        };
    let mut results = Vec::new();
    for matrix in matrices {
        let matrix = g.weight(matrix);
        results.push(g.linear(x, matrix, None)?);
    }
    Ok(match results[..] {
        [a, b] => [a, b],
        _ => [g.slice(results[0], 1, 0..rows)?, g.slice(results[0], 1, rows..rows + more)?],
    })
}

/// Up to the output projection.
fn attention(
    g: &mut Builder,
    config: &DecoderConfig,
    weights: &Weights,
    rope: &Rope,
    x: Tensor,
) -> Result<Tensor> {
    let DecoderConfig { width, heads, kv_heads, head_dim, norm_eps, .. } = *config;
    // Each head's query is followed by its gate. All the queries go first, so that their rows are dense.
    let (all, mixed) = (heads * head_dim, weights.get("q_proj.weight", &[2 * heads * head_dim, width])?);
    let starts = [0, head_dim].into_iter().flat_map(|first| (first..2 * all).step_by(2 * head_dim));
    let parts =
        starts.map(|start| mixed.slice_rows(start..start + head_dim)).collect::<pewter_graph::Result<_>>()?;
    let sorted = g.weight(Weight::join(mixed.name(), parts)?);
    let both = g.linear(x, sorted, None)?;
    let k = linear(g, &weights.scope("k_proj"), x, kv_heads * head_dim, false)?;
    let v = linear(g, &weights.scope("v_proj"), x, kv_heads * head_dim, false)?;
    let (q, gate) = (g.slice(both, 1, 0..all)?, g.slice(both, 1, all..all + all)?);
    let (q, k) = (g.reshape(q, &[heads, head_dim])?, g.reshape(k, &[kv_heads, head_dim])?);
    let v = g.reshape(v, &[kv_heads, head_dim])?;

    let q = rms_norm(g, &weights.scope("q_norm"), q, norm_eps)?;
    let k = rms_norm(g, &weights.scope("k_norm"), k, norm_eps)?;
    let (q, k) = (g.rope(q, rope)?, g.rope(k, rope)?);
    let state = g.kv_state(kv_heads, head_dim)?;
    g.cache_write(k, v, state)?;
    let attended = g.attention(q, state, 1.0 / (head_dim as f32).sqrt(), None)?;
    let attended = g.reshape(attended, &[all])?;
    Ok(g.gated(gate, attended, Activation::Sigmoid)?)
}
