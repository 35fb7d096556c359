//! An open GPU: its errors, buffers and compiled kernels.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use pewter_graph::{Backend, Error, Graph, Program, Result};
use rayon::prelude::*;

use crate::dispatch::Dispatch;
use crate::lower::Target;
use crate::program::GpuProgram;
use crate::{Caps, Tier, Tuning};

#[derive(Clone)]
pub struct Gpu(pub(crate) Arc<Device>);

#[derive(Clone)]
pub(crate) struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    pub target: Target,
    checked: bool,
    pipelines: Arc<Mutex<HashMap<String, Pipeline>>>,
    /// Why the device can no longer be trusted.
    failure: Arc<OnceLock<String>>,
}

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

impl Gpu {
    pub(crate) fn new(raw: wgpu::Device, queue: wgpu::Queue, target: Target, checked: bool) -> Self {
        let failure = Arc::new(OnceLock::new());
        let (uncaptured, lost) = (failure.clone(), failure.clone());
        // Without a handler, wgpu panics.
        raw.on_uncaptured_error(Arc::new(move |error| drop(uncaptured.set(error.to_string()))));
        raw.set_device_lost_callback(move |_, message| {
            drop(lost.set(format!("the device was lost: {message}")))
        });
        Self(Arc::new(Device { raw, queue, target, checked, pipelines: Arc::default(), failure }))
    }

    /// The same device with other choices. What it has compiled is shared.
    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        Self(Arc::new(Device {
            target: Target { tuning, ..self.0.target.clone() },
            ..Device::clone(&self.0)
        }))
    }

    pub fn caps(&self) -> &Caps {
        &self.0.target.caps
    }

    /// The tier in use, which options may have lowered.
    pub fn tier(&self) -> Tier {
        self.0.target.tier
    }
}

impl Backend for Gpu {
    fn name(&self) -> &str {
        &self.caps().name
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        Ok(Box::new(GpuProgram::new(self.0.clone(), graph)?))
    }
}

impl Device {
    /// Runs `work` and turns whatever wgpu reports meanwhile into an error about `what`.
    pub fn guarded<T>(&self, what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let [validation, internal, memory] =
            [Validation, Internal, OutOfMemory].map(|kind| self.raw.push_error_scope(kind));
        let result = work();
        let [memory, internal, validation] =
            [memory, internal, validation].map(|scope| pollster::block_on(scope.pop()));
        if memory.is_some() {
            return Err(Error::OutOfMemory(format!(
                "{} ran out of memory while {what}; use a smaller model, a shorter context or --device cpu",
                self.target.caps.name
            )));
        }
        match internal.or(validation).map(|error| error.to_string()).or_else(|| self.failure.get().cloned()) {
            Some(cause) => Err(self.failed(what, cause)),
            None => result,
        }
    }

    pub fn failed(&self, what: &str, cause: impl std::fmt::Display) -> Error {
        let name = &self.target.caps.name;
        Error::Device(format!(
            "{name} failed while {what}: {}; try --device cpu",
            cause.to_string().trim_end()
        ))
    }

    /// A buffer of at least `bytes` that kernels can bind as an array of vectors.
    pub fn storage(&self, what: &str, bytes: usize) -> Result<wgpu::Buffer> {
        let limit = self.target.caps.max_binding_bytes;
        if bytes.next_multiple_of(16) as u64 > limit {
            return Err(Error::OutOfMemory(format!(
                "{what} would take {bytes} bytes, but the largest buffer on {} holds {limit}; use a shorter context \
                 or --device cpu",
                self.target.caps.name
            )));
        }
        self.buffer(
            what,
            bytes,
            wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST,
        )
    }

    pub fn buffer(&self, what: &str, bytes: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let size = bytes.max(1).next_multiple_of(16) as u64;
        let mapped_at_creation = usage.contains(wgpu::BufferUsages::MAP_WRITE);
        let descriptor = wgpu::BufferDescriptor { label: Some(what), size, usage, mapped_at_creation };
        self.guarded(&format!("allocating {size} bytes for {what}"), || {
            Ok(self.raw.create_buffer(&descriptor))
        })
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.raw.create_command_encoder(&wgpu::CommandEncoderDescriptor::default())
    }

    pub fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<wgpu::SubmissionIndex> {
        self.queue
            .submit([encoder.finish()])
            .ok_or_else(|| self.failed("submitting work", "the driver refused it"))
    }

    /// Blocks until a submission has run and its buffers are mapped.
    pub fn wait_for(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        let wait = wgpu::PollType::Wait { submission_index: Some(submission), timeout: None };
        self.raw.poll(wait).map(drop).map_err(|error| self.failed("waiting for its work", error))
    }

    /// A pipeline for each dispatch. Those that this device has not compiled yet compile in parallel.
    pub fn pipelines(&self, dispatches: &[Dispatch]) -> Result<Vec<Pipeline>> {
        let known = || self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        let keys: Vec<String> = dispatches.iter().map(|dispatch| dispatch.kernel.key()).collect();
        let mut missing: HashMap<&String, &Dispatch> = keys.iter().zip(dispatches).collect();
        missing.retain(|key, _| !known().contains_key(*key));
        let compiled: Vec<(String, Pipeline)> = missing
            .into_par_iter()
            .map(|(key, dispatch)| Ok((key.clone(), self.compile(dispatch)?)))
            .collect::<Result<_>>()?;
        let mut known = known();
        known.extend(compiled);
        Ok(keys.iter().map(|key| known[key].clone()).collect())
    }

    fn compile(&self, dispatch: &Dispatch) -> Result<Pipeline> {
        let label = Some(dispatch.label.as_str());
        let source = wgpu::ShaderSource::Wgsl(dispatch.kernel.source()?.into());
        let entries: Vec<_> = (dispatch.bindings.iter().zip(0..))
            .map(|(binding, slot)| wgpu::BindGroupLayoutEntry {
                binding: slot,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty: wgpu::BufferBindingType::Storage { read_only: !binding.written },
                    has_dynamic_offset: false,
                    // A stated size spares a check at each dispatch.
                    min_binding_size: wgpu::BufferSize::new(16),
                },
                count: None,
            })
            .collect();
        let checks = wgpu::ShaderRuntimeChecks {
            bounds_checks: self.checked,
            ..wgpu::ShaderRuntimeChecks::unchecked()
        };
        self.guarded(&format!("compiling the kernel \"{}\"", dispatch.label), || {
            // SAFETY: the source is Pewter's own and its loops end. Its indices follow from shapes that
            // the graph builder checked and from steps that `Step::validate` checked.
            let module = unsafe {
                self.raw.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
            };
            let layout = self
                .raw
                .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
            let pipeline_layout = self.raw.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            });
            let raw = self.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&pipeline_layout),
                module: &module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
            Ok(Pipeline { raw, layout })
        })
    }
}
