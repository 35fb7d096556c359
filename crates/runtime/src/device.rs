//! Opens each device once in a process, with one ledger for its memory and one pool of threads for the CPU.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use pewter_cpu::{Cpu, Pool};
use pewter_gpu::{Adapter, Gpu, Profile};
use pewter_graph::{Ledger, Result};

use crate::Options;

/// Whose devices to use. By default they are the process's.
#[derive(Clone)]
pub struct Devices(Arc<Table>);

#[derive(Default)]
struct Table {
    ledgers: Shared<(Place, Account), Ledger>,
    /// A device has one set of compiled kernels, so their library and their cache tell devices apart.
    gpus: Shared<(Place, [Option<PathBuf>; 2]), pewter_gpu::Device>,
    pools: Shared<NonZeroUsize, Pool>,
}

/// A device under a limit. A caller who states another limit gets another ledger.
#[derive(PartialEq)]
struct Place {
    gpu: Option<(pewter_gpu::wgpu::Adapter, Option<Profile>, Option<u64>)>,
    /// The host's limit, if the memory is the host's.
    host: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Account {
    /// The memory that is taken.
    Taken,
    /// What placement has allotted to the loaded models. The rest is what another can get, since all else gives way.
    Allotted,
}

/// Things that stay open for as long as someone uses them.
struct Shared<K, T>(Mutex<Vec<(K, Weak<T>)>>);

impl<K, T> Default for Shared<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: PartialEq, T> Shared<K, T> {
    fn get<E>(
        &self,
        key: K,
        is_good: impl Fn(&T) -> bool,
        open: impl FnOnce() -> std::result::Result<Arc<T>, E>,
    ) -> std::result::Result<Arc<T>, E> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(_, one)| one.strong_count() > 0);
        let same = all.iter().filter(|(other, _)| *other == key);
        let found = same.filter_map(|(_, one)| one.upgrade()).find(|one| is_good(one));
        found.map_or_else(|| open().inspect(|new| all.push((key, Arc::downgrade(new)))), Ok)
    }
}

impl Default for Devices {
    fn default() -> Self {
        static PROCESS: LazyLock<Devices> = LazyLock::new(Devices::private);
        PROCESS.clone()
    }
}

impl std::fmt::Debug for Devices {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Devices").finish_non_exhaustive()
    }
}

impl Devices {
    /// For a test that counts what a device does, or fills its memory. Only clones share them.
    pub fn private() -> Self {
        Self(Arc::default())
    }
}

impl Place {
    fn new(gpu: Option<&Adapter>, options: &Options) -> Self {
        let limit = options.gpu_memory.map(|bytes| bytes.0);
        Self {
            gpu: gpu.map(|gpu| (gpu.raw().clone(), options.profile, limit)),
            host: gpu.is_none_or(|gpu| gpu.caps().unified_memory).then(|| options.host_limit()),
        }
    }
}

/// The ledger of a GPU, which need not be open, or of the host.
pub(crate) fn ledger(gpu: Option<&Adapter>, account: Account, options: &Options) -> Arc<Ledger> {
    let place = Place::new(gpu, options);
    let new = match gpu {
        Some(gpu) => {
            let limit = gpu.caps().memory_limit(options.gpu_memory.map(|bytes| bytes.0));
            Ledger::of_gpu(&gpu.caps().name, limit, place.host.map(|_| ledger(None, account, options)))
        }
        None => Ledger::of_host(options.host_limit()),
    };
    let Ok(ledger) =
        options.devices.0.ledgers.get::<std::convert::Infallible>((place, account), |_| true, || Ok(new));
    ledger
}

/// A device that was lost is replaced. One with injected faults is never shared, though its ledger is.
pub(crate) fn gpu(adapter: &Adapter, options: &Options) -> Result<Gpu> {
    let (asked, ledger) = (options.for_gpu()?, ledger(Some(adapter), Account::Taken, options));
    // The tier is a matter of which kernels are chosen, so the device itself gets all that it has.
    let open = || adapter.open_device(&pewter_gpu::Options { max_tier: None, ..asked.clone() }, ledger);
    let key = (Place::new(Some(adapter), options), [asked.shader_library.clone(), asked.cache_dir.clone()]);
    let device = match options.faults.are_none() {
        true => options.devices.0.gpus.get(key, |device| !device.is_lost(), open)?,
        false => open()?,
    };
    Ok(Gpu::new(device, &asked))
}

pub(crate) fn cpu(options: &Options) -> Result<Cpu> {
    let threads = options.threads.unwrap_or_else(pewter_cpu::default_threads);
    let pool = options.devices.0.pools.get(threads, |_| true, || Pool::new(threads).map(Arc::new))?;
    let cpu = Cpu::sharing(pool, ledger(None, Account::Taken, options))?;
    Ok(cpu.with_float_activations(options.float_activations))
}
