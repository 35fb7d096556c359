//! Pewter's CPU back end: a plain reference for each op, and a threaded, vectorised path.

// Kernels index several small arrays in step, which the compiler unrolls into registers.
#![allow(clippy::needless_range_loop)]

mod array;
mod fast;
mod footprint;
mod host;
mod instruction_set;
pub mod math;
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

use pewter_graph::{Backend, Capacity, Graph, Ledger, Op, Program, Result, Weight};

use fast::Arrays;
pub use fast::Matrix;
pub use footprint::Footprint;
pub use host::{default_memory, default_threads};
use instruction_set::InstructionSet;
pub use pool::Pool;
use pool::lock;
use program::CpuProgram;
use reference::Reference;
pub use reference::reference_row;
pub use slots::Slot;

/// The processor's name and the instruction set that [`Cpu::new`] uses on it.
pub fn describe() -> Result<String> {
    InstructionSet::best().map(|set| describe_with(&set))
}

fn describe_with(set: &InstructionSet) -> String {
    let name = host::processor_name().unwrap_or_else(|| std::env::consts::ARCH.into());
    format!("{name}, {}", set.name)
}

fn unlimited() -> Arc<Ledger> {
    Ledger::of_host(u64::MAX)
}

/// The processor, as a device.
pub struct Cpu {
    name: String,
    /// The reference has none.
    fast: Option<FastPath>,
    float_activations: bool,
    ledger: Arc<Ledger>,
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
        Self { name: "cpu (reference)".into(), fast: None, float_activations: true, ledger: unlimited() }
    }

    /// The fastest path that this processor has and `PEWTER_CPU_ISA` allows.
    pub fn sharing(pool: Arc<Pool>, ledger: Arc<Ledger>) -> Result<Self> {
        Ok(Self::threaded(InstructionSet::best()?, pool, ledger))
    }

    /// The same with threads of its own, and no limit on its memory.
    pub fn new(threads: Option<NonZeroUsize>) -> Result<Self> {
        Self::sharing(Pool::new(threads.unwrap_or_else(default_threads))?.into(), unlimited())
    }

    /// For tests: one for each instruction set that this processor has, best first and portable last.
    pub fn on_each_instruction_set(threads: Option<NonZeroUsize>) -> Result<Vec<Self>> {
        let pool = Arc::new(Pool::new(threads.unwrap_or_else(default_threads))?);
        Ok(InstructionSet::all().map(|set| Self::threaded(set, pool.clone(), unlimited())).collect())
    }

    fn threaded(set: InstructionSet, pool: Arc<Pool>, ledger: Arc<Ledger>) -> Self {
        let arrays = Mutex::new((set.arrays)(pool.clone()));
        Self {
            name: format!("cpu ({})", describe_with(&set)),
            fast: Some(FastPath { set, pool, arrays }),
            float_activations: false,
            ledger,
        }
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    /// Whether a product of a fixed shape multiplies a quantised weight by floats, where it would round them to 8 bits.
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
        // It comes first, since compiling reads the weights.
        let claim = self.ledger.claim(Footprint::new(graph).bytes(Capacity::default()))?;
        match &self.fast {
            Some(FastPath { set, pool, .. }) => {
                (set.compile)(pool.clone(), graph, claim, self.float_activations)
            }
            None => CpuProgram::boxed(graph, Reference::new(graph), claim),
        }
    }
}
