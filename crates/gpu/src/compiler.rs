//! Turns kernels into pipelines: once each, in parallel, and never waiting for ever.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::Duration;

use pewter_graph::{Error, Result};

use crate::device::{Reporter, lock};
use crate::dispatch::Dispatch;
use crate::precompiled::{Cache, Library};
use crate::shader::Kernel;
use crate::{Faults, Options};

/// Some Mac drivers never finish some kernels.
const DEADLINE: Duration = Duration::from_secs(60);
const TRIAL_DEADLINE: Duration = Duration::from_secs(5);

/// Each thread that compiles holds a clone.
static THREADS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// Whether a thread is in a driver's compiler, as one that passed its deadline may be for good.
pub fn is_compiling() -> bool {
    Arc::strong_count(&THREADS) > 1
}

#[derive(Clone)]
pub struct Pipeline {
    /// No two have the same.
    pub id: u64,
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

#[derive(Clone)]
pub struct Compiler {
    device: wgpu::Device,
    reporter: Reporter,
    checked: bool,
    faults: Faults,
    cache: Option<Arc<Cache>>,
    library: Option<Arc<Library>>,
    /// A thread was left behind in the driver, where it may hold the cache's lock.
    hung: Arc<AtomicBool>,
    /// Failures are kept too, so that a kernel can hang the compiler only once.
    known: Arc<Mutex<HashMap<String, Result<Pipeline>>>>,
}

#[derive(Clone)]
struct Job {
    key: String,
    label: String,
    source: Source,
    interface: Interface,
}

#[derive(Clone)]
enum Source {
    Own(Kernel),
    /// WGSL from the library's user. The job's label is its entry point.
    Custom(String),
}

/// What a kernel is given.
#[derive(Clone)]
pub struct Interface {
    pub slots: Vec<Slot>,
    pub param_words: usize,
}

#[derive(Clone, Copy)]
pub struct Slot {
    pub binding: u32,
    pub written: bool,
    /// Stating it spares a check at each dispatch.
    pub least_bytes: u64,
}

impl Compiler {
    pub fn new(device: wgpu::Device, reporter: Reporter, options: &Options) -> Self {
        let cache = options.cache_dir.as_ref().and_then(|folder| Cache::open(&device, &reporter, folder));
        let library =
            options.shader_library.as_ref().and_then(|path| Library::open(&device, &reporter, path));
        Self {
            device,
            reporter,
            checked: options.checked,
            faults: options.faults.clone(),
            cache: cache.map(Arc::new),
            library: library.map(Arc::new),
            hung: Arc::default(),
            known: Arc::default(),
        }
    }

    /// One for kernels that are only timed. It keeps nothing on disk, and soon gives up on a kernel.
    pub fn for_trials(&self) -> Self {
        let faults = Faults { compile_deadline: Some(TRIAL_DEADLINE), ..self.faults.clone() };
        Self { faults, cache: None, library: None, known: Arc::default(), ..self.clone() }
    }

    pub fn library(&self) -> Option<&Library> {
        self.library.as_deref()
    }

    /// Tells apart the ways in which the same source may be compiled.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.checked, self.library().map(|library| &library.checksum)).hash(&mut hasher);
        hasher.finish()
    }

