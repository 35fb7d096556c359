//! Ops together with their weights, for every architecture to share.

use pewter_formats::{Result, Weights};
use pewter_graph::{Activation, Builder, Tensor};

use super::Linear;

/// Projects each row of `x` to `width`.
pub fn linear(g: &mut Builder, weights: &Weights, x: Tensor, width: usize, bias: bool) -> Result<Tensor> {
    Linear::load(g, weights, [g.shape(x).last(), width], bias)?.apply(g, x)
}

pub fn rms_norm(g: &mut Builder, weights: &Weights, x: Tensor, eps: f32) -> Result<Tensor> {
    let weight = weights.get("weight", &[g.shape(x).last()])?;
    let weight = g.weight(weight);
    Ok(g.rms_norm(x, weight, eps)?)
}

/// The gated feed-forward block, `width` wide inside.
pub fn gated_mlp(
    g: &mut Builder,
    weights: &Weights,
    x: Tensor,
    width: usize,
    activation: Activation,
    bias: bool,
) -> Result<Tensor> {
    let outer_width = g.shape(x).last();
    let gate = linear(g, &weights.scope("gate_proj"), x, width, bias)?;
    let up = linear(g, &weights.scope("up_proj"), x, width, bias)?;
    let hidden = g.gated(gate, up, activation)?;
    linear(g, &weights.scope("down_proj"), hidden, outer_width, bias)
}
