//! Shares buffers with a program that uses wgpu 31. When Pewter moves to a later wgpu, a module with that
//! version in its name replaces this one.
//!
//! Work that the program submits to the queue from [`device`] is ordered with Pewter's, by when each is
//! submitted: outside a batch, that is at each call.

pub use pewter_gpu::wgpu;

use super::{DType, Device, Tensor, interop};
use crate::Result;

/// The wgpu device and queue under a GPU.
pub fn device(device: &Device) -> Result<(wgpu::Device, wgpu::Queue)> {
    interop::gpu(device).map(|gpu| gpu.wgpu_device())
}

/// A tensor over the start of a buffer that was made on [`device()`], without a copy.
///
/// The buffer needs the usages `STORAGE`, `COPY_SRC` and `COPY_DST`, and a size that is a multiple of 4
/// and at least 16. Dropping the last handle to the tensor waits for the device.
pub fn wrap(device: &Device, buffer: &wgpu::Buffer, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    interop::borrow(device, buffer.size(), (dtype, dims), |gpu| {
        pewter_gpu::Buffer::borrowed(gpu, buffer.clone())
    })
}

/// A tensor's buffer, and the byte there of its first element. Work on it is submitted first.
///
/// The tensor becomes persistent. The buffer is destroyed when the last handle to the tensor is dropped,
/// unless it was the caller's own.
pub fn buffer(tensor: &Tensor) -> Result<(wgpu::Buffer, u64)> {
    interop::expose(tensor).map(|(buffer, offset)| (buffer.wgpu_buffer().clone(), offset))
}
