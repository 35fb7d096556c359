//! What the views of one tensor share: its memory, which returns to a pool, or a constant's values.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use pewter_gpu::{Buffer, Queue};
use pewter_graph::{Bytes, Error};

use super::device::Shared;
use super::engine::Engine;
use crate::{Result, lock};

pub(super) enum Storage {
    Variable(Variable),
    Constant(Constant),
}

impl Storage {
    pub fn constant(&self) -> Option<&Constant> {
        if let Self::Constant(constant) = self { Some(constant) } else { None }
    }

    /// Two that are not the same can still have one buffer, if the caller has wrapped it again.
    pub fn shares_memory(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || self.known_buffer().is_some_and(|buffer| other.known_buffer() == Some(buffer))
    }

    /// Its buffer, if the caller has seen that.
    fn known_buffer(&self) -> Option<pewter_gpu::wgpu::Buffer> {
        let Self::Variable(variable) = self else { return None };
        let State { block, tenure, .. } = &*lock(&variable.state);
        let Memory::Gpu(buffer) = &block.memory else { return None };
        (*tenure >= Tenure::Exposed).then(|| buffer.wgpu_buffer().clone())
    }
}

pub(super) struct Variable {
    device: Arc<Shared>,
    /// The bytes of its elements, without the padding after them.
    pub bytes: usize,
    pub state: Mutex<State>,
}

pub(super) struct State {
    pub block: Block,
    pub tenure: Tenure,
    /// The host has a view of it, so no op may touch it.
    pub mapped: bool,
}

/// Each is more restricted than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tenure {
    Pooled,
    /// Freed when dropped.
    Persistent,
    /// The caller has seen its buffer, so that cannot be replaced, and writes cannot be put off.
    Exposed,
    /// The buffer is the caller's.
    Borrowed,
}

impl Variable {
    pub fn new(device: &Arc<Shared>, block: Block, bytes: usize, tenure: Tenure) -> Self {
        if tenure != Tenure::Borrowed {
            lock(&device.pool).held_bytes += block.memory.len();
        }
        Self { device: device.clone(), bytes, state: Mutex::new(State { block, tenure, mapped: false }) }
    }

    pub fn restrict(&self, tenure: Tenure) {
        let mut state = lock(&self.state);
        state.tenure = state.tenure.max(tenure);
    }
}

impl Drop for Variable {
    fn drop(&mut self) {
        let State { block: Block { memory, number }, tenure, .. } = &*lock(&self.state);
        if *tenure == Tenure::Borrowed {
            // The caller may free the buffer next. A failure stays with the device, for its next call.
            return drop(lock(&self.device.engine).on_queue(Queue::let_go));
        }
        let mut pool = lock(&self.device.pool);
        pool.held_bytes -= memory.len();
        if *tenure == Tenure::Pooled {
            // Queued ops may still use it, but whatever takes it next is queued after them.
            pool.put(Block { memory: memory.clone(), number: *number });
        }
    }
}

/// Values that stay on the host, and their form on the device while they have one.
pub(super) struct Constant {
    pub host: pewter_graph::Weight,
    pub class: Class,
    pub resident: Mutex<Option<Arc<Resident>>>,
}

/// Each can be cleared from the device by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Weight,
    Table,
}

pub(super) struct Resident {
    /// While the handles live, the self-check finds the weight in the store.
    pub gpu: Option<(pewter_gpu::Weights, pewter_gpu::Pinned)>,
    /// On a GPU it is made only for a product that has fallen back to the CPU.
    pub cpu: OnceLock<pewter_cpu::Panels>,
}

impl Constant {
    pub fn make_resident(&self, device: &Shared, engine: &mut Engine) -> Result<Arc<Resident>> {
        if let Some(resident) = &*lock(&self.resident) {
            return Ok(resident.clone());
        }
        let made = device.with_room(engine, |engine, _| engine.upload(&self.host))?;
        Ok(lock(&self.resident).insert(Arc::new(made)).clone())
    }
}

#[derive(Clone)]
pub(super) enum Memory {
    Host(Words),
    Gpu(Buffer),
}

pub(super) type Words = Arc<Mutex<Box<[u32]>>>;

pub(super) fn zeroed_words(bytes: usize) -> pewter_graph::Result<Words> {
    let short =
        |()| Error::OutOfMemory(format!("cannot allocate {} of memory; use less", Bytes(bytes as u64)));
    Ok(Arc::new(bytemuck::try_zeroed_slice_box(bytes.div_ceil(4)).map_err(short)?.into()))
}

impl Memory {
    pub fn len(&self) -> usize {
        match self {
            Self::Host(words) => size_of_val(&**lock(words)),
            Self::Gpu(buffer) => buffer.bytes(),
        }
    }

    /// Where the host can reach it, if it can.
    pub fn host_pointer(&self) -> Option<NonNull<u8>> {
        match self {
            Self::Host(words) => NonNull::new(lock(words).as_mut_ptr().cast()),
            Self::Gpu(buffer) => buffer.host_pointer(),
        }
    }
}

/// Memory, and the number that orders it in the pool.
pub(super) struct Block {
    pub memory: Memory,
    pub number: u64,
}

#[derive(Default)]
pub(super) struct Pool {
    /// By size and number. Always taking the lowest number gives each round of a loop the same buffers,
    /// and so the same bind groups.
    pub free: BTreeMap<(usize, u64), Memory>,
    /// What tensors hold, in or out of the pool's care.
    pub held_bytes: usize,
}

impl Pool {
    /// Sizes go up by eighths, so that a tensor that grows a little at a time finds its memory again.
    pub fn size_for(bytes: usize) -> usize {
        bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(16))
    }

    pub fn take(&mut self, size: usize) -> Option<Block> {
        let key = *self.free.range((size, 0)..=(size, u64::MAX)).next()?.0;
        self.free.remove(&key).map(|memory| Block { memory, number: key.1 })
    }

    pub fn put(&mut self, Block { memory, number }: Block) {
        self.free.insert((memory.len(), number), memory);
    }
}
