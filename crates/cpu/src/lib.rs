//! Pewter's CPU back end: a plain reference for each op, and a threaded, vectorised path.

// Kernels index several small arrays in step, which the compiler unrolls into registers.
#![allow(clippy::needless_range_loop)]

mod array;
mod eager;
mod executor;
mod footprint;
mod host;
mod instruction_set;
pub mod math;
mod memory;
mod ops;
mod pool;
mod program;
mod reference;
mod sample;
mod simd;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use pewter_graph::{Backend, Capacity, Claim, Graph, Ledger, Program, Reclaim, Result};

use executor::Executor;
pub use footprint::Footprint;
pub use host::{default_memory, default_threads};
use instruction_set::InstructionSet;
use ops::Ops;
pub use ops::Panels;
pub use pool::Pool;
use pool::lock;
use program::CpuProgram;
pub use reference::reference_row;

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
    /// It serves [`Cpu::run`]. Each program gets a fresh one, so that programs can run side by side.
    executor: Mutex<Executor>,
    ledger: Arc<Ledger>,
    latest: Arc<Latest>,
    /// The bytes of a program's weights that it holds in memory.
    most_weights: u64,
}

/// The repacked weights of the latest program. A tower is compiled for each attachment, and finds them here again.
#[derive(Default)]
struct Latest(Mutex<Option<Arc<(Panels, Claim)>>>);

impl Reclaim for Latest {
    fn reclaim(&self, _: u64) -> bool {
        lock(&self.0).take_if(|weights| Arc::strong_count(weights) == 1).is_some()
    }
}

impl Cpu {
    /// One thread, one op at a time, sums in f64: slow, and what every other path is tested against.
    pub fn reference() -> Self {
        Self::with_executor("reference", Executor::Reference, unlimited())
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
        Self::with_executor(&describe_with(&set), Executor::Fast(Ops::new(set, pool, false)), ledger)
    }

    fn with_executor(name: &str, executor: Executor, ledger: Arc<Ledger>) -> Self {
        let latest = Arc::<Latest>::default();
        ledger.add_cache(Arc::<Latest>::downgrade(&latest));
        Self {
            name: format!("cpu ({name})"),
            executor: executor.into(),
            ledger,
            latest,
            most_weights: u64::MAX,
        }
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    /// Whether a product of a fixed shape multiplies a quantised weight by floats, where it would round them to 8 bits.
    pub fn with_float_activations(self, float_activations: bool) -> Self {
        if let Executor::Fast(ops) = &mut *lock(&self.executor) {
            ops.float_activations = float_activations;
        }
        self
    }

    /// Its programs leave weights in their files as [`Footprint::keeping`] does, and read them again in each step.
    pub fn keeping(self, most_weights: u64) -> Self {
        Self { most_weights, ..self }
    }

    pub fn threads(&self) -> usize {
        if let Executor::Fast(ops) = &*lock(&self.executor) { ops.pool.threads() } else { 1 }
    }
}

impl Backend for Cpu {
    fn name(&self) -> &str {
        &self.name
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        let (footprint, executor) =
            (Footprint::new(graph).keeping(self.most_weights), lock(&self.executor).fresh());
        let weights = executor.repacked_weights(graph, &footprint.paged());
        let kept = lock(&self.latest.0).take().filter(|kept| kept.0.holds_exactly(&weights));
        // The claim comes first, since repacking reads the weights.
        let held = kept.as_ref().map_or(0, |kept| kept.1.bytes());
        let mut claim = self.ledger.claim(footprint.bytes(Capacity::default()) - held)?;
        let panels = match kept {
            Some(kept) => kept,
            None => {
                let bytes = weights.iter().map(|weight| weight.byte_len() as u64).sum();
                Arc::new((executor.repack(&weights)?, claim.split_off(bytes)))
            }
        };
        *lock(&self.latest.0) = Some(panels.clone()).filter(|_| !weights.is_empty());
        Ok(Box::new(CpuProgram::new(graph, executor, panels, footprint, claim)?))
    }
}
