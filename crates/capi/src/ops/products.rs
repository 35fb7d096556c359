//! Matrix products, convolution and embedding.

use pewter::tensor::Conv2dOptions;

use super::run;
use crate::arguments::array;
use crate::sized::{self, Extensible};
use crate::status::{Result, pewter_status};
use crate::tensor::{operand, optional, pewter_tensor};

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
    run(
        ("table", table),
        result,
        |ops, table| Ok(ops.embedding(table, unsafe { array("ids", ids, count) }?)?),
    )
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
