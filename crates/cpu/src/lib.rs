//! Pewter's CPU back end: a plain reference for each op, and a threaded, vectorised path.

// Kernels index several small arrays in step, which the compiler unrolls into registers.
#![allow(clippy::needless_range_loop)]

mod fast;
mod host;
mod math;
mod memory;
mod pool;
mod program;
mod reference;
mod sample;
mod simd;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::sync::Arc;

use pewter_graph::{Backend, Graph, Program, Result, ensure};

use fast::Fast;
use pool::Pool;
use program::CpuProgram;
use reference::Reference;
use simd::{Portable, Simd};

const MAX_THREADS: usize = 1024;

/// The processor's name and the instruction set that [`Cpu::new`] uses on it.
pub fn describe() -> String {
    let name = host::processor_name().unwrap_or_else(|| std::env::consts::ARCH.into());
    format!("{name}, {}", InstructionSet::detect().name)
}

/// The processor, as a device.
pub struct Cpu {
    name: String,
    /// The reference has none.
    fast: Option<(InstructionSet, Arc<Pool>)>,
}

impl Cpu {
    /// One thread, one op at a time, sums in f64: slow, and what every other path is tested against.
    pub fn reference() -> Self {
        Self { name: "cpu (reference)".into(), fast: None }
    }

    /// The fastest path that this processor has. By default it has a thread for each physical core that
    /// the process may use.
    pub fn new(threads: Option<NonZeroUsize>) -> Result<Self> {
        Self::threaded(format!("cpu ({})", describe()), InstructionSet::detect(), threads)
    }

    /// As [`Cpu::new`], but with no instructions beyond the target's baseline.
    pub fn portable(threads: Option<NonZeroUsize>) -> Result<Self> {
        Self::threaded("cpu (portable)".into(), InstructionSet::of(Portable), threads)
    }

    fn threaded(name: String, set: InstructionSet, threads: Option<NonZeroUsize>) -> Result<Self> {
        let threads = threads.unwrap_or_else(host::physical_cores);
        ensure!(
            threads.get() <= MAX_THREADS,
            "cannot run on {threads} threads; ask for at most {MAX_THREADS}"
        );
        Ok(Self { name, fast: Some((set, Arc::new(Pool::new(threads)?))) })
    }

    pub fn threads(&self) -> usize {
        self.fast.as_ref().map_or(1, |(_, pool)| pool.threads())
    }
}

impl Backend for Cpu {
    fn name(&self) -> &str {
        &self.name
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        match &self.fast {
            Some((set, pool)) => (set.compile)(pool.clone(), graph),
            None => CpuProgram::boxed(graph, Reference::new(graph)),
        }
    }
}

type Compile = dyn Fn(Arc<Pool>, &Graph) -> Result<Box<dyn Program>> + Send + Sync;

/// The fast path, built for one [`Simd`].
struct InstructionSet {
    name: &'static str,
    compile: Box<Compile>,
}

impl InstructionSet {
    fn of<S: Simd>(simd: S) -> Self {
        let compile = move |pool, graph: &Graph| CpuProgram::boxed(graph, Fast::new(simd, pool, graph)?);
        Self { name: S::NAME, compile: Box::new(compile) }
    }

    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = simd::Avx2::detect() {
            return Self::of(avx2);
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(neon) = simd::Neon::detect() {
            return Self::of(neon);
        }
        Self::of(Portable)
    }
}
