//! Runs graphs of fixed shapes: towers, encoders and the networks that make pictures.

use std::marker::PhantomData;

use pewter_cpu::Cpu;
use pewter_gpu::Gpu;
use pewter_graph::{Backend, Capacity, Error, Graph, KernelTime, Program, Result, Step, Tensor};

use crate::{DeviceChoice, Options, device};

/// A layer has up to five pieces alive, beside its whole tensors and its weights.
const PIECE_SHARE: u64 = 12;
/// Larger pieces would make the CPU no faster.
const CPU_PIECE_BYTES: u64 = 64 << 20;

/// A device, and the weights that one model's graphs have brought to it.
pub struct Network {
    on: On,
}

enum On {
    Cpu(Cpu),
    Gpu(Box<Gpu>),
}

/// A compiled graph. Its activations have their memory until it is dropped.
pub struct Run<'a> {
    graph: Graph,
    program: Box<dyn Program>,
    network: PhantomData<&'a Network>,
}

impl Network {
    /// On the first of the chosen devices.
    pub fn open(options: &Options) -> Result<Self> {
        let adapters = options.adapters();
        let gpu = options.chosen(&adapters)?.first().map(|&rank| device::gpu(&adapters[rank], options));
        let on = match gpu {
            Some(Err(error)) if options.device == DeviceChoice::Auto => {
                tracing::warn!("using the CPU, because {error}");
                On::Cpu(device::cpu(options)?)
            }
            Some(gpu) => On::Gpu(gpu?.into()),
            None => On::Cpu(device::cpu(options)?),
        };
        Ok(Self { on })
    }

    fn backend(&self) -> &dyn Backend {
        match &self.on {
            On::Cpu(cpu) => cpu,
            On::Gpu(gpu) => &**gpu,
        }
    }

    /// Of its device.
    pub fn name(&self) -> &str {
        self.backend().name()
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        if let On::Gpu(gpu) = &self.on { Some(gpu) } else { None }
    }

    /// The most F32 values that a graph should have in a tensor which it can cut into pieces.
    pub fn piece_len(&self) -> usize {
        let on_gpu =
            |gpu: &Gpu| (gpu.memory_limit() / PIECE_SHARE).min(gpu.caps().max_binding_bytes / 16 * 16);
        (self.gpu().map_or(CPU_PIECE_BYTES, on_gpu) / 4) as usize
    }

    /// The least memory in which `graph` runs without its activations leaving the GPU: those, and one layer's weights.
    pub fn working_bytes(target: &pewter_gpu::Target, graph: &Graph) -> Result<u64> {
        let footprint = target.footprint(graph)?;
        let layers = (0..graph.layer_count()).map(|layer| graph.stage(graph.layer_nodes(layer..layer + 1)));
        let weights = layers.map(|layer| Ok(layer?.weight_bytes() as u64)).collect::<Result<Vec<_>>>()?;
        Ok(footprint.bytes(Capacity::default()) - footprint.weights()
            + weights.into_iter().max().unwrap_or(0))
    }

    pub fn compile(&self, graph: &Graph) -> Result<Run<'_>> {
        Ok(Run { graph: graph.clone(), program: self.backend().compile(graph)?, network: PhantomData })
    }
}

impl Run<'_> {
    /// An input keeps its values for later runs.
    pub fn write<T: bytemuck::Pod>(&mut self, input: Tensor, values: &[T]) -> Result<()> {
        self.program.write(input, bytemuck::cast_slice(values))
    }

    /// The graph's F32 outputs. `tick` is told the share of the layers that have been started, and an error from it
    /// ends the run.
    pub fn run<E: From<Error>>(
        &mut self,
        tick: &mut dyn FnMut(f64) -> std::result::Result<(), E>,
    ) -> std::result::Result<Vec<Vec<f32>>, E> {
        let (layers, mut outputs) = (self.graph.layer_count(), Vec::new());
        for layer in 0..layers {
            let step = Step { nodes: Some(self.graph.layer_nodes(layer..layer + 1)), ..Step::default() };
            self.program.submit(&step, if layer + 1 == layers { self.graph.outputs() } else { &[] })?;
            outputs = self.program.wait()?;
            tick((layer + 1) as f64 / layers as f64)?;
        }
        Ok(outputs.iter().map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect())
    }

    /// The time that each kind of kernel takes in one run.
    pub fn profile(&mut self) -> Result<Vec<KernelTime>> {
        self.program.profile(&Step::default())
    }
}
