//! Pewter's CPU back end: a plain reference for each op, and a threaded, vectorised path.

// Kernels index several small arrays in step, which the compiler unrolls into registers.
#![allow(clippy::needless_range_loop)]

mod array;
mod fast;
mod host;
mod instruction_set;
mod math;
mod memory;
mod pool;
mod program;
mod reference;
mod sample;
mod simd;
mod slots;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use pewter_graph::{Backend, Graph, Op, Program, Result, Weight, ensure};

use fast::Arrays;
pub use fast::Matrix;
use instruction_set::InstructionSet;
use pool::{Pool, lock};
use program::CpuProgram;
use reference::Reference;
pub use reference::reference_row;
pub use slots::Slot;

const MAX_THREADS: usize = 1024;

/// The processor's name and the instruction set that [`Cpu::new`] uses on it.
pub fn describe() -> Result<String> {
    InstructionSet::best().map(|set| describe_with(&set))
}

fn describe_with(set: &InstructionSet) -> String {
    let name = host::processor_name().unwrap_or_else(|| std::env::consts::ARCH.into());
    format!("{name}, {}", set.name)
}

/// The processor, as a device.
pub struct Cpu {
    name: String,
    /// The reference has none.
    fast: Option<FastPath>,
    float_activations: bool,
}

struct FastPath {
    set: InstructionSet,
    pool: Arc<Pool>,
    /// For [`Cpu::run`]. Each program has its own.
    arrays: Mutex<Arrays>,
}

impl Cpu {
    /// One thread, one op at a time, sums in f64: slow, and what every other path is tested against.
    pub fn reference() -> Self {
        Self { name: "cpu (reference)".into(), fast: None, float_activations: true }
    }

    /// The fastest path that this processor has and `PEWTER_CPU_ISA` allows. By default it has a thread for
    /// each physical core that the process may use, but for a Mac's efficiency cores.
    pub fn new(threads: Option<NonZeroUsize>) -> Result<Self> {
        Self::threaded(InstructionSet::best()?, threads)
    }

    /// For tests: one for each instruction set that this processor has, best first and portable last.
    pub fn on_each_instruction_set(threads: Option<NonZeroUsize>) -> Result<Vec<Self>> {
        InstructionSet::all().map(|set| Self::threaded(set, threads)).collect()
    }

    fn threaded(set: InstructionSet, threads: Option<NonZeroUsize>) -> Result<Self> {
        let threads = threads.unwrap_or_else(host::default_threads);
        ensure!(
            threads.get() <= MAX_THREADS,
            "cannot run on {threads} threads; ask for at most {MAX_THREADS}"
        );
        let pool = Arc::new(Pool::new(threads)?);
        let arrays = Mutex::new((set.arrays)(pool.clone()));
        Ok(Self {
            name: format!("cpu ({})", describe_with(&set)),
            fast: Some(FastPath { set, pool, arrays }),
            float_activations: false,
        })
    }

    /// Whether [`Cpu::run`] multiplies a quantised weight by floats, where it would round them to 8 bits.
    pub fn with_float_activations(self, float_activations: bool) -> Self {
        Self { float_activations, ..self }
    }

    pub fn threads(&self) -> usize {
        self.fast.as_ref().map_or(1, |fast| fast.pool.threads())
    }

    /// Makes a weight ready for [`Op::Linear`] in [`Cpu::run`].
    pub fn matrix(&self, weight: &Weight) -> Result<Matrix> {
        let fast = self.fast.as_ref().filter(|_| !self.float_activations);
        Matrix::new(fast.map(|fast| (&*fast.pool, fast.set.panel_rows)), weight)
    }

    /// Runs a graph of one node, whose tensors are weights or lie in `slots`, and writes nothing but the
    /// result's own elements. `matrix` is that of the node's weight, if it is a linear.
    pub fn run(&self, graph: &Graph, slots: &mut [Slot<'_>], matrix: Option<&Matrix>) -> Result<()> {
        slots::bind(graph, slots, &|node, operands| {
            let Some(fast) = &self.fast else { return reference::run(&node.op, operands) };
            let panels = match node.op {
                Op::Linear { weight, .. } if !self.float_activations => {
                    Matrix::panels_of(matrix, program::weight_of(graph, weight), fast.set.panel_rows)?
                }
                _ => &[],
            };
            lock(&fast.arrays).run(&node.op, operands, panels)
        })
    }

    /// Frees the room to work in that [`Cpu::run`] keeps between calls.
    pub fn release_scratch(&self) {
        if let Some(fast) = &self.fast {
            lock(&fast.arrays).release_scratch();
        }
    }
}

impl Backend for Cpu {
    fn name(&self) -> &str {
        &self.name
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        program::refuse_external_tensors(graph)?;
        match &self.fast {
            Some(FastPath { set, pool, .. }) => (set.compile)(pool.clone(), graph),
            None => CpuProgram::boxed(graph, Reference::new(graph)),
        }
    }
}
