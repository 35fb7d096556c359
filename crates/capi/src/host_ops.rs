//! The other ops on host arrays: upload, run, read.

use pewter::tensor::{Device, HeadLayout, Tensor};

use crate::arguments::{array, array_mut, check_array, product};
use crate::device::{opened, pewter_device};
use crate::ops::{
    attention_options, conv2d_options, function, head_layout, pewter_activation, pewter_attention_options,
    pewter_conv2d_options, pewter_head_layout, pewter_rope_pairing, rope_pairs,
};
use crate::rope_table::from_values;
use crate::status::{Result, call, pewter_status, require};

/// # Safety
/// Unless it is null, `values` points to an array of `dims`.
unsafe fn upload(device: &Device, name: &str, values: *const f32, dims: &[usize]) -> Result<Tensor> {
    // SAFETY: the caller vouches for it.
    Ok(device.tensor(unsafe { array(name, values, product(name, dims)?) }?, dims)?)
}

/// # Safety
/// As for [`upload`].
unsafe fn optional(device: &Device, name: &str, start: *const f32, dims: &[usize]) -> Result<Option<Tensor>> {
    // SAFETY: the caller vouches for it.
    (!start.is_null()).then(|| unsafe { upload(device, name, start, dims) }).transpose()
}

/// Makes one submission of `op`, and reads its result. No input is borrowed by then, so `out` may be one.
///
/// # Safety
/// Unless it is null, `out` has room for the result.
unsafe fn run(
    device: Option<&pewter_device>,
    out: *mut f32,
    op: impl FnOnce(&Device) -> Result<Tensor>,
) -> pewter_status {
    call(|| {
        let device = opened(device)?;
        check_array("out", out, 1)?;
        let batch = device.batch();
        let result = op(device)?;
        // SAFETY: the caller vouches for it.
        result.read(unsafe { array_mut("out", out, result.len()) }?)?;
        Ok(batch.end()?)
    })
}

fn arranged(layout: HeadLayout, [batch, tokens, heads, size]: [usize; 4]) -> [usize; 4] {
    if layout == HeadLayout::HeadsFirst { [batch, heads, tokens, size] } else { [batch, tokens, heads, size] }
}

/// pewter_conv2d() on host arrays. x is [batch, in_channels, height, width] and `weight` is
/// [out_channels, in_channels, rows, columns]. `bias` and `options` may be NULL.
///
/// `out` is [batch, out_channels, (pad_top + height + pad_bottom - rows) / stride_down + 1, the same across],
/// and `out_count` must be the number of its elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_conv2d(
    device: Option<&pewter_device>,
    x: *const f32,
    weight: *const f32,
    bias: *const f32,
    batch: usize,
    in_channels: usize,
    height: usize,
    width: usize,
    out_channels: usize,
    rows: usize,
    columns: usize,
    options: *const pewter_conv2d_options,
    out: *mut f32,
    out_count: usize,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let x = upload(device, "x", x, &[batch, in_channels, height, width])?;
            let weight = upload(device, "weight", weight, &[out_channels, in_channels, rows, columns])?;
            let bias = optional(device, "bias", bias, &[out_channels])?;
            let result = device.conv2d(&x, &weight, bias.as_ref(), &conv2d_options(options)?)?;
            require!(result.len() == out_count, "`out_count` is {out_count}, but the result is {result}");
            Ok(result)
        })
    }
}

/// pewter_attention() on host arrays. With PEWTER_TOKENS_FIRST, q and `out` are [batch, queries, heads, size],
/// and k and v are [batch, keys, kv_heads, size]. `padding_mask` is [batch, keys] and hides keys where it is
/// 0. It and `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_attention(
    device: Option<&pewter_device>,
    q: *const f32,
    k: *const f32,
    v: *const f32,
    padding_mask: *const f32,
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    kv_heads: usize,
    size: usize,
    layout: pewter_head_layout,
    options: *const pewter_attention_options,
    out: *mut f32,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let order = head_layout(layout)?;
            let kv_dims = arranged(order, [batch, keys, kv_heads, size]);
            let q = upload(device, "q", q, &arranged(order, [batch, queries, heads, size]))?;
            let k = upload(device, "k", k, &kv_dims)?;
            let v = upload(device, "v", v, &kv_dims)?;
            let padding_mask = optional(device, "padding_mask", padding_mask, &[batch, keys])?;
            Ok(device.attention(&q, &k, &v, &attention_options(options, layout, padding_mask.as_ref())?)?)
        })
    }
}

