//! Facts that wgpu does not give. These modules only ask; decisions are made from [`crate::Caps`].

#[cfg(target_vendor = "apple")]
mod metal;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

#[cfg(target_vendor = "apple")]
pub use metal::{BACKEND, facts};
#[cfg(not(target_vendor = "apple"))]
pub use vulkan::{BACKEND, facts};

pub struct Facts {
    pub api: crate::Api,
    pub unified_memory: bool,
    pub apple7: bool,
    pub packed_dot: bool,
}
