//! Lists devices and opens them.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, Weak};

use pewter_gpu::{Adapter, Tuning};
use pewter_graph::{Bytes, ensure};

use super::Device;
use super::device::Shared;
use super::engine::Engine;
use super::failure::invalid;
use crate::{DeviceChoice, ErrorKind, Options, Result, error, lock};

/// A device, open or not.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What chooses it in [`DeviceOptions::device`]: `gpu:N` or `cpu`.
    pub id: String,
    /// Its name, for people.
    pub name: String,
    /// `metal`, `vulkan` or `cpu`.
    pub backend: String,
    /// `discrete`, `integrated`, `virtual`, `software` or `cpu`.
    pub kind: String,
    /// The best kernels that a GPU gets: `portable`, `subgroup` or `matrix`.
    pub tier: Option<String>,
    /// Whether it shares the host's memory in a way that lets [`Tensor::map`](super::Tensor::map) work.
    pub unified_memory: bool,
    /// The most bytes that Pewter takes on a GPU.
    pub memory_limit: Option<u64>,
    /// The most bytes in one tensor on a GPU. A weight for a linear layer or an embedding may be larger.
    pub largest_tensor: Option<u64>,
}

/// How to open a [`Device`].
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct DeviceOptions {
    device: Option<String>,
    gpu_memory: Option<u64>,
    threads: Option<usize>,
}

/// The id, memory limit and threads of each open device.
type Identity = (String, Option<u64>, Option<usize>);
static OPEN: Mutex<Vec<(Identity, Weak<Shared>)>> = Mutex::new(Vec::new());

impl DeviceOptions {
    /// The options of [`Device::open`].
    pub fn new() -> Self {
        Self::default()
    }

    /// `auto` (the default: the best GPU, or else the CPU), `cpu`, `gpu`, `gpu:N` or part of a GPU's name.
    pub fn device(self, device: impl Into<String>) -> Self {
        Self { device: Some(device.into()), ..self }
    }

    /// The most memory to take on a GPU. The default leaves room for the display.
    pub fn gpu_memory(self, bytes: u64) -> Self {
        Self { gpu_memory: Some(bytes), ..self }
    }

    /// The threads that the CPU uses. The default is one for each performance core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Opens the device. If it is open already with these limits, and has not been lost, this is another
    /// handle to it.
    pub fn open(&self) -> Result<Device> {
        ensure!(self.threads != Some(0), "the number of threads is 0; make it at least 1");
        let options = Options {
            device: self.device.as_deref().unwrap_or("auto").parse().map_err(invalid)?,
            threads: self.threads.and_then(NonZeroUsize::new),
            gpu_memory: self.gpu_memory.map(Bytes),
            ..Options::default()
        };
        let mut open = lock(&OPEN);
        open.retain(|(_, device)| device.strong_count() > 0);
        let mut find_or_open = |gpu: Option<(usize, Adapter)>| {
            let id = gpu.as_ref().map_or("cpu".into(), |(rank, _)| format!("gpu:{rank}"));
            let identity = (id, self.gpu_memory.filter(|_| gpu.is_some()), self.threads);
            let same = open.iter().filter(|(other, _)| *other == identity);
            if let Some(shared) =
                same.filter_map(|(_, device)| device.upgrade()).find(|shared| !shared.is_lost())
            {
                return Ok(Device::new(shared));
            }
            let device = open_on(gpu, &options, None)?;
            open.push((identity, Arc::downgrade(&device.shared)));
            Ok(device)
        };
        match choose(&options)? {
            Some(gpu) if options.device == DeviceChoice::Auto => find_or_open(Some(gpu)).or_else(|error| {
                tracing::warn!("using the CPU, because {error}");
                find_or_open(None)
            }),
            gpu => find_or_open(gpu),
        }
    }
}

impl Device {
    /// Opens the best GPU, or else the CPU. Opening again gives another handle to the same device, for
    /// as long as it or any of its tensors is alive. [`DeviceOptions`] has the other choices.
    pub fn open() -> Result<Self> {
        DeviceOptions::new().open()
    }

    /// Every GPU, the best first, and then the CPU. None is opened.
    pub fn available() -> Result<Vec<DeviceInfo>> {
        let options = Options::default();
        let gpus = options.adapters().into_iter().enumerate().map(Some);
        gpus.chain([None]).map(|gpu| describe(gpu.as_ref(), &options)).collect()
    }
}

/// A device of its own, with the options that tests and benchmarks need. It is not a stable interface.
pub fn open_with(options: &Options, tuning: Option<Tuning>) -> Result<Device> {
    open_on(choose(options)?, &Options { devices: crate::Devices::private(), ..options.clone() }, tuning)
}

/// The chosen GPU with its rank, or `None` for the CPU.
fn choose(options: &Options) -> Result<Option<(usize, Adapter)>> {
    ensure!(
        !matches!(options.device, DeviceChoice::List(_)),
        "a tensor lives on one device, not a list of them; open each by itself"
    );
    let adapters = options.adapters();
    let ranks = options.chosen(&adapters).map_err(|cause| error(ErrorKind::Device, cause))?;
    Ok(ranks.first().map(|&rank| (rank, adapters[rank].clone())))
}

fn open_on(gpu: Option<(usize, Adapter)>, options: &Options, tuning: Option<Tuning>) -> Result<Device> {
    let opened = gpu.as_ref().map(|(_, adapter)| crate::device::gpu(adapter, options)).transpose()?;
    let opened = opened.map(|gpu| tuning.map_or(gpu.clone(), |tuning| gpu.with_tuning(tuning)));
    let engine =
        Engine::new(opened.map(|gpu| gpu.with_float_activations(options.float_activations)), options)?;
    Ok(Device::new(Shared::new(describe(gpu.as_ref(), options)?, engine).into()))
}

fn describe(gpu: Option<&(usize, Adapter)>, options: &Options) -> Result<DeviceInfo> {
    let crate::DeviceInfo { id, name, backend, kind, tier, .. } = match gpu {
        Some((rank, adapter)) => crate::DeviceInfo::of_gpu(*rank, adapter, options)?,
        None => crate::DeviceInfo::of_cpu()?,
    };
    let adapter = gpu.map(|(_, adapter)| adapter);
    Ok(DeviceInfo {
        id,
        name,
        backend,
        kind,
        tier: tier.map(|tier| tier.to_string()),
        unified_memory: adapter.is_none_or(|adapter| adapter.caps().wraps().is_some()),
        memory_limit: adapter.map(|adapter| options.memory_limit(adapter)),
        largest_tensor: adapter.map(|adapter| adapter.caps().max_binding_bytes / 16 * 16),
    })
}
