use std::ops::Range;
use std::sync::OnceLock;

use pewter_graph::{Graph, Result};

use super::Weights;
use crate::compiler::{Compiler, Pipeline};
use crate::dispatch::{Dispatch, Lowered};
use crate::lower::lower;
use crate::{Footprint, Gpu, Probe, probe};

/// A lowered graph, which serves for any buffers and for any weights of its own weights' types and shapes.
pub struct Plan {
    pub(super) dispatches: Vec<Dispatch>,
    /// The layer of each dispatch.
    pub(super) layers: Vec<usize>,
    pub footprint: Footprint,
    pipelines: OnceLock<Result<Vec<Pipeline>>>,
}

impl Plan {
    /// With the graph's own weights. Nothing is compiled or uploaded until it first runs.
    pub fn new(gpu: &Gpu, graph: &Graph) -> Result<(Self, Weights)> {
        let lowered = lower(graph, &gpu.target)?;
        let footprint = Footprint::new(graph, &lowered);
        let Lowered { dispatches, constants, .. } = lowered;
        let layers = dispatches.iter().map(|dispatch| graph.nodes()[dispatch.nodes.start].layer).collect();
        Ok((Self { dispatches, layers, footprint, pipelines: OnceLock::new() }, Weights::new(gpu, constants)))
    }

    /// The distinct pieces of its `graph`, for checking its kernels one by one.
    pub fn probes(&self, graph: &Graph) -> Vec<Probe> {
        probe::find(graph, &self.dispatches)
    }

    /// Compiles all its kernels at once. One that fails does so again, at once, when its piece is compiled.
    pub fn compile_ahead(&self, gpu: &Gpu) {
        drop(self.pipelines(&gpu.device.compiler));
    }

    /// The names under which the kernels of these nodes can be held to a lower tier.
    pub fn kernels(&self, nodes: Range<usize>) -> impl Iterator<Item = &str> {
        self.dispatches[self.dispatches_of(nodes)].iter().map(|dispatch| dispatch.name.as_str())
    }

    pub(super) fn dispatches_of(&self, nodes: Range<usize>) -> Range<usize> {
        let first = |node: usize| self.dispatches.partition_point(|dispatch| dispatch.nodes.start < node);
        first(nodes.start)..first(nodes.end)
    }

    pub(super) fn pipelines(&self, compiler: &Compiler) -> Result<&[Pipeline]> {
        self.pipelines.get_or_init(|| compiler.pipelines(&self.dispatches)).as_deref().map_err(Clone::clone)
    }
}
