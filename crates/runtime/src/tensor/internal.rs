//! What Pewter's own networks need beyond the stable interface.

use half::f16;
use half::vec::HalfFloatVecExt;
use pewter_graph::{Function, KernelTime, blocks};

use super::device::lock;
pub use super::recorded::Recorded;
use super::storage::{Class, Storage};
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

/// As [`constant`], but in F16 where that lets a product with F32 activations run on matrix units.
pub fn operand_of_products(device: &Device, weight: pewter_graph::Weight) -> Result<Tensor> {
    let narrows = has_matrix_units(device) && weight.dtype() != pewter_graph::DType::F16;
    constant(
        device,
        if narrows && blocks::fits_halves(&weight)? { blocks::as_halves(&weight)? } else { weight },
    )
}

/// [`Ops::linear`] on the language models' kernels, which are faster on matrix units, since they scale each row
/// of `x` once and the weight not at all. A weight that needs scaling takes the usual way.
pub fn linear(ops: &Ops, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let as_matrix = match &*weight.storage {
        Storage::Constant(constant) if has_matrix_units(ops) => constant.fits_halves()?,
        _ => false,
    };
    ops.product(x, weight, bias, as_matrix)
}

fn has_matrix_units(ops: &Ops) -> bool {
    lock(&ops.shared.engine).gpu().is_some_and(|engine| engine.gpu.target().tier == pewter_gpu::Tier::Matrix)
}

/// Hands the device to another network. From the first call on, weights leave a GPU whose memory is short, those
/// of earlier turns first. The CPU has no limit to go by, so there they leave at once.
pub fn begin_turn(device: &Device) -> Result<()> {
    lock(&device.shared.engine).turns.begin();
    if device.info().memory_limit.is_some() {
        return Ok(());
    }
    device.clear_weights()?;
    device.clear_pool()
}

/// The time per kernel since the last call that `goes_on`, as the host sees it. The CPU keeps none.
pub fn profile(_: &Device, _: bool) -> Vec<KernelTime> {
    Vec::new()
}
