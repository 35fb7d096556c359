//! The lowered form of a graph: what to run, over which buffers, with how many workgroups.

use pewter_graph::{MemoryPlan, StateId, Tensor, Weight};

use crate::layout::Layout;
use crate::shader::Kernel;
use crate::step_data::StepSizes;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    /// An activation or scratch value: an index into the memory plan.
    Value(usize),
    /// An index into [`Lowered::constants`].
    Constant(usize),
    Keys(StateId),
    Values(StateId),
    StepData,
    /// The tokens that the latest step with sampling drew.
    Sampled,
}

#[derive(Debug, Clone)]
pub struct Binding {
    pub name: String,
    pub resource: Resource,
    pub written: bool,
}

/// Workgroups for a step. A zero in any place skips the dispatch.
pub type Grid = Box<dyn Fn(&StepSizes) -> [usize; 3] + Send + Sync>;

pub struct Dispatch {
    /// Names it in profiles and errors.
    pub label: String,
    pub kernel: Kernel,
    pub bindings: Vec<Binding>,
    pub grid: Grid,
}

pub enum Constant {
    /// Starts `origin` bytes into its buffer.
    Matrix {
        tensor: Tensor,
        weight: Weight,
        layout: Layout,
        origin: usize,
    },
    Words(Vec<u32>),
}

pub struct Lowered {
    pub dispatches: Vec<Dispatch>,
    pub constants: Vec<Constant>,
    /// A dense tensor's value has the index of the tensor.
    pub plan: MemoryPlan,
}
