//! What Pewter's own networks need beyond the stable interface.

use pewter_graph::Function;

use super::storage::Class;
use super::{DType, Device, Ops, Tensor};
use crate::{ErrorKind, Result, error};

/// A constant tensor whose values stay where `weight` has them, unless they are not aligned there.
pub fn constant(device: &Device, weight: pewter_graph::Weight) -> Result<Tensor> {
    let dtype = DType::of_inner(weight.dtype()).ok_or_else(|| {
        error(ErrorKind::Unsupported, format_args!("cannot use {weight:?}; use a model without that type"))
    })?;
    if dtype.is_dense() && !weight.location().1.start.is_multiple_of(dtype.block_bytes()) {
        return device.constant_from_bytes(weight.bytes(), dtype, weight.dims(), Class::Weight);
    }
    device.constant(weight, dtype, Class::Weight)
}

/// `x`, but at least `low` and at most `high`.
pub fn clamp(ops: &Ops, x: &Tensor, low: &Tensor, high: &Tensor) -> Result<Tensor> {
    ops.map(Function::Clamp, &[("x", x), ("the lower bound", low), ("the upper bound", high)])
}
