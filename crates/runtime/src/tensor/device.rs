//! An open device: its batches, its memory and its counts.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};

use super::engine::{Backend, Engine};
use super::memory::Pool;
use super::storage::{Class, Storage};
use super::{DeviceInfo, Ops};
use crate::Result;
pub(super) use crate::lock;

/// A GPU or the CPU, with the tensors on it.
///
/// It has every op of [`Ops`], each of which returns a new tensor. Clones are handles to the same
/// device, which closes when they and all its tensors are dropped.
#[derive(Clone)]
pub struct Device(Ops);

/// Whoever holds `engine` may take the other locks, and those of tensors.
pub(super) struct Shared {
    pub info: DeviceInfo,
    /// A weight of more bytes lies in several buffers.
    pub largest_piece: Option<usize>,
    pub engine: Mutex<Engine>,
    pub pool: Mutex<Pool>,
    pub constants: Mutex<Vec<Weak<Storage>>>,
}

/// The memory that a device holds now, and what it has done since it was opened.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Held by tensors. Each is rounded up by at most an eighth. A caller's own buffers do not count.
    pub tensor_bytes: u64,
    /// Left by dropped tensors, for new ones to reuse.
    pub pool_bytes: u64,
    /// Of the weights that are on the device.
    pub weight_bytes: u64,
    /// Of the RoPE tables that are on the device.
    pub table_bytes: u64,
    /// A GPU's buffers for transfers and for work within an op.
    pub scratch_bytes: u64,
    /// Buffers that the driver or the system was asked for.
    pub allocations: u64,
    /// Kernels compiled.
    pub compilations: u64,
    /// Kernels started for the caller's ops. On the CPU, each op is one.
    pub dispatches: u64,
    /// Times that a GPU was handed the caller's work.
    pub submissions: u64,
}

impl Stats {
    /// All the memory in use.
    pub fn total_bytes(&self) -> u64 {
        self.tensor_bytes + self.pool_bytes + self.weight_bytes + self.table_bytes + self.scratch_bytes
    }
}

/// An open batch: see [`Device::batch`]. Dropping it ends it too, and leaves any error to the device's
/// next call.
#[derive(Debug)]
#[must_use = "the batch ends when this is dropped"]
pub struct Batch(Option<Device>);

impl Batch {
    /// Ends the batch. If it is the outermost, its work is submitted, without waiting.
    pub fn end(mut self) -> Result<()> {
        self.close()
    }

    fn close(&mut self) -> Result<()> {
        let Some(device) = self.0.take() else { return Ok(()) };
        let mut engine = lock(&device.shared.engine);
        engine.open_batches -= 1;
        Ok(engine.submit_unless_batched()?)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        drop(self.close());
    }
}

