//! What the views of one tensor share.

use std::sync::{Arc, Mutex, OnceLock};

use super::device::{Shared, lock};
use super::engine::Engine;
use super::memory::{Block, Memory};
use crate::Result;

pub(super) enum Storage {
    Variable(Variable),
    Constant(Constant),
}

impl Storage {
    /// Two that are not the same can still have one buffer, if the caller has wrapped it again.
    pub fn shares_memory(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || self.known_buffer().is_some_and(|buffer| other.known_buffer() == Some(buffer))
    }

    /// Its buffer, if the caller has seen that.
    fn known_buffer(&self) -> Option<pewter_gpu::wgpu::Buffer> {
        let Self::Variable(variable) = self else { return None };
        match &*lock(&variable.state) {
            State { block: Block { memory: Memory::Gpu(buffer), .. }, tenure, .. }
                if *tenure >= Tenure::Exposed =>
            {
                Some(buffer.wgpu_buffer().clone())
            }
            _ => None,
        }
    }
}

pub(super) struct Variable {
    device: Arc<Shared>,
    /// Those of its elements, without the padding after them.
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
            return drop(lock(&self.device.engine).let_go());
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
    pub cpu: OnceLock<pewter_cpu::Matrix>,
}

impl Constant {
    pub fn new(host: pewter_graph::Weight, class: Class) -> Self {
        Self { host, class, resident: Mutex::default() }
    }

    pub fn make_resident(&self, device: &Shared, engine: &mut Engine) -> Result<Arc<Resident>> {
        if let Some(resident) = &*lock(&self.resident) {
            return Ok(resident.clone());
        }
        let made = device.with_room(engine, |engine, _| engine.upload(&self.host))?;
        Ok(lock(&self.resident).insert(Arc::new(made)).clone())
    }
}

/// An operand's memory for the length of one op.
pub(super) enum Bound<'a> {
    Variable(Memory),
    /// A dense weight, whose first element lies `origin` bytes into its slot.
    Constant {
        host: &'a pewter_graph::Weight,
        buffer: Option<pewter_gpu::Buffer>,
        origin: usize,
    },
}

impl Bound<'_> {
    pub fn buffer(&self) -> Option<&pewter_gpu::Buffer> {
        match self {
            Self::Variable(Memory::Gpu(buffer)) => Some(buffer),
            Self::Variable(Memory::Host(_)) => None,
            Self::Constant { buffer, .. } => buffer.as_ref(),
        }
    }

    pub fn origin(&self) -> usize {
        if let Self::Constant { origin, .. } = self { *origin } else { 0 }
    }
}