/// pewter_rope() on host arrays. With PEWTER_TOKENS_FIRST, x and `out` are [batch, tokens, heads, size].
/// `cosines` and `sines` are [tokens, pairs].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_rope(
    device: Option<&pewter_device>,
    x: *const f32,
    cosines: *const f32,
    sines: *const f32,
    batch: usize,
    tokens: usize,
    heads: usize,
    size: usize,
    pairs: usize,
    pairing: pewter_rope_pairing,
    layout: pewter_head_layout,
    out: *mut f32,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let (pairing, layout) = (rope_pairs(pairing)?, head_layout(layout)?);
            let x = upload(device, "x", x, &arranged(layout, [batch, tokens, heads, size]))?;
            let table = from_values(device, cosines, sines, tokens, pairs)?;
            Ok(device.output(&x).rope(&x, &table, pairing, layout)?)
        })
    }
}

/// pewter_softmax() on host arrays. x and `out` are [rows, width].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_softmax(
    device: Option<&pewter_device>,
    x: *const f32,
    rows: usize,
    width: usize,
    out: *mut f32,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let x = upload(device, "x", x, &[rows, width])?;
            Ok(device.output(&x).softmax(&x)?)
        })
    }
}

/// pewter_rms_norm() on host arrays. x and `out` are [rows, width], and `weight` is [width] or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_rms_norm(
    device: Option<&pewter_device>,
    x: *const f32,
    weight: *const f32,
    rows: usize,
    width: usize,
    eps: f32,
    out: *mut f32,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let x = upload(device, "x", x, &[rows, width])?;
            let weight = optional(device, "weight", weight, &[width])?;
            Ok(device.output(&x).rms_norm(&x, weight.as_ref(), eps)?)
        })
    }
}

/// pewter_layer_norm() on host arrays. x and `out` are [rows, width], and `weight` and `bias` are [width] or
/// NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_layer_norm(
    device: Option<&pewter_device>,
    x: *const f32,
    weight: *const f32,
    bias: *const f32,
    rows: usize,
    width: usize,
    eps: f32,
    out: *mut f32,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let x = upload(device, "x", x, &[rows, width])?;
            let weight = optional(device, "weight", weight, &[width])?;
            let bias = optional(device, "bias", bias, &[width])?;
            Ok(device.output(&x).layer_norm(&x, weight.as_ref(), bias.as_ref(), eps)?)
        })
    }
}

/// pewter_ada_layer_norm() on host arrays. x and `out` are [rows, width], `scale` is [width], and `shift` is
/// [width] or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_ada_layer_norm(
    device: Option<&pewter_device>,
    x: *const f32,
    scale: *const f32,
    shift: *const f32,
    rows: usize,
    width: usize,
    eps: f32,
    out: *mut f32,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let x = upload(device, "x", x, &[rows, width])?;
            let scale = upload(device, "scale", scale, &[width])?;
            let shift = optional(device, "shift", shift, &[width])?;
            Ok(device.output(&x).ada_layer_norm(&x, &scale, shift.as_ref(), eps)?)
        })
    }
}

/// pewter_group_norm() on host arrays. x and `out` are [batch, channels, pixels], and `weight` and `bias` are
/// [channels] or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_group_norm(
    device: Option<&pewter_device>,
    x: *const f32,
    weight: *const f32,
    bias: *const f32,
    batch: usize,
    channels: usize,
    pixels: usize,
    groups: usize,
    eps: f32,
    out: *mut f32,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let x = upload(device, "x", x, &[batch, channels, pixels])?;
            let weight = optional(device, "weight", weight, &[channels])?;
            let bias = optional(device, "bias", bias, &[channels])?;
            Ok(device.output(&x).group_norm(&x, groups, weight.as_ref(), bias.as_ref(), eps)?)
        })
    }
}

/// pewter_activate() on host arrays of `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_activate(
    device: Option<&pewter_device>,
    x: *const f32,
    count: usize,
    activation: pewter_activation,
    slope: f32,
    out: *mut f32,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let x = upload(device, "x", x, &[count])?;
            Ok(device.output(&x).activate(&x, function(activation, slope)?)?)
        })
    }
}

/// pewter_gated() on host arrays of `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_gated(
    device: Option<&pewter_device>,
    gate: *const f32,
    up: *const f32,
    count: usize,
    activation: pewter_activation,
    slope: f32,
    out: *mut f32,
) -> pewter_status {
    // SAFETY: the header's rules.
    unsafe {
        run(device, out, |device| {
            let gate = upload(device, "gate", gate, &[count])?;
            let up = upload(device, "up", up, &[count])?;
            Ok(device.output(&gate).gated(&gate, &up, function(activation, slope)?)?)
        })
    }
}
