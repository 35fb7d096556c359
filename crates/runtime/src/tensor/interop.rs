//! What sharing buffers through wgpu and through a native API have in common.

use pewter_gpu::{Buffer, Gpu, Queue};
use pewter_graph::{View, ensure};

use super::failure::unsupported;
use super::handle::check_dense;
use super::storage::{Block, Memory, Storage, Tenure, Variable};
use super::{DType, Device, Tensor};
use crate::{Error, Result, lock};

fn no_gpu() -> Error {
    unsupported("the CPU has no GPU buffers; open a GPU, or map the tensor")
}

pub(super) fn gpu(device: &Device) -> Result<Gpu> {
    device.shared.gpu().ok_or_else(no_gpu)
}

/// A tensor at the start of the caller's buffer of `size` bytes.
pub(super) fn borrow(
    device: &Device,
    size: u64,
    (dtype, dims): (DType, &[usize]),
    adopt: impl FnOnce(&Gpu) -> pewter_graph::Result<Buffer>,
) -> Result<Tensor> {
    check_dense(dtype)?;
    let (gpu, view) = (gpu(device)?, View::dense(dims)?);
    let (bytes, largest) = (view.len() * dtype.block_bytes(), gpu.caps().max_binding_bytes);
    let least = bytes.next_multiple_of(4).max(16) as u64;
    ensure!(
        (least..=largest).contains(&size) && size.is_multiple_of(4),
        "the buffer has {size} bytes, but for {dtype} {dims:?} it needs a multiple of 4 from {least} to {largest}"
    );
    let block = Block { memory: Memory::Gpu(adopt(&gpu)?), number: 0 };
    let storage = Storage::Variable(Variable::new(&device.shared, block, bytes, Tenure::Borrowed));
    Ok(Tensor { storage: storage.into(), shared: device.shared.clone(), dtype, view })
}

/// The tensor's buffer and the byte at which it starts there, with all work on it submitted.
pub(super) fn expose(tensor: &Tensor) -> Result<(Buffer, u64)> {
    const ROLE: &str = "the tensor to expose";
    let mut engine = lock(&tensor.shared.engine);
    let Memory::Gpu(buffer) = tensor.memory(ROLE)? else { return Err(no_gpu()) };
    tensor.variable(ROLE)?.restrict(Tenure::Exposed);
    engine.on_queue(Queue::submit)?;
    Ok((buffer, (tensor.view.offset * tensor.dtype.block_bytes()) as u64))
}
