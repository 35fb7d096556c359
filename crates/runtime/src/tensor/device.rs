//! An open device: its batches, its memory and its counts.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};

use pewter_gpu::{Gpu, Queue};

use super::engine::Engine;
use super::storage::{Class, Constant, Memory, Pool, Storage};
use super::{DeviceInfo, Ops};
use crate::{Result, lock};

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
    /// Held by the weights that are on the device.
    pub weight_bytes: u64,
    /// Held by the RoPE tables that are on the device.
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
        Ok(lock(&self.shared.engine).on_queue(Queue::wait)?)
    }

    /// Its memory and its counts.
    pub fn stats(&self) -> Stats {
        let engine = lock(&self.shared.engine);
        let mut stats =
            Stats { allocations: engine.allocations, dispatches: engine.cpu_ops, ..Stats::default() };
        for (class, bytes) in
            [(Class::Weight, &mut stats.weight_bytes), (Class::Table, &mut stats.table_bytes)]
        {
            self.shared.each_constant(class, |Constant { host, resident, .. }| {
                *bytes += lock(resident).as_ref().map_or(0, |_| host.byte_len() as u64);
            });
        }
        let pool = lock(&self.shared.pool);
        stats.tensor_bytes = pool.held_bytes as u64;
        stats.pool_bytes = pool.free.values().map(Memory::len).sum::<usize>() as u64;
        let Some(engine) = &engine.gpu else { return stats };
        Stats {
            scratch_bytes: engine.queue.held_bytes(),
            allocations: engine.gpu.counters().buffers,
            compilations: engine.gpu.compiled_kernels(),
            dispatches: engine.queue.dispatches(),
            submissions: engine.queue.submissions(),
            ..stats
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
        self.shared.each_constant(class, |constant| *lock(&constant.resident) = None);
        Ok(engine.on_queue(Queue::let_go)?)
    }
}

impl Shared {
    pub fn new(info: DeviceInfo, engine: Engine) -> Self {
        let largest_piece = engine.gpu.as_ref().map(|engine| engine.gpu.target().tuning.largest_piece);
        let (pool, constants) = Default::default();
        Self { info, largest_piece, engine: engine.into(), pool, constants }
    }

    pub fn gpu(&self) -> Option<Gpu> {
        lock(&self.engine).gpu.as_ref().map(|engine| engine.gpu.clone())
    }

    pub fn is_lost(&self) -> bool {
        lock(&self.engine).on_queue(|queue| queue.ensure_alive()).is_err()
    }

    fn each_constant(&self, class: Class, mut visit: impl FnMut(&Constant)) {
        for storage in lock(&self.constants).iter().filter_map(Weak::upgrade) {
            storage.constant().filter(|constant| constant.class == class).map(&mut visit);
        }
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
        let free = std::mem::take(&mut lock(&self.pool).free);
        drop(free);
        engine.on_queue(Queue::let_go)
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
