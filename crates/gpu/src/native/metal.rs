use objc2_metal::{MTLDevice, MTLGPUFamily};

use super::Facts;

pub const BACKEND: wgpu::Backends = wgpu::Backends::METAL;

pub fn facts(adapter: &wgpu::Adapter) -> Option<Facts> {
    // SAFETY: the device is only queried, while `adapter` keeps it alive.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = adapter.raw_device();
    Some(Facts {
        api: crate::Api::Metal,
        unified_memory: device.hasUnifiedMemory(),
        apple7: device.supportsFamily(MTLGPUFamily::Apple7),
        packed_dot: false,
    })
}
