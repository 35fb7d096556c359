//! Buffers shared with a program that uses Metal or Vulkan itself.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use pewter::tensor::native;

use crate::arguments::{create, given, per_axis};
use crate::device::{opened, pewter_device};
use crate::dtype::{self, pewter_dtype};
use crate::sized::{Blank, Extensible};
use crate::status::{call, pewter_status, require};
use crate::tensor::{operand, pewter_tensor};

/// The native objects under a GPU. They belong to Pewter, and live as long as the device.
#[repr(C)]
pub struct pewter_native_info {
    pub size: usize,
    /// The id<MTLDevice> or the VkDevice.
    pub device: *mut c_void,
    /// The id<MTLCommandQueue> or the VkQueue. A VkQueue must not be used during a call into Pewter.
    pub queue: *mut c_void,
    /// The VkInstance; NULL on Metal.
    pub instance: *mut c_void,
    /// The VkPhysicalDevice; NULL on Metal.
    pub physical_device: *mut c_void,
    /// The family of the VkQueue; 0 on Metal.
    pub queue_family: u32,
    /// Always 0.
    pub reserved: u32,
}

// SAFETY: numbers and pointers after a size, with no padding.
unsafe impl Extensible for pewter_native_info {}

/// The objects that a buffer must be made from, for pewter_tensor_wrap().
///
/// Nothing orders your own Metal or Vulkan work with Pewter's. Finish it before an op uses a shared buffer,
/// and call pewter_device_wait() before you do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_device_get_native(
    device: Option<&pewter_device>,
    out: *mut pewter_native_info,
) -> pewter_status {
    call(|| {
        // SAFETY: the header's rules.
        let (out, handles) = (unsafe { Blank::new("out", out) }?, native::handles(opened(device)?)?);
        let native::Handles { device, queue, instance, physical_device, queue_family, .. } = handles;
        let (size, reserved) = (size_of::<pewter_native_info>(), 0);
        out.fill(pewter_native_info {
            size,
            device,
            queue,
            instance,
            physical_device,
            queue_family,
            reserved,
        })
    })
}

/// A tensor over the start of your id<MTLBuffer> or VkBuffer, without a copy. `bytes` is the buffer's size,
/// a multiple of 4 and at least 16. Freeing the last handle to the tensor waits for the device.
///
/// The buffer stays yours. It must be of this device, be under no other tensor, and outlive this one and
/// its views. A VkBuffer has memory bound, and the usages storage buffer, transfer source and transfer
/// destination. An MTLBuffer tracks hazards, as is the default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_wrap(
    device: Option<&pewter_device>,
    dtype: pewter_dtype,
    dims: *const usize,
    rank: usize,
    buffer: u64,
    bytes: u64,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    // SAFETY: the header's rules, and those above for the buffer.
    create(out, || unsafe {
        require!(buffer != 0, "`buffer` is NULL, but this call needs it");
        let (dtype, dims) = (dtype::from_number(dtype)?, per_axis("dims", dims, rank)?);
        Ok(native::wrap(opened(device)?, buffer, bytes, dtype, dims)?.into())
    })
}

/// A tensor's id<MTLBuffer> or VkBuffer, and the byte there of its first element. Work on it is submitted
/// first. The tensor becomes persistent, and the buffer, which stays Pewter's, lives as long as it does.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_tensor_get_buffer(
    tensor: Option<&pewter_tensor>,
    out_buffer: Option<&mut MaybeUninit<u64>>,
    out_offset: Option<&mut MaybeUninit<u64>>,
) -> pewter_status {
    call(|| {
        let (out_buffer, out_offset) = (given("out_buffer", out_buffer)?, given("out_offset", out_offset)?);
        let (buffer, offset) = native::buffer(operand("tensor", tensor)?)?;
        out_buffer.write(buffer);
        out_offset.write(offset);
        Ok(())
    })
}
