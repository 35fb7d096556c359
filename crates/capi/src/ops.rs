//! The ops on tensors, and where their results go.

use std::ffi::c_int;

use pewter::tensor::{Activation, AttentionOptions, Conv2dOptions, HeadLayout, Ops, RopePairs, Tensor};

use crate::arguments::{Builder, array, choose, given, unless_zero};
use crate::rope_table::pewter_rope_table;
use crate::sized::{self, Extensible};
use crate::status::{Result, call, invalid, pewter_status, require};
use crate::tensor::{operand, operands, optional, pewter_tensor};

/// Runs an op on the device of its first operand, into `*result` or else into a new handle there.
fn run(
    (name, first): (&str, Option<&pewter_tensor>),
    result: Option<&mut Option<Box<pewter_tensor>>>,
    op: impl FnOnce(&Ops, &Tensor) -> Result<Tensor>,
) -> pewter_status {
    call(|| deliver(operand(name, first)?, result, op))
}

fn deliver(
    first: &Tensor,
    result: Option<&mut Option<Box<pewter_tensor>>>,
    op: impl FnOnce(&Ops, &Tensor) -> Result<Tensor>,
) -> Result {
    let (device, result) = (first.device(), given("result", result)?);
    match result.as_deref() {
        Some(output) => drop(op(&device.output(&output.tensor), first)?),
        None => *result = Some(Box::new(op(&device, first)?.into())),
    }
    Ok(())
}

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

/// How a convolution moves over its input.
#[repr(C)]
pub struct pewter_conv2d_options {
    pub size: usize,
    /// The step along the height. The default is 1.
    pub stride_down: usize,
    /// The step along the width. The default is 1.
    pub stride_across: usize,
    /// Rows of zeros above.
    pub pad_top: usize,
    /// Rows of zeros below.
    pub pad_bottom: usize,
    /// Columns of zeros on the left.
    pub pad_left: usize,
    /// Columns of zeros on the right.
    pub pad_right: usize,
}

// SAFETY: numbers after a size, with no padding.
unsafe impl Extensible for pewter_conv2d_options {}

/// # Safety
/// As for [`sized::read`].
pub(crate) unsafe fn conv2d_options(options: *const pewter_conv2d_options) -> Result<Conv2dOptions> {
    // SAFETY: the caller vouches for it.
    let options = unsafe { sized::read("options", options) }?;
    Ok(Conv2dOptions::new()
        .stride(options.stride_down.max(1), options.stride_across.max(1))
        .uneven_padding([options.pad_top, options.pad_bottom], [options.pad_left, options.pad_right]))
}

/// The product of [.., m, k] and [.., k, n]. Leading dimensions are a batch, and are broadcast. Views give
/// transposes, leading dimensions and batch strides without a copy.
///
/// Two F32 operands are multiplied in f32. Otherwise a GPU with matrix units rounds both to 11 significant
/// bits, without overflow. The same holds for the other products and for convolution.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_matmul(
    a: Option<&pewter_tensor>,
    b: Option<&pewter_tensor>,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("a", a), result, |ops, a| Ok(ops.matmul(a, operand("b", b)?)?))
}

/// alpha * a b + beta * c, as pewter_matmul() and with c broadcast. When beta is 0, c is not read and may
/// be NULL. For BLAS's form, make c the result too.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_gemm(
    alpha: f32,
    a: Option<&pewter_tensor>,
    b: Option<&pewter_tensor>,
    beta: f32,
    c: Option<&pewter_tensor>,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("a", a), result, |ops, a| Ok(ops.gemm(alpha, a, operand("b", b)?, beta, optional(c))?))
}

/// x times the transpose of `weight`, plus `bias`: for [.., k], [n, k] and [n]. `bias` may be NULL. With a
/// weight of a block type, x may be rounded to 8 bits, with a scale for each 32 or fewer.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_linear(
    x: Option<&pewter_tensor>,
    weight: Option<&pewter_tensor>,
    bias: Option<&pewter_tensor>,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| Ok(ops.linear(x, operand("weight", weight)?, optional(bias))?))
}

/// The rows of `table` that `ids` names: [count, width]. From a block type a new result is F32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_embedding(
    table: Option<&pewter_tensor>,
    ids: *const u32,
    count: usize,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    let ids = || unsafe { array("ids", ids, count) };
    run(("table", table), result, |ops, table| Ok(ops.embedding(table, ids()?)?))
}

/// Convolves x, [batch, in, height, width], with `weight`, [out, in, rows, columns], and adds a bias of
/// [out], as PyTorch's conv2d does. `bias` and `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_conv2d(
    x: Option<&pewter_tensor>,
    weight: Option<&pewter_tensor>,
    bias: Option<&pewter_tensor>,
    options: *const pewter_conv2d_options,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| {
        // SAFETY: the header's rules.
        let options = unsafe { conv2d_options(options) }?;
        Ok(ops.conv2d(x, operand("weight", weight)?, optional(bias), &options)?)
    })
}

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