impl Device {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self(Ops::new(shared))
    }

    /// What it is.
    pub fn info(&self) -> &DeviceInfo {
        &self.shared.info
    }

    /// Holds ops back until the batch ends, and then submits them together, which costs far less than
    /// one by one. Batches nest, and belong to the device rather than to a thread.
    ///
    /// Reading a tensor submits what has gathered, and the batch stays open. A batch is also cut where
    /// one submission would keep the GPU busy for over about 0.1 s, since systems kill long ones, or
    /// would upload over 16 MiB.
    pub fn batch(&self) -> Batch {
        lock(&self.shared.engine).open_batches += 1;
        Batch(Some(self.clone()))
    }

    /// Whether a batch is open.
    pub fn in_batch(&self) -> bool {
        lock(&self.shared.engine).open_batches > 0
    }

    /// Submits all work, even in a batch, and returns when it is done. Work that the GPU dropped is an
    /// error here and in every read.
    pub fn wait(&self) -> Result<()> {
        Ok(lock(&self.shared.engine).wait()?)
    }

    /// Its memory and its counts.
    pub fn stats(&self) -> Stats {
        let engine = lock(&self.shared.engine);
        let resident_bytes = |class: Class| {
            let bytes = |storage: Arc<Storage>| match &*storage {
                Storage::Constant(constant)
                    if constant.class == class && lock(&constant.resident).is_some() =>
                {
                    constant.host.byte_len() as u64
                }
                _ => 0,
            };
            lock(&self.shared.constants).iter().filter_map(Weak::upgrade).map(bytes).sum()
        };
        let (weight_bytes, table_bytes) = (resident_bytes(Class::Weight), resident_bytes(Class::Table));
        let pool = lock(&self.shared.pool);
        let (tensor_bytes, pool_bytes) = (pool.held_bytes as u64, pool.free_bytes() as u64);
        let memory = Stats { tensor_bytes, pool_bytes, weight_bytes, table_bytes, ..Stats::default() };
        match &engine.backend {
            Backend::Cpu { ops, .. } => Stats { allocations: engine.allocations, dispatches: *ops, ..memory },
            Backend::Gpu(engine) => Stats {
                scratch_bytes: engine.queue.held_bytes(),
                allocations: engine.gpu.counters().buffers,
                compilations: engine.gpu.compiled_kernels(),
                dispatches: engine.queue.dispatches(),
                submissions: engine.queue.submissions(),
                ..memory
            },
        }
    }

    /// Frees the memory that dropped tensors left. It waits for the device first.
    pub fn clear_pool(&self) -> Result<()> {
        Ok(self.shared.clear_pool(&mut lock(&self.shared.engine))?)
    }

    /// Frees the device's copy of every [`Weight`](super::Weight). The handles stay good, and each is
    /// uploaded again when it is next used. It waits for the device first.
    pub fn clear_weights(&self) -> Result<()> {
        self.clear_constants(Class::Weight)
    }

    /// The same for every [`RopeTable`](super::RopeTable).
    pub fn clear_tables(&self) -> Result<()> {
        self.clear_constants(Class::Table)
    }

    /// Frees everything but live tensors and compiled kernels: the pool, weights, tables and scratch.
    pub fn reset(&self) -> Result<()> {
        let cleared = [self.clear_weights(), self.clear_tables(), self.clear_pool()];
        lock(&self.shared.engine).release()?;
        cleared.into_iter().collect()
    }

    fn clear_constants(&self, class: Class) -> Result<()> {
        let mut engine = lock(&self.shared.engine);
        for storage in lock(&self.shared.constants).iter().filter_map(Weak::upgrade) {
            match &*storage {
                Storage::Constant(constant) if constant.class == class => *lock(&constant.resident) = None,
                _ => {}
            }
        }
        Ok(engine.let_go()?)
    }
}

impl Shared {
    pub fn new(info: DeviceInfo, backend: Backend) -> Self {
        let mut engine = Engine { backend, open_batches: 0, allocations: 0 };
        let largest_piece = engine.gpu().map(|engine| engine.gpu.target().tuning.largest_piece);
        Self {
            info,
            largest_piece,
            engine: engine.into(),
            pool: Mutex::default(),
            constants: Mutex::default(),
        }
    }

    pub fn is_lost(&self) -> bool {
        lock(&self.engine).gpu().is_some_and(|engine| engine.queue.ensure_alive().is_err())
    }

    /// Does `work`, and if memory is short, does it once more without the pool. It is told which try is the last.
    pub fn with_room<T>(
        &self,
        engine: &mut Engine,
        mut work: impl FnMut(&mut Engine, bool) -> pewter_graph::Result<T>,
    ) -> pewter_graph::Result<T> {
        match work(engine, false) {
            Err(pewter_graph::Error::OutOfMemory(_)) => {
                self.clear_pool(engine).and_then(|()| work(engine, true))
            }
            result => result,
        }
    }

    pub fn clear_pool(&self, engine: &mut Engine) -> pewter_graph::Result<()> {
        let free = lock(&self.pool).drain();
        drop(free);
        engine.let_go()
    }
}

impl fmt::Display for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.info.id, self.info.name)
    }
}

impl Deref for Device {
    type Target = Ops;

    fn deref(&self) -> &Ops {
        &self.0
    }
}

/// Whether both are handles to one open device, so that they can share tensors.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.shared)
    }
}
