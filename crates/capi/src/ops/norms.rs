//! Ops that reduce over a vector or a group of them.

use super::run;
use crate::status::pewter_status;
use crate::tensor::{operand, optional, pewter_tensor};

/// Softmax over the last dimension. Minus infinity gives 0, even where the whole vector is that.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_softmax(
    x: Option<&pewter_tensor>,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| Ok(ops.softmax(x)?))
}

/// x / sqrt(mean(x^2) + eps) * weight over the last dimension. `weight` is broadcast, and may be NULL. On
/// [tokens, heads, size] it is the per-head norm of queries and keys.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_rms_norm(
    x: Option<&pewter_tensor>,
    weight: Option<&pewter_tensor>,
    eps: f32,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| Ok(ops.rms_norm(x, optional(weight), eps)?))
}

/// (x - mean) / sqrt(variance + eps) * weight + bias over the last dimension. `weight` and `bias` are
/// broadcast, and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_layer_norm(
    x: Option<&pewter_tensor>,
    weight: Option<&pewter_tensor>,
    bias: Option<&pewter_tensor>,
    eps: f32,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| Ok(ops.layer_norm(x, optional(weight), optional(bias), eps)?))
}

/// AdaLN: a layer norm without weights, times 1 + scale, plus `shift`, both broadcast. `shift` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_ada_layer_norm(
    x: Option<&pewter_tensor>,
    scale: Option<&pewter_tensor>,
    shift: Option<&pewter_tensor>,
    eps: f32,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| {
        Ok(ops.ada_layer_norm(x, operand("scale", scale)?, optional(shift), eps)?)
    })
}

/// Normalises x, [batch, channels, ..], over each of `groups` runs of channels, and applies a weight and a
/// bias of [channels], which may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_group_norm(
    x: Option<&pewter_tensor>,
    groups: usize,
    weight: Option<&pewter_tensor>,
    bias: Option<&pewter_tensor>,
    eps: f32,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| Ok(ops.group_norm(x, groups, optional(weight), optional(bias), eps)?))
}
