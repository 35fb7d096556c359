use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;

use pewter_graph::{Graph, MemoryPlan, Result, ensure};

use crate::Gpu;
use crate::compiler::{Compiler, Pipeline};
use crate::dispatch::{Constant, Dispatch, Lowered};
use crate::lower::lower;
use crate::step_data::StepSizes;

/// A graph over external tensors and at most one weight, lowered once for any buffers and any matrix.
pub struct Plan {
    pub(super) dispatches: Vec<Dispatch>,
    pub(super) scratch: MemoryPlan,
    pipelines: OnceLock<Result<Vec<Pipeline>>>,
}

impl Plan {
    /// Nothing is compiled until it first runs.
    pub fn new(gpu: &Gpu, graph: &Graph) -> Result<Self> {
        let Lowered { dispatches, constants, plan, .. } = lower(graph, &gpu.target)?;
        let rebindable = graph.weights().count() <= 1
            && !constants.iter().any(|constant| matches!(constant, Constant::Words(_)));
        ensure!(
            rebindable && !graph.nodes().iter().any(|node| node.op.depends_on_step()),
            "a plan cannot depend on a step, or have any weight but one matrix"
        );
        Ok(Self { dispatches, scratch: plan, pipelines: OnceLock::new() })
    }

    /// The names under which its kernels can be held to a lower tier.
    pub fn kernels(&self) -> Vec<String> {
        let mut names: Vec<String> = self.dispatches.iter().map(|dispatch| dispatch.name.clone()).collect();
        names.dedup();
        names
    }

    /// Equal for plans that start the same kernels at roughly the same size, so that checking one vouches
    /// for the others. A tiny op would not show what a large one gets wrong.
    pub fn identity(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for dispatch in &self.dispatches {
            let work = dispatch.work.of(&StepSizes::default()) as u64;
            (dispatch.kernel.key(), work.checked_ilog2().map(|bits| bits / 6)).hash(&mut hasher);
        }
        hasher.finish()
    }

    pub(super) fn pipelines(&self, compiler: &Compiler) -> Result<&[Pipeline]> {
        self.pipelines.get_or_init(|| compiler.pipelines(&self.dispatches)).as_deref().map_err(Clone::clone)
    }
}
