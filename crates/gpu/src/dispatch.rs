//! The lowered form of a graph: what to run, over which buffers, with how many workgroups.

use std::ops::Range;

use pewter_graph::{Error, MemoryPlan, Result, Rows, StateId, Weight};

use crate::layout::Layout;
use crate::shader::Kernel;
use crate::step_data::StepSizes;
use crate::tuning::Tunable;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Resource {
    /// An activation or scratch value: an index into the memory plan.
    Value(usize),
    /// An index into [`Lowered::constants`].
    Constant(usize),
    /// The slot of memory that the caller binds.
    External(usize),
    /// A state that is not a cache lies in the first.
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

/// The most workgroups along an axis.
pub const MAX_GROUPS: usize = 65_535;
/// The fewest workgroups in a slice, for most kernels.
pub const MIN_GROUPS: usize = 32;
/// The 128 bytes of immediate data that every Vulkan driver takes.
pub const MAX_WORDS: usize = 32;

/// A parameter that a kernel gets with each dispatch, rather than baked in.
#[derive(Debug, Clone, Copy)]
pub enum Word {
    Index(u32),
    Float(f32),
    /// A multiple of a step's rows.
    Rows(Rows, usize),
    /// The number of a slice's first workgroup along the first axis. A kernel with parameters has it first.
    FirstGroup,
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
    pub params: Vec<Word>,
    pub grid: Grid,
    pub work: Work,
    /// No slice has fewer workgroups, which would leave most of a GPU idle and take no less time.
    pub least_groups: usize,
}

/// Some of a dispatch's workgroups, ready to start.
#[derive(Debug, Clone, Copy)]
pub struct Slice {
    pub grid: [u32; 3],
    pub work: f64,
    words: [u32; MAX_WORDS],
    word_count: usize,
}

impl Slice {
    pub fn new(grid: [u32; 3], work: f64, params: impl IntoIterator<Item = u32>) -> Self {
        let (mut words, mut word_count) = ([0; MAX_WORDS], 0);
        for (word, param) in words.iter_mut().zip(params) {
            (*word, word_count) = (param, word_count + 1);
        }
        Self { grid, work, words, word_count }
    }

    /// Its immediate data.
    pub fn params(&self) -> &[u32] {
        &self.words[..self.word_count]
    }

    /// Its pipeline and bind group have been set.
    pub fn start(&self, pass: &mut wgpu::ComputePass) {
        if self.word_count > 0 {
            pass.set_immediates(0, bytemuck::cast_slice(&self.words[..self.word_count]));
        }
        pass.dispatch_workgroups(self.grid[0], self.grid[1], self.grid[2]);
    }
}

impl Dispatch {
    /// The indices of those that it binds.
    pub fn constants(&self) -> impl Iterator<Item = usize> {
        let index = |binding: &Binding| {
            if let Resource::Constant(index) = binding.resource { Some(index) } else { None }
        };
        self.bindings.iter().filter_map(index)
    }

    /// What it starts in a step. A kernel with parameters is cut into slices of about `most_work`.
    pub fn slices(&self, step: &StepSizes, most_work: f64) -> Result<impl Iterator<Item = Slice>> {
        let grid @ [x, y, z] = (self.grid)(step);
        let (x, work) = (if grid.contains(&0) { 0 } else { x }, self.work.of(step));
        let each = match self.params.is_empty() {
            true => x,
            false if work <= most_work => MAX_GROUPS,
            false => ((x as f64 * most_work / work) as usize)
                .clamp(self.least_groups.div_ceil(y.max(1)), MAX_GROUPS),
        };
        if x > 0 && each.max(y).max(z) > MAX_GROUPS {
            return Err(Error::Unsupported(format!(
                "the kernel \"{}\" would need {grid:?} workgroups, and a GPU runs {MAX_GROUPS} along each axis; \
                 use smaller steps or --device cpu",
                self.label
            )));
        }
        Ok((0..x).step_by(each.max(1)).map(move |first| {
            let value = |word: &Word| match *word {
                Word::Index(index) => index,
                Word::Float(number) => number.to_bits(),
                Word::Rows(rows, each) => (step.rows(rows) * each) as u32,
                Word::FirstGroup => first as u32,
            };
            let count = each.min(x - first);
            Slice::new(
                [count, y, z].map(|size| size as u32),
                work * count as f64 / x as f64,
                self.params.iter().map(value),
            )
        }))
    }
}

/// About how many multiplications a dispatch takes, for keeping submissions short.
#[derive(Debug, Clone, Copy)]
pub enum Work {
    /// Too little to matter.
    Slight,
    /// For each row that meets a weight.
    PerRow(Rows, usize),
    /// For each row.
    Each(Rows, usize),
    /// For each pair of a query and a key.
    PerScore(Rows, usize),
}

impl Work {
    pub fn of(self, step: &StepSizes) -> f64 {
        // With few rows, reading the operand takes as long as this many would.
        const READING: usize = 16;
        match self {
            Self::Slight => 0.0,
            Self::PerRow(rows, each) => step.rows(rows).max(READING) as f64 * each as f64,
            Self::Each(rows, each) => step.rows(rows) as f64 * each as f64,
            Self::PerScore(rows, each) => {
                (step.queries(rows).scores * READING.div_ceil(step.rows(rows).max(1))) as f64 * each as f64
            }
        }
    }
}

pub enum Constant {
    Matrix {
        weight: Weight,
        layout: Box<Layout>,
    },
    /// One word: the byte at which an earlier constant, a matrix in its file's layout, starts in its buffer.
    Origin {
        matrix: usize,
    },
    Words(Vec<u32>),
}

impl Constant {
    /// Adds a matrix, followed by its origin if it has one, and returns its index.
    pub fn push_matrix(constants: &mut Vec<Self>, weight: Weight, layout: Layout) -> usize {
        let (matrix, has_origin) = (constants.len(), !layout.repacked);
        constants.push(Self::Matrix { weight, layout: layout.into() });
        constants.extend(has_origin.then_some(Self::Origin { matrix }));
        matrix
    }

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
    pub tunables: Vec<Tunable>,
}
