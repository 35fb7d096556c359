//! What wgpu does not offer. These modules fetch facts, open the device and wrap memory; every decision
//! is made from [`crate::Caps`], in code that any machine can test.

#[cfg(target_vendor = "apple")]
mod metal;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

#[cfg(target_vendor = "apple")]
pub use metal::{BACKEND, facts, open, wrap};
#[cfg(not(target_vendor = "apple"))]
pub use vulkan::{BACKEND, facts, open, wrap};

/// The fields of [`crate::Caps`] that wgpu does not know.
pub struct Facts {
    pub api: crate::Api,
    pub family: Option<crate::Family>,
    pub amd: bool,
    pub unified_memory: bool,
    pub removable: bool,
    pub low_power: bool,
    pub memory_bytes: u64,
    pub wrap_alignment: Option<usize>,
    pub packed_dot: bool,
}

type Opened = Result<(wgpu::Device, wgpu::Queue), String>;

fn wrapped_buffer(bytes: usize) -> wgpu::BufferDescriptor<'static> {
    let usage = wgpu::BufferUsages::STORAGE;
    wgpu::BufferDescriptor {
        label: Some("mapped weights"),
        size: bytes as u64,
        usage,
        mapped_at_creation: false,
    }
}
