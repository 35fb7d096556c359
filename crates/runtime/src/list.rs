use pewter_gpu::{Adapter, Tier};
use pewter_graph::{Graph, Result};

use crate::placement::{DeviceBudget, Planner};
use crate::{Options, Requirements};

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

impl DeviceInfo {
    pub(crate) fn of_gpu(rank: usize, adapter: &Adapter, options: &Options) -> Result<Self> {
        let caps = adapter.caps();
        Ok(Self {
            id: format!("gpu:{rank}"),
            name: caps.name.clone(),
            backend: caps.api.to_string(),
            kind: caps.kind.to_string(),
            tier: Some(options.target(adapter)?.tier),
            unified_memory: caps.unified_memory,
            driver: Some(caps.driver.clone()),
        })
    }

    pub(crate) fn of_cpu() -> Result<Self> {
        Ok(Self {
            id: "cpu".into(),
            name: pewter_cpu::describe()?,
            backend: "cpu".into(),
            kind: "cpu".into(),
            tier: None,
            unified_memory: true,
            driver: None,
        })
    }
}

/// Every GPU, best first, and then the CPU.
pub fn devices(options: &Options) -> Result<Vec<DeviceInfo>> {
    options.tier_cap()?;
    let gpus = options.adapters().into_iter().enumerate();
    gpus.map(|(rank, adapter)| DeviceInfo::of_gpu(rank, &adapter, options))
        .chain([DeviceInfo::of_cpu()])
        .collect()
}

/// How a graph would sit on one device alone.
#[derive(Debug, Clone)]
pub struct Fit {
    pub id: String,
    pub name: String,
    /// With the whole context that was asked for, and what is left free.
    pub needed_bytes: u64,
    pub limit_bytes: u64,
    /// The longest context that fits, up to the one asked for. 0 if the weights do not.
    pub context: usize,
}

/// For each GPU that can run the graph at all, and then for the CPU. None is opened.
pub fn fits(graph: &Graph, requirements: &Requirements, options: &Options) -> Result<Vec<Fit>> {
    let gpus = options.adapters().into_iter().map(|adapter| DeviceBudget::of_gpu(&adapter, options));
    let mut fits = Vec::new();
    for (budget, DeviceInfo { id, name, .. }) in
        gpus.chain([Ok(DeviceBudget::of_cpu(options))]).zip(devices(options)?)
    {
        let budgets = [budget?];
        let mut planner = Planner::new(graph, &budgets, requirements);
        match planner.whole_bytes(requirements.context) {
            Ok(needed_bytes) => {
                let context = planner.longest_context(1, requirements.context)?;
                fits.push(Fit { id, name, needed_bytes, limit_bytes: budgets[0].allotted.limit(), context });
            }
            Err(error) => tracing::warn!("{error}"),
        }
    }
    Ok(fits)
}
