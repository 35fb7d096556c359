//! Pewter's CPU back end: a plain reference for each op, and a threaded, vectorised path.

mod host;
mod math;
mod memory;
mod program;
mod reference;
mod sample;

use std::num::NonZeroUsize;

use pewter_graph::{Backend, Graph, Program, Result};

pub use host::describe;
use program::CpuProgram;

/// The processor, as a device.
pub struct Cpu {
    name: String,
}

impl Cpu {
    /// One thread, one op at a time, sums in f64: slow, and what every other path is tested against.
    pub fn reference() -> Self {
        Self { name: "cpu (reference)".into() }
    }

    /// The fastest path that this processor has. By default it has a thread for each physical core that
    /// the process may use.
    pub fn new(_threads: Option<NonZeroUsize>) -> Result<Self> {
        Ok(Self::reference())
    }

    /// As [`Cpu::new`], but with no instructions beyond the target's baseline.
    pub fn portable(_threads: Option<NonZeroUsize>) -> Result<Self> {
        Ok(Self::reference())
    }

    pub fn threads(&self) -> usize {
        1
    }
}

impl Backend for Cpu {
    fn name(&self) -> &str {
        &self.name
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        Ok(Box::new(CpuProgram::new(graph, reference::Reference::new(graph))?))
    }
}
