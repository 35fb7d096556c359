//! The CPU or a GPU behind one set of calls. Its lock puts everything done on a device in order.

use std::sync::OnceLock;

use pewter_cpu::{Cpu, Slot};
use pewter_graph::{Error, Graph, Result, Weight};

use super::gpu_engine::GpuEngine;
use super::memory::{Block, HostBytes, Memory};
use super::storage::{Bound, Resident};

pub(super) struct Engine {
    pub backend: Backend,
    pub open_batches: usize,
    /// Of tensors' memory.
    pub allocations: u64,
}

pub(super) enum Backend {
    Cpu { cpu: Box<Cpu>, ops: u64 },
    Gpu(Box<GpuEngine>),
}

/// A graph of one node, with the memory of its slots.
pub(super) struct Job<'a> {
    pub graph: Graph,
    pub slots: Vec<Bound<'a>>,
    /// The slot of the result.
    pub written: usize,
    /// The graph's weight, if it has one.
    pub matrix: Option<std::sync::Arc<Resident>>,
}

impl Engine {
    pub fn gpu(&mut self) -> Option<&mut GpuEngine> {
        if let Backend::Gpu(gpu) = &mut self.backend { Some(gpu) } else { None }
    }

    pub fn allocate(&mut self, size: usize) -> Result<Block> {
        let memory = match self.gpu() {
            Some(engine) => Memory::Gpu(pewter_gpu::Buffer::new(&engine.gpu, size)?),
            None => Memory::Host(HostBytes::new(size)?.into()),
        };
        self.allocations += 1;
        Ok(Block { memory, number: self.allocations })
    }

    pub fn upload(&mut self, weight: &Weight) -> Result<Resident> {
        Ok(match &mut self.backend {
            Backend::Cpu { cpu, .. } if weight.dims().len() == 2 => {
                Resident { gpu: None, cpu: cpu.matrix(weight)?.into() }
            }
            Backend::Cpu { .. } => Resident { gpu: None, cpu: OnceLock::new() },
            Backend::Gpu(engine) => {
                let weights = pewter_gpu::Weights::of_matrix(&engine.gpu, weight)?;
                let pinned = weights.pin(&mut engine.queue)?;
                Resident { gpu: Some((weights, pinned)), cpu: OnceLock::new() }
            }
        })
    }

    pub fn run(&mut self, job: &Job, last_try: bool) -> Result<()> {
        match &mut self.backend {
            Backend::Cpu { cpu, ops } => {
                *ops += 1;
                // SAFETY: `&mut self` is the device's lock.
                unsafe { run_on_cpu(cpu, job, &job.slots) }
            }
            Backend::Gpu(engine) => engine.run(job, last_try),
        }
    }

    /// `offset` is a multiple of 4, and the rest of the last word may be overwritten.
    pub fn write(&mut self, memory: &Memory, offset: usize, bytes: &[u8]) -> Result<()> {
        match (self.gpu(), memory) {
            (Some(engine), Memory::Gpu(buffer)) => engine.queue.write(buffer, offset, bytes),
            // SAFETY: `&mut self` is the device's lock.
            _ => unsafe { host_bytes(memory) }.map(|all| all[offset..][..bytes.len()].copy_from_slice(bytes)),
        }
    }

    pub fn zero(&mut self, memory: &Memory) -> Result<()> {
        match (self.gpu(), memory) {
            (Some(engine), Memory::Gpu(buffer)) => engine.queue.zero(buffer),
            // SAFETY: `&mut self` is the device's lock.
            _ => unsafe { host_bytes(memory) }.map(|all| all.fill(0)),
        }
    }

    pub fn read(&mut self, memory: &Memory, offset: usize, out: &mut [u8]) -> Result<()> {
        match (self.gpu(), memory) {
            (Some(engine), Memory::Gpu(buffer)) => engine.queue.read(buffer, offset, out),
            // SAFETY: `&mut self` is the device's lock.
            _ => unsafe { host_bytes(memory) }.map(|all| out.copy_from_slice(&all[offset..][..out.len()])),
        }
    }

    pub fn submit(&mut self) -> Result<()> {
        self.gpu().map_or(Ok(()), |engine| engine.queue.submit())
    }

    pub fn submit_unless_batched(&mut self) -> Result<()> {
        if self.open_batches == 0 { self.submit() } else { Ok(()) }
    }

    pub fn wait(&mut self) -> Result<()> {
        self.gpu().map_or(Ok(()), |engine| engine.queue.wait())
    }

    /// Waits, and drops every reference that the device has to a tensor's buffer.
    pub fn let_go(&mut self) -> Result<()> {
        self.gpu().map_or(Ok(()), |engine| engine.queue.let_go())
    }

    /// Frees what it holds for itself, but for compiled kernels.
    pub fn release(&mut self) -> Result<()> {
        match &mut self.backend {
            Backend::Cpu { cpu, .. } => {
                cpu.release_scratch();
                Ok(())
            }
            Backend::Gpu(engine) => engine.release(),
        }
    }
}

/// # Safety
/// Nothing else reads or writes `memory` while the result lives.
#[allow(clippy::mut_from_ref)]
pub(super) unsafe fn host_bytes(memory: &Memory) -> Result<&mut [u8]> {
    let start =
        memory.host_pointer().ok_or_else(|| Error::Invalid("this memory is not the host's".into()))?;
    // SAFETY: the memory is initialised and outlives the slice, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), memory.len()) })
}

/// Runs `job` over `slots`, which are its own or copies of them.
///
/// # Safety
/// Nothing else reads or writes the slots meanwhile.
pub(super) unsafe fn run_on_cpu(cpu: &Cpu, job: &Job, slots: &[Bound]) -> Result<()> {
    let mut bytes = Vec::with_capacity(slots.len());
    for (index, slot) in slots.iter().enumerate() {
        bytes.push(match slot {
            Bound::Variable(memory) => {
                // SAFETY: no two slots share memory, and the caller vouches for the rest.
                let all = unsafe { host_bytes(memory) }?;
                if index == job.written { Slot::Write(all) } else { Slot::Read(all) }
            }
            Bound::Constant { host, origin, .. } => {
                let (storage, range) = host.location();
                Slot::Read(&storage.bytes()[range.start - origin..range.end])
            }
        });
    }
    let matrix = match (&job.matrix, job.graph.weights().next()) {
        (Some(resident), Some((_, weight))) => Some(match resident.cpu.get() {
            Some(matrix) => matrix,
            None => cpu.matrix(weight).map(|matrix| resident.cpu.get_or_init(|| matrix))?,
        }),
        _ => None,
    };
    cpu.run(&job.graph, &mut bytes, matrix)
}
