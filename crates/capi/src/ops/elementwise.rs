//! Ops that compute or move each element by itself.

use pewter::tensor::Activation;

use super::{deliver, run};
use crate::status::{Result, call, invalid, pewter_status, require};
use crate::tensor::{operand, operands, pewter_tensor};

/// A function of one element, such as PEWTER_SILU. Where one is passed, `slope` follows, which is 0 for all
/// but PEWTER_LEAKY_RELU.
pub type pewter_activation = i32;

/// pewter_activation: x * sigmoid(x).
pub const PEWTER_SILU: pewter_activation = 0;
/// GELU with the error function.
pub const PEWTER_GELU: pewter_activation = 1;
/// GELU as approximated with tanh.
pub const PEWTER_GELU_TANH: pewter_activation = 2;
/// 1 / (1 + exp(-x)).
pub const PEWTER_SIGMOID: pewter_activation = 3;
/// The hyperbolic tangent.
pub const PEWTER_TANH: pewter_activation = 4;
/// x, times `slope` where it is negative. A slope of 0 is ReLU.
pub const PEWTER_LEAKY_RELU: pewter_activation = 5;

pub(crate) fn function(activation: pewter_activation, slope: f32) -> Result<Activation> {
    let function = match activation {
        PEWTER_SILU => Activation::Silu,
        PEWTER_GELU => Activation::Gelu,
        PEWTER_GELU_TANH => Activation::GeluTanh,
        PEWTER_SIGMOID => Activation::Sigmoid,
        PEWTER_TANH => Activation::Tanh,
        PEWTER_LEAKY_RELU => return Ok(Activation::LeakyRelu(slope)),
        _ => return Err(invalid(format_args!("`activation` is {activation}; use one such as PEWTER_SILU"))),
    };
    require!(slope == 0.0, "`slope` is {slope}, but only PEWTER_LEAKY_RELU has one; make it 0");
    Ok(function)
}

/// A copy of x. From one slice into another it copies a region, and into another type it converts.
///
/// This and the functions up to pewter_rope() are the ops. Each is queued without waiting, and has the
/// `result` that the top of this file describes. Operands may be any views on one device, and may mix F32,
/// F16 and BF16; sums are f32. "Broadcast" is NumPy's rule: shapes are matched from their last dimension,
/// and one that is missing or is 1 repeats.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_copy(
    x: Option<&pewter_tensor>,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| Ok(ops.copy(x)?))
}

/// a + b, broadcast.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_add(
    a: Option<&pewter_tensor>,
    b: Option<&pewter_tensor>,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("a", a), result, |ops, a| Ok(ops.add(a, operand("b", b)?)?))
}

/// a * b, broadcast.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_mul(
    a: Option<&pewter_tensor>,
    b: Option<&pewter_tensor>,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("a", a), result, |ops, a| Ok(ops.mul(a, operand("b", b)?)?))
}

/// factor * x.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_scale(
    x: Option<&pewter_tensor>,
    factor: f32,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| Ok(ops.scale(x, factor)?))
}

/// a + factor * b, broadcast.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_add_scaled(
    a: Option<&pewter_tensor>,
    b: Option<&pewter_tensor>,
    factor: f32,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("a", a), result, |ops, a| Ok(ops.add_scaled(a, operand("b", b)?, factor)?))
}

/// x + gate * update, broadcast: the residual of a diffusion block.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_add_gated(
    x: Option<&pewter_tensor>,
    gate: Option<&pewter_tensor>,
    update: Option<&pewter_tensor>,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| {
        Ok(ops.add_gated(x, operand("gate", gate)?, operand("update", update)?)?)
    })
}

/// activation(x).
#[unsafe(no_mangle)]
pub extern "C" fn pewter_activate(
    x: Option<&pewter_tensor>,
    activation: pewter_activation,
    slope: f32,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| Ok(ops.activate(x, function(activation, slope)?)?))
}

/// activation(gate) * up, broadcast: SwiGLU with PEWTER_SILU.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_gated(
    gate: Option<&pewter_tensor>,
    up: Option<&pewter_tensor>,
    activation: pewter_activation,
    slope: f32,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("gate", gate), result, |ops, gate| {
        Ok(ops.gated(gate, operand("up", up)?, function(activation, slope)?)?)
    })
}

/// `parts` one after another along `axis`. Their other dimensions must be equal. They are only read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_concat(
    parts: *const *mut pewter_tensor,
    count: usize,
    axis: usize,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    call(|| {
        require!(count > 0, "`count` is 0; give at least one tensor to concatenate");
        // SAFETY: the header's rules.
        let parts = unsafe { operands("parts", parts, count) }?;
        deliver(parts[0], result, |ops, _| Ok(ops.concat(&parts, axis)?))
    })
}

/// Doubles the last two dimensions by repeating each element: nearest-neighbour upsampling.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_upsample_2x(
    x: Option<&pewter_tensor>,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| Ok(ops.upsample_2x(x)?))
}
