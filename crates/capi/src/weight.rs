//! Constant tensors.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use pewter::tensor::Weight;

use crate::arguments::{array, create, given, optional_path, per_axis};
use crate::device::{opened, pewter_device};
use crate::dtype::{self, pewter_dtype};
use crate::status::{Result, call, invalid, pewter_status};
use crate::tensor::pewter_tensor;

fn constant(handle: Option<&pewter_tensor>) -> Result<&Weight> {
    let pewter_tensor { tensor, weight, .. } = given("weight", handle)?;
    weight.as_ref().ok_or_else(|| {
        invalid(format_args!("`weight` is a tensor or a view, {tensor}; pass a handle from pewter_weight_*"))
    })
}

/// A weight: a constant tensor that goes to the device once, at its first use or in
/// pewter_weight_upload(). It keeps a copy of `data`, which lies as in a GGUF or safetensors file.
///
/// It serves as any op's operand, and pewter_tensor_free() frees it. One of a block type is a matrix whose
/// rows are whole blocks; it serves in pewter_linear() and pewter_embedding(), and stays in that type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_weight_create(
    device: Option<&pewter_device>,
    dtype: pewter_dtype,
    dims: *const usize,
    rank: usize,
    data: *const c_void,
    bytes: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    call(|| {
        // SAFETY: the header's rules.
        let (dims, data) = unsafe { (per_axis("dims", dims, rank)?, array("data", data.cast(), bytes)?) };
        create(out, || Ok(opened(device)?.weight_from_bytes(data, dtype::from_number(dtype)?, dims)?.into()))
    })
}

/// A weight whose bytes start `offset` bytes into a file. The file is mapped, not read, so it must not be
/// changed or cut short while the weight or a view of it lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_weight_from_file(
    device: Option<&pewter_device>,
    dtype: pewter_dtype,
    dims: *const usize,
    rank: usize,
    path: *const c_char,
    offset: u64,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    call(|| {
        // SAFETY: the header's rules.
        let (dims, path) = unsafe { (per_axis("dims", dims, rank)?, optional_path("path", path)?) };
        let (path, dtype) = (given("path", path)?, dtype::from_number(dtype)?);
        create(out, || Ok(opened(device)?.weight_from_file(path, offset, dtype, dims)?.into()))
    })
}

/// A new weight with this matrix's values in PEWTER_Q8_0 or PEWTER_Q4_0.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_weight_quantize(
    weight: Option<&pewter_tensor>,
    dtype: pewter_dtype,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    call(|| create(out, || Ok(constant(weight)?.quantize(dtype::from_number(dtype)?)?.into())))
}

/// Puts a weight on the device now, unless it is there.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_weight_upload(weight: Option<&pewter_tensor>) -> pewter_status {
    call(|| Ok(constant(weight)?.upload()?))
}

/// Whether a weight is on the device.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_weight_is_uploaded(
    weight: Option<&pewter_tensor>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> pewter_status {
    call(|| {
        given("out", out)?.write(constant(weight)?.is_uploaded().into());
        Ok(())
    })
}
