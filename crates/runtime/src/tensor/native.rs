//! Shares buffers with a program that uses Metal or Vulkan itself.
//!
//! Nothing orders the program's work with Pewter's. Finish it before an op uses the buffer, and call
//! [`Device::wait`] before the program does.

use std::ffi::c_void;

use super::{DType, Device, Tensor, interop};
use crate::Result;

/// The native objects under a GPU. They belong to Pewter, and live as long as the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Handles {
    /// The `id<MTLDevice>` or the `VkDevice`.
    pub device: *mut c_void,
    /// The `id<MTLCommandQueue>` or the `VkQueue`. A `VkQueue` must not be used during a call into Pewter.
    pub queue: *mut c_void,
    /// The `VkInstance`; null on Metal.
    pub instance: *mut c_void,
    /// The `VkPhysicalDevice`; null on Metal.
    pub physical_device: *mut c_void,
    /// The family of the `VkQueue`; 0 on Metal.
    pub queue_family: u32,
}

/// The objects that a buffer must be made from, for [`wrap`].
pub fn handles(device: &Device) -> Result<Handles> {
    let pewter_gpu::Handles { device, queue, instance, physical_device, queue_family } =
        interop::gpu(device)?.native_handles()?;
    Ok(Handles { device, queue, instance, physical_device, queue_family })
}

/// A tensor over the start of an `id<MTLBuffer>` or a `VkBuffer` of `size` bytes, without a copy. The size
/// is a multiple of 4 and at least 16. Dropping the last handle to the tensor waits for the device.
///
/// # Safety
/// `buffer` was made from the device in [`handles`], has at least `size` bytes, is under no other tensor,
/// and outlives every handle to this one. A `VkBuffer` has memory bound, and the usages storage buffer,
/// transfer source and transfer destination. An `MTLBuffer` tracks hazards, as is the default.
pub unsafe fn wrap(device: &Device, buffer: u64, size: u64, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    // SAFETY: the caller vouches for the buffer.
    interop::borrow(device, size, (dtype, dims), |gpu| unsafe {
        pewter_gpu::Buffer::from_native(gpu, buffer, size)
    })
}

/// A tensor's `id<MTLBuffer>` or `VkBuffer`, and the byte there of its first element. Work on it is
/// submitted first.
///
/// The tensor becomes persistent, and the buffer lives as long as it does.
pub fn buffer(tensor: &Tensor) -> Result<(u64, u64)> {
    let (buffer, offset) = interop::expose(tensor)?;
    Ok((buffer.native_handle()?, offset))
}
