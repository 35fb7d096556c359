//! The lowered form of a graph: what to run, over which buffers, with how many workgroups.

use std::ops::Range;

use pewter_graph::{MemoryPlan, Rows, StateId, Weight};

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
    /// The kernel that it belongs to: what steps down a tier as one.
    pub name: String,
    /// Names it in profiles and errors.
    pub label: String,
    /// The nodes that it helps to compute.
    pub nodes: Range<usize>,
    pub kernel: Kernel,
    pub bindings: Vec<Binding>,
    pub grid: Grid,
    pub work: Work,
}

/// About how many multiplications a dispatch takes, for keeping submissions short.
#[derive(Debug, Clone, Copy)]
pub enum Work {
    /// Too little to matter.
    Slight,
    PerRow(Rows, usize),
    /// For each pair of a query and a key.
    PerScore(usize),
}

impl Work {
    pub fn of(self, step: &StepSizes) -> f64 {
        // With few rows, reading the operand takes as long as this many would.
        const READING: usize = 16;
        match self {
            Self::Slight => 0.0,
            Self::PerRow(rows, each) => step.rows(rows).max(READING) as f64 * each as f64,
            Self::PerScore(each) => (step.scores * READING.div_ceil(step.tokens.max(1))) as f64 * each as f64,
        }
    }
}

pub enum Constant {
    Matrix {
        weight: Weight,
        layout: Layout,
    },
    /// One word: the byte at which an earlier constant, a matrix in its file's layout, starts in its buffer.
    Origin {
        matrix: usize,
    },
    Words(Vec<u32>),
}

impl Constant {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Matrix { weight, .. } => weight.byte_len(),
            Self::Origin { .. } => 4,
            Self::Words(words) => 4 * words.len(),
        }
    }
}

pub struct Lowered {
    pub dispatches: Vec<Dispatch>,
    pub constants: Vec<Constant>,
    /// A dense tensor's value has the index of the tensor.
    pub plan: MemoryPlan,
}
