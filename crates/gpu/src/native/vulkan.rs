use ash::vk;

use super::Facts;

pub const BACKEND: wgpu::Backends = wgpu::Backends::VULKAN;

pub fn facts(adapter: &wgpu::Adapter) -> Option<Facts> {
    // SAFETY: the physical device is only queried, while `adapter` keeps it alive.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let device = adapter.physical_device_capabilities().properties();
    let instance = adapter.shared_instance();
    let mut dot = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    if device.api_version.min(instance.instance_api_version()) >= vk::API_VERSION_1_3 {
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut dot);
        // SAFETY: the handle belongs to this instance, and Vulkan 1.3 knows the chained structure.
        unsafe {
            instance
                .raw_instance()
                .get_physical_device_properties2(adapter.raw_physical_device(), &mut properties)
        };
    }
    Some(Facts {
        api: crate::Api::Vulkan,
        unified_memory: matches!(
            device.device_type,
            vk::PhysicalDeviceType::INTEGRATED_GPU | vk::PhysicalDeviceType::CPU
        ),
        apple7: false,
        packed_dot: dot.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE,
    })
}
