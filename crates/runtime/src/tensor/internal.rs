//! What Pewter's own networks need beyond the stable interface.

use half::f16;
use half::vec::HalfFloatVecExt;
use pewter_graph::Function;

use super::storage::Class;
use super::{DType, Device, Ops, Tensor};
use crate::Result;

/// A constant tensor whose values stay where `weight` has them, unless they are not aligned there.
pub fn constant(device: &Device, weight: pewter_graph::Weight) -> Result<Tensor> {
    let Some(dtype) = DType::of_inner(weight.dtype()) else { return widened(device, &weight) };
    if dtype.is_dense() && !weight.location().1.start.is_multiple_of(dtype.block_bytes()) {
        return device.constant_from_bytes(weight.bytes(), dtype, weight.dims(), Class::Weight);
    }
    device.constant(weight, dtype, Class::Weight)
}

/// For the types made of MLX's tensors, which the stable interface lacks. MLX quantises little of a tower.
fn widened(device: &Device, weight: &pewter_graph::Weight) -> Result<Tensor> {
    let halves = Vec::<f16>::from_f32_slice(&weight.to_f32()?);
    device.constant_from_bytes(bytemuck::cast_slice(&halves), DType::F16, weight.dims(), Class::Weight)
}

/// `x`, but at least `low` and at most `high`.
pub fn clamp(ops: &Ops, x: &Tensor, low: &Tensor, high: &Tensor) -> Result<Tensor> {
    ops.map(Function::Clamp, &[("x", x), ("the lower bound", low), ("the upper bound", high)])
}