    /// A pipeline for each dispatch.
    pub fn pipelines<'a>(&self, dispatches: impl IntoIterator<Item = &'a Dispatch>) -> Result<Vec<Pipeline>> {
        let dispatches = Vec::from_iter(dispatches);
        let keys: Vec<String> = dispatches.iter().map(|dispatch| dispatch.kernel.key()).collect();
        let mut missing: HashMap<&String, &Dispatch> = keys.iter().zip(dispatches).collect();
        missing.retain(|key, _| !lock(&self.known).contains_key(*key));
        let job = |(key, dispatch): (&String, &Dispatch)| Job {
            key: key.clone(),
            label: dispatch.label.clone(),
            source: Source::Own(dispatch.kernel.clone()),
            interface: Interface {
                slots: Vec::from_iter(dispatch.bindings.iter().zip(0..).map(|(buffer, binding)| Slot {
                    binding,
                    written: buffer.written,
                    least_bytes: 16,
                })),
                param_words: dispatch.params.len(),
            },
        };
        if !missing.is_empty() {
            let (wanted, used) = (missing.len(), self.library().map_or(0, Library::used));
            // Any library has the fence, so that says nothing of whether it is for this model.
            let is_fence = missing.values().all(|dispatch| dispatch.kernel.template == "fence");
            self.compile_all(missing.into_iter().map(job).collect())?;
            if let Some(library) = self.library().filter(|_| !is_fence) {
                library.judge(library.used() - used, wanted);
            }
            if let Some(cache) = self.cache() {
                cache.save();
            }
        }
        let known = lock(&self.known);
        keys.iter().map(|key| known[key].clone()).collect()
    }

    pub fn custom(&self, wgsl: &str, entry_point: &str, interface: &Interface) -> Result<Pipeline> {
        let key = format!("{entry_point} of {wgsl}");
        if !lock(&self.known).contains_key(&key) {
            let (source, interface) = (Source::Custom(wgsl.into()), interface.clone());
            self.compile_all(vec![Job { key: key.clone(), label: entry_point.into(), source, interface }])?;
        }
        lock(&self.known)[&key].clone()
    }

    /// How many kernels it has been through.
    pub fn count(&self) -> usize {
        lock(&self.known).len()
    }

    fn cache(&self) -> Option<&Cache> {
        self.cache.as_deref().filter(|_| !self.hung.load(Ordering::Relaxed))
    }

    /// Leaves a result in `known` for every job. Each has a thread of its own, since a thread that is
    /// stuck in a driver can only be left behind.
    fn compile_all(&self, mut waiting: Vec<Job>) -> Result<()> {
        let most = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let deadline = self.faults.compile_deadline.unwrap_or(DEADLINE);
        let (sender, receiver) = mpsc::channel();
        let mut running: HashMap<String, Job> = HashMap::new();
        loop {
            while let Some(job) = waiting.pop_if(|_| running.len() < most) {
                running.insert(job.key.clone(), job.clone());
                let (compiler, sender, counted) = (self.clone(), sender.clone(), THREADS.clone());
                let work = move || {
                    let result = compiler.compile(&job);
                    // If this thread held the device last, it would close it out of turn, or as the process ends.
                    drop((compiler, counted));
                    drop(sender.send((result, job.key)))
                };
                let started = std::thread::Builder::new().name("pewter compiler".into()).spawn(work);
                started.map_err(|error| {
                    Error::OutOfMemory(format!("cannot start a thread to compile kernels: {error}"))
                })?;
            }
            if running.is_empty() {
                return Ok(());
            }
            if let Ok((result, key)) = receiver.recv_timeout(deadline) {
                running.remove(&key);
                lock(&self.known).entry(key).or_insert(result);
                continue;
            }
            self.hung.store(true, Ordering::Relaxed);
            let stuck = running.drain().map(|(_, job)| job);
            if self.library().is_some_and(Library::abandon) {
                waiting.extend(stuck);
            } else {
                let failed = |label: &str| {
                    self.reporter.failed(&compiling(label), format!("it took over {deadline:?}"))
                };
                lock(&self.known).extend(stuck.map(|job| (job.key, Err(failed(&job.label)))));
            }
        }
    }

    fn compile(&self, job: &Job) -> Result<Pipeline> {
        let descriptor = |source: String| wgpu::ShaderModuleDescriptor {
            label: Some(&job.label),
            source: wgpu::ShaderSource::Wgsl(source.into()),
        };
        let kernel = match &job.source {
            Source::Own(kernel) => kernel,
            Source::Custom(wgsl) => {
                let build = || {
                    Ok(self.pipeline(
                        job,
                        &self.device.create_shader_module(descriptor(wgsl.clone())),
                        &job.label,
                    ))
                };
                return self.reporter.guarded(&compiling(&job.label), build);
            }
        };
        let mut source = kernel.source()?;
        let precompiled = self.library().and_then(|library| {
            let build =
                |module: &wgpu::ShaderModule, entry_point: &str| self.pipeline(job, module, entry_point);
            library.build(&self.device, &self.reporter, (kernel.template, &source), build)
        });
        if let Some(pipeline) = precompiled {
            return Ok(pipeline);
        }
        if let Some(edit) = &self.faults.edit_kernel {
            source = edit(&job.label, source);
        }
        let checks = wgpu::ShaderRuntimeChecks {
            bounds_checks: self.checked,
            ..wgpu::ShaderRuntimeChecks::unchecked()
        };
        let (what, mut messages) = (compiling(&job.label), Vec::new());
        let built = self.reporter.guarded(&what, || {
            // SAFETY: the source is Pewter's own and its loops end. Its indices follow from shapes that
            // the graph builder checked and from steps that `Step::validate` checked.
            let module = unsafe { self.device.create_shader_module_trusted(descriptor(source), checks) };
            let info = pollster::block_on(module.get_compilation_info());
            messages.extend(info.messages.into_iter().map(|message| message.message));
            Ok(self.pipeline(job, &module, "main"))
        });
        // wgpu's error quotes what the driver's compiler says, but not what naga does.
        built.map_err(|error| match error {
            Error::Device(_) if !messages.is_empty() => self.reporter.failed(&what, messages.concat()),
            error => error,
        })
    }

    /// Failures are reported to the caller's error scopes.
    fn pipeline(&self, job: &Job, module: &wgpu::ShaderModule, entry_point: &str) -> Pipeline {
        let (device, label) = (&self.device, Some(job.label.as_str()));
        let entries: Vec<_> = (job.interface.slots.iter())
            .map(|&Slot { binding, written, least_bytes }| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty: wgpu::BufferBindingType::Storage { read_only: !written },
                    has_dynamic_offset: false,
                    min_binding_size: wgpu::BufferSize::new(least_bytes),
                },
                count: None,
            })
            .collect();
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 4 * job.interface.param_words as u32,
        });
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module,
            entry_point: Some(entry_point),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: matches!(job.source, Source::Custom(_)),
            },
            cache: self.cache().map(|cache| &cache.raw),
        });
        static MADE: AtomicU64 = AtomicU64::new(0);
        Pipeline { id: MADE.fetch_add(1, Ordering::Relaxed), raw, layout }
    }
}

fn compiling(label: &str) -> String {
    format!("compiling the kernel \"{label}\"")
}