/// The order of a tensor's last three dimensions: PEWTER_TOKENS_FIRST or PEWTER_HEADS_FIRST. A batch may
/// come before them.
pub type pewter_head_layout = i32;

/// pewter_head_layout: [tokens, heads, size], as a linear layer's result is once reshaped.
pub const PEWTER_TOKENS_FIRST: pewter_head_layout = 0;
/// [heads, tokens, size], as PyTorch's attention takes.
pub const PEWTER_HEADS_FIRST: pewter_head_layout = 1;

/// Which two elements of a head form pair i: PEWTER_ROPE_HALVES or PEWTER_ROPE_ADJACENT.
pub type pewter_rope_pairing = i32;

/// pewter_rope_pairing: i and i plus the number of pairs, as in Llama and Qwen.
pub const PEWTER_ROPE_HALVES: pewter_rope_pairing = 0;
/// 2i and 2i + 1, as in Flux.
pub const PEWTER_ROPE_ADJACENT: pewter_rope_pairing = 1;

/// The choices of attention. By default every query sees every key. There is at most one mask.
#[repr(C)]
pub struct pewter_attention_options {
    pub size: usize,
    /// What scores are multiplied by. The default is one over the square root of the head size.
    pub scale: f32,
    /// Hides later keys. The last query lines up with the last key, so that a few new queries can attend
    /// to a longer cache.
    pub causal: c_int,
    /// Hides the keys where this, of [keys] or [batch, keys], is 0.
    pub padding_mask: *const pewter_tensor,
    /// Hides a key from a query where this, broadcast to [batch, heads, queries, keys], is 0.
    pub mask: *const pewter_tensor,
}

// SAFETY: numbers and pointers after a size, with no padding.
unsafe impl Extensible for pewter_attention_options {}

pub(crate) fn head_layout(layout: pewter_head_layout) -> Result<HeadLayout> {
    let layouts =
        [(PEWTER_TOKENS_FIRST, HeadLayout::TokensFirst), (PEWTER_HEADS_FIRST, HeadLayout::HeadsFirst)];
    choose("layout", layout, &layouts, "PEWTER_TOKENS_FIRST or PEWTER_HEADS_FIRST")
}

pub(crate) fn rope_pairs(pairing: pewter_rope_pairing) -> Result<RopePairs> {
    let pairings = [(PEWTER_ROPE_HALVES, RopePairs::Halves), (PEWTER_ROPE_ADJACENT, RopePairs::Adjacent)];
    choose("pairing", pairing, &pairings, "PEWTER_ROPE_HALVES or PEWTER_ROPE_ADJACENT")
}

/// `host_padding` is the padding mask that a one-call form was given.
///
/// # Safety
/// As for [`sized::read`], and its masks are null or live handles.
pub(crate) unsafe fn attention_options(
    options: *const pewter_attention_options,
    layout: pewter_head_layout,
    host_padding: Option<&Tensor>,
) -> Result<AttentionOptions> {
    // SAFETY: the caller vouches for it.
    let options = unsafe { sized::read("options", options) }?;
    // SAFETY: as above.
    let [padding, mask] = [options.padding_mask, options.mask].map(|mask| optional(unsafe { mask.as_ref() }));
    let masks = [padding, host_padding, mask].into_iter().flatten().count();
    require!(masks <= 1, "attention was given {masks} masks; multiply them into one");
    Ok(AttentionOptions::new()
        .layout(head_layout(layout)?)
        .causal(options.causal != 0)
        .with(unless_zero(options.scale), AttentionOptions::scale)
        .with(padding.or(host_padding), AttentionOptions::padding_mask)
        .with(mask, AttentionOptions::mask))
}

/// softmax(scale * q k^T) v for each head, without ever storing the scores. `layout` is that of q, k, v and
/// the result. `options` may be NULL.
///
/// k and v may have more or fewer tokens than q, and fewer heads: consecutive query heads then share one.
/// The heads of v may have another size. A query that sees no key gives zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_attention(
    q: Option<&pewter_tensor>,
    k: Option<&pewter_tensor>,
    v: Option<&pewter_tensor>,
    layout: pewter_head_layout,
    options: *const pewter_attention_options,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("q", q), result, |ops, q| {
        // SAFETY: the header's rules.
        let options = unsafe { attention_options(options, layout, None) }?;
        Ok(ops.attention(q, operand("k", k)?, operand("v", v)?, &options)?)
    })
}

/// Turns each pair (a, b) of each head into (a cos - b sin, a sin + b cos), with its token's row of
/// `table`. Elements past the table's pairs are left as they are.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_rope(
    x: Option<&pewter_tensor>,
    table: Option<&pewter_rope_table>,
    pairing: pewter_rope_pairing,
    layout: pewter_head_layout,
    result: Option<&mut Option<Box<pewter_tensor>>>,
) -> pewter_status {
    run(("x", x), result, |ops, x| {
        Ok(ops.rope(x, &given("table", table)?.0, rope_pairs(pairing)?, head_layout(layout)?)?)
    })
}
