//! Opens the process's devices.

use pewter_cpu::Cpu;
use pewter_gpu::{Adapter, Gpu};
use pewter_graph::Result;

use crate::Options;

pub(crate) fn gpu(adapter: &Adapter, options: &Options) -> Result<Gpu> {
    adapter.open(&options.for_gpu()?)
}

pub(crate) fn cpu(options: &Options) -> Result<Cpu> {
    Ok(Cpu::new(options.threads)?.with_float_activations(options.float_activations))
}
