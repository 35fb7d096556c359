use std::num::NonZeroUsize;

use pewter_cpu::Cpu;
use pewter_gpu::{Kind, Tier};
use pewter_graph::{Backend, Capacity, Error, Graph, Program, Result};

use crate::choice::Candidate;
use crate::{DeviceChoice, Placement};

const TIER_VARIABLE: &str = "PEWTER_GPU_TIER";

#[derive(Debug, Clone, Default)]
pub struct Options {
    pub device: DeviceChoice,
    /// CPU threads; by default the CPU back end chooses.
    pub threads: Option<NonZeroUsize>,
    /// The highest tier of GPU kernels to use; by default `PEWTER_GPU_TIER`, or else the device's best.
    pub max_tier: Option<Tier>,
}

/// The open device that a choice led to.
pub struct Runtime {
    backend: Box<dyn Backend>,
    /// Set when `auto` took a GPU, which the CPU may then stand in for.
    may_fall_back: bool,
    threads: Option<NonZeroUsize>,
}

/// A program and the name of the device that it runs on.
pub struct Compiled {
    pub program: Box<dyn Program>,
    pub device: String,
}

impl Runtime {
    pub fn open(options: &Options) -> Result<Self> {
        let max_tier = tier_cap(options.max_tier)?;
        let threads = options.threads;
        let cpu = || Ok(Self { backend: Box::new(Cpu::new(threads)?), may_fall_back: false, threads });
        // Asking for the CPU is the way out when a driver is broken, so it must not load one.
        if options.device == DeviceChoice::Cpu {
            return cpu();
        }
        let adapters = pewter_gpu::adapters();
        let ranked: Vec<Candidate> = (adapters.iter().map(|adapter| adapter.caps()))
            .map(|caps| Candidate { name: &caps.name, software: matches!(caps.kind, Kind::Software) })
            .collect();
        let Some(index) = options.device.pick(&ranked)? else { return cpu() };
        let may_fall_back = options.device == DeviceChoice::Auto;
        match adapters[index].open(&pewter_gpu::Options { max_tier, ..Default::default() }) {
            Ok(gpu) => Ok(Self { backend: Box::new(gpu), may_fall_back, threads }),
            Err(error) if may_fall_back => {
                tracing::warn!("using the CPU, because {} did not open: {error}", ranked[index].name);
                cpu()
            }
            Err(error) => Err(error),
        }
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Compiles `graph` with room for steps of `capacity`.
    pub fn compile(&self, graph: &Graph, capacity: Capacity) -> Result<Compiled> {
        let on = |backend: &dyn Backend| {
            let mut compiled =
                crate::compile(graph, &[Placement { backend, layers: 0..graph.layer_count() }])?;
            compiled.program.reserve(capacity)?;
            Ok(compiled)
        };
        match on(self.backend()) {
            Err(error @ (Error::Unsupported(_) | Error::OutOfMemory(_))) if self.may_fall_back => {
                tracing::warn!(
                    "using the CPU, because {} cannot run this model: {error}",
                    self.backend.name()
                );
                on(&Cpu::new(self.threads)?)
            }
            result => result,
        }
    }
}

pub(crate) fn tier_cap(option: Option<Tier>) -> Result<Option<Tier>> {
    let value = std::env::var_os(TIER_VARIABLE).filter(|value| !value.is_empty());
    let (None, Some(value)) = (option, value) else { return Ok(option) };
    let value = value.to_string_lossy();
    value.parse().map(Some).map_err(|_| {
        let tiers = Tier::ALL.map(|tier| tier.to_string()).join(", ");
        Error::Invalid(format!("{TIER_VARIABLE} is {value:?}; unset it or set it to one of {tiers}"))
    })
}

#[cfg(test)]
mod tests {
    use pewter_graph::{Builder, Rows, Shape};

    use super::*;

    struct Refusing(Error);

    impl Backend for Refusing {
        fn name(&self) -> &str {
            "a small GPU"
        }

        fn compile(&self, _: &Graph) -> Result<Box<dyn Program>> {
            Err(self.0.clone())
        }
    }

    fn device_after(error: Error, may_fall_back: bool) -> Result<String> {
        let mut builder = Builder::new();
        let x = builder.input(Shape::new(Rows::Fixed(1), &[4]));
        builder.output(x)?;
        let runtime = Runtime { backend: Box::new(Refusing(error)), may_fall_back, threads: None };
        Ok(runtime.compile(&builder.finish(), Capacity::default())?.device)
    }

    #[test]
    fn auto_takes_the_cpu_when_the_gpu_cannot_hold_the_model() {
        let cpu = Cpu::new(None).unwrap();
        for error in [Error::OutOfMemory("full".into()), Error::Unsupported("too wide".into())] {
            assert_eq!(device_after(error, true).unwrap(), cpu.name());
        }
    }

    #[test]
    fn a_named_device_refuses_and_a_bad_file_is_not_retried() {
        assert!(matches!(device_after(Error::OutOfMemory("full".into()), false), Err(Error::OutOfMemory(_))));
        assert!(matches!(device_after(Error::Io("gone".into()), true), Err(Error::Io(_))));
    }
}
