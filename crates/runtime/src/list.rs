use pewter_gpu::Tier;
use pewter_graph::Result;

use crate::open::tier_cap;

/// A device that could be opened.
#[derive(Debug, Clone)]
pub struct DeviceInfo {
    /// What chooses it: `gpu:N` or `cpu`.
    pub id: String,
    pub name: String,
    /// `metal`, `vulkan` or `cpu`.
    pub backend: String,
    /// `discrete`, `integrated`, `virtual`, `software` or `cpu`.
    pub kind: String,
    /// The kernels that a GPU gets.
    pub tier: Option<Tier>,
    pub unified_memory: bool,
    pub driver: Option<String>,
}

/// Every GPU, best first, and then the CPU.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let cap = tier_cap(None)?;
    let adapters = pewter_gpu::adapters();
    let gpus = adapters.iter().map(|adapter| adapter.caps()).enumerate().map(|(index, caps)| DeviceInfo {
        id: format!("gpu:{index}"),
        name: caps.name.clone(),
        backend: caps.api.to_string(),
        kind: caps.kind.to_string(),
        tier: Some(cap.map_or(caps.tier(), |cap| cap.min(caps.tier()))),
        unified_memory: caps.unified_memory,
        driver: Some(caps.driver.clone()),
    });
    let cpu = DeviceInfo {
        id: "cpu".into(),
        name: pewter_cpu::describe(),
        backend: "cpu".into(),
        kind: "cpu".into(),
        tier: None,
        unified_memory: true,
        driver: None,
    };
    Ok(gpus.chain([cpu]).collect())
}
