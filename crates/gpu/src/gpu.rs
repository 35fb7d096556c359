//! An open GPU, as the runtime sees it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use pewter_graph::{Backend, Graph, Ledger, Program, Result};

use crate::device::{Counters, Device};
use crate::exec::{GpuProgram, Plan, Streamed, Weights};
use crate::lower::Target;
use crate::residency::Residency;
use crate::{Caps, Handles, Options, Spill, Tier, Tuning, native, shader};

/// Its clones, and the variants made by its `with_` methods, share the device and compiled kernels.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) device: Arc<Device>,
    pub(crate) target: Target,
}

impl Gpu {
    /// The `options` choose its kernels.
    pub fn new(device: Arc<Device>, options: &Options) -> Self {
        let mut target = Target::new(&device.caps, options.max_tier);
        target.tuning = options.tuning.clone().unwrap_or(target.tuning);
        Self { device, target }.with_float_activations(options.float_activations)
    }

    /// If `wanted`, it never rounds activations to 8 bits, nor sums their products in f16.
    pub fn with_float_activations(mut self, wanted: bool) -> Self {
        self.target.tuning.int8_activations &= !wanted;
        self.target.tuning.half_sums &= !wanted;
        self
    }

    pub fn is_lost(&self) -> bool {
        self.device.is_lost()
    }

    pub fn caps(&self) -> &Caps {
        &self.target.caps
    }

    /// What its kernels are chosen for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The most memory that its programs may take together.
    pub fn memory_limit(&self) -> u64 {
        self.ledger().limit()
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.device.ledger
    }

    pub fn counters(&self) -> Counters {
        self.device.counters()
    }

    /// What it keeps wired between turns, or `None` without a residency set.
    pub fn wired_bytes(&self) -> Option<u64> {
        self.device.residency.as_ref().map(Residency::bytes)
    }

    /// Without them, a profile goes by the host's clock.
    pub fn has_timestamps(&self) -> bool {
        self.device.has_timestamps()
    }

    pub fn compiled_kernels(&self) -> u64 {
        self.device.compiler.count() as u64
    }

    pub fn wgpu_device(&self) -> (wgpu::Device, wgpu::Queue) {
        (self.device.raw.clone(), self.device.queue.clone())
    }

    pub fn native_handles(&self) -> Result<Handles> {
        let missing = || self.device.reporter.failed("sharing its handles", "it has none");
        native::handles(&self.device.raw, &self.device.queue).ok_or_else(missing)
    }

    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        Self { device: self.device.clone(), target: Target { tuning, ..self.target.clone() } }
    }

    /// Uses no kernel above `tier`.
    pub fn with_tier(&self, tier: Tier) -> Self {
        Self {
            device: self.device.clone(),
            target: Target { tier: tier.min(self.target.tier), ..self.target.clone() },
        }
    }

    /// Holds single kernels, named as in [`crate::Probe::kernels`], to lower tiers.
    pub fn with_demotions(&self, demotions: BTreeMap<String, Tier>) -> Self {
        Self { device: self.device.clone(), target: Target { demotions, ..self.target.clone() } }
    }

    /// A program that brings each layer's weights as a step reaches it. They stay as far as there is room.
    pub fn streaming(&self, graph: &Graph, plan: Arc<Plan>, weights: Weights) -> Result<Box<dyn Program>> {
        let streamed = Streamed { nodes: 0..graph.nodes().len(), bytes: plan.footprint.largest_layer };
        Ok(Box::new(GpuProgram::new(self, graph, plan, weights, vec![streamed])?))
    }

    /// A program that streams only the weights of the spills from `first_layer` on. A step may also stop before a spill
    /// and read its inputs, and the next go on after it once its outputs are written.
    pub fn spilling(&self, graph: &Graph, first_layer: usize) -> Result<(Box<dyn Program>, Vec<Spill>)> {
        let (plan, weights) = Plan::new(self, graph)?;
        let spills = plan.footprint.spills(first_layer).to_vec();
        let streamed = spills.iter().map(|spill| Streamed { nodes: spill.nodes.clone(), bytes: spill.bytes });
        let mut program = GpuProgram::new(self, graph, plan.into(), weights, streamed.collect())?;
        for spill in &spills {
            program.expose(&graph.stage(spill.nodes.clone())?);
        }
        Ok((Box::new(program), spills))
    }

    /// Changes with anything that could change what this GPU's kernels compute: the device, its
    /// driver, the choices made for it and the kernels' source.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        // The memory budget moves with what other programs use.
        let target = Target { caps: Caps { memory_bytes: 0, ..self.caps().clone() }, ..self.target.clone() };
        (
            env!("CARGO_PKG_VERSION"),
            shader::KERNELS,
            format!("{target:?}"),
            self.device.compiler.fingerprint(),
        )
            .hash(&mut hasher);
        hasher.finish()
    }
}

impl Backend for Gpu {
    fn name(&self) -> &str {
        &self.caps().name
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        let (plan, weights) = Plan::new(self, graph)?;
        Ok(Box::new(GpuProgram::new(self, graph, plan.into(), weights, Vec::new())?))
    }
}
