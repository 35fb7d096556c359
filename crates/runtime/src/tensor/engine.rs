//! Runs jobs on the CPU or on a GPU. Its lock puts everything done on a device in order.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use bytemuck::{cast_slice, cast_slice_mut};
use pewter_cpu::Cpu;
use pewter_gpu::{Buffer, Gpu, Plan, Queue, Weights};
use pewter_graph::{Error, Graph, Result, Structure, Weight};

use super::storage::{Block, Memory, Resident, Storage, zeroed_words};
use crate::check::{SpotChecks, Verdict};
use crate::{Options, device, lock};

/// Offsets and scalars are part of a structure, so a long run meets ever more of them. A plan is
/// quickly made again, since its kernels stay compiled.
const MAX_PLANS: usize = 8192;

#[derive(Default)]
pub(super) struct Engine {
    pub gpu: Option<GpuEngine>,
    /// With a GPU, it is opened only for ops that fail their check there.
    cpu: Option<Cpu>,
    options: Options,
    pub open_batches: usize,
    /// How often memory for a tensor was allocated, and how many ops the CPU has run.
    pub allocations: u64,
    pub cpu_ops: u64,
}

pub(super) struct GpuEngine {
    pub queue: Queue,
    /// `None` for an op that runs on the CPU.
    plans: HashMap<Structure, Option<Arc<Plan>>>,
    checks: SpotChecks,
    pub gpu: Gpu,
}

/// A graph of one node, with what is bound to its slots.
pub(super) struct Job {
    pub graph: Graph,
    pub slots: Vec<Bound>,
    /// The slot of the result.
    pub written: usize,
    /// The graph's weight, if it has one.
    pub matrix: Option<Arc<Resident>>,
}

/// An operand's memory for the length of one op. No two of a job share any.
pub(super) struct Bound {
    pub storage: Arc<Storage>,
    /// A constant has none on the CPU, which reads its values where they lie.
    pub memory: Option<Memory>,
    /// The byte there at which the storage's first element lies.
    pub origin: usize,
}

impl Engine {
    pub fn new(gpu: Option<Gpu>, options: &Options) -> Result<Self> {
        let mut engine = Self { options: options.clone(), ..Self::default() };
        match gpu {
            Some(gpu) => {
                let (queue, checks) = (Queue::new(&gpu)?, SpotChecks::new(options));
                engine.gpu = Some(GpuEngine { queue, plans: HashMap::new(), checks, gpu });
            }
            None => engine.cpu = Some(device::cpu(options)?),
        }
        Ok(engine)
    }

    fn cpu(&mut self) -> Result<&Cpu> {
        let cpu = self.cpu.take().map_or_else(|| device::cpu(&self.options), Ok)?;
        Ok(self.cpu.insert(cpu))
    }

    /// Does `work` if the device is a GPU.
    pub fn on_queue(&mut self, work: impl FnOnce(&mut Queue) -> Result<()>) -> Result<()> {
        self.gpu.as_mut().map_or(Ok(()), |engine| work(&mut engine.queue))
    }

    pub fn submit_unless_batched(&mut self) -> Result<()> {
        if self.open_batches == 0 { self.on_queue(Queue::submit) } else { Ok(()) }
    }

    pub fn allocate(&mut self, size: usize) -> Result<Block> {
        let memory = match &self.gpu {
            Some(engine) => Memory::Gpu(Buffer::new(&engine.gpu, size)?),
            None => Memory::Host(zeroed_words(size)?),
        };
        self.allocations += 1;
        Ok(Block { memory, number: self.allocations })
    }

    pub fn upload(&mut self, weight: &Weight) -> Result<Resident> {
        let Some(GpuEngine { gpu, queue, .. }) = &mut self.gpu else {
            return Ok(Resident { gpu: None, cpu: self.cpu()?.matrix(weight)?.into() });
        };
        let weights = Weights::of_matrix(gpu, weight)?;
        let pinned = weights.pin(queue)?;
        Ok(Resident { gpu: Some((weights, pinned)), cpu: OnceLock::new() })
    }

    /// `offset` is a multiple of 4, and the rest of the last word may be overwritten.
    pub fn write(&mut self, memory: &Memory, offset: usize, bytes: &[u8]) -> Result<()> {
        match memory {
            Memory::Gpu(buffer) => self.on_queue(|queue| queue.write(buffer, offset, bytes))?,
            Memory::Host(words) => {
                cast_slice_mut(&mut lock(words))[offset..][..bytes.len()].copy_from_slice(bytes)
            }
        }
        Ok(())
    }

    pub fn read(&mut self, memory: &Memory, offset: usize, out: &mut [u8]) -> Result<()> {
        match memory {
            Memory::Gpu(buffer) => self.on_queue(|queue| queue.read(buffer, offset, out))?,
            Memory::Host(words) => out.copy_from_slice(&cast_slice(&lock(words))[offset..][..out.len()]),
        }
        Ok(())
    }

    /// A check that lacks memory is an error, unless this is the `last_try`.
    pub fn run(&mut self, job: &Job, last_try: bool) -> Result<()> {
        let Some(engine) = &mut self.gpu else { return self.run_on_cpu(job) };
        let Some(plan) = engine.plan(&job.graph, last_try)? else { return self.run_on_cpu(job) };
        let buffers = Vec::from_iter(job.slots.iter().filter_map(|slot| match &slot.memory {
            Some(Memory::Gpu(buffer)) => Some(buffer),
            _ => None,
        }));
        let matrix = job.matrix.as_ref().and_then(|resident| resident.gpu.as_ref());
        engine.queue.run(&plan, &buffers, matrix.map(|(_, pinned)| pinned))
    }

    /// A GPU's operands are brought over, and its result is taken back.
    fn run_on_cpu(&mut self, job: &Job) -> Result<()> {
        self.cpu_ops += 1;
        let mut on_host = Vec::new();
        for slot in &job.slots {
            on_host.push(match slot.memory.as_ref().filter(|_| slot.storage.constant().is_none()) {
                Some(memory @ Memory::Gpu(_)) => {
                    let copy = zeroed_words(memory.len())?;
                    self.read(memory, 0, cast_slice_mut(&mut lock(&copy)))?;
                    Some(copy)
                }
                Some(Memory::Host(words)) => Some(words.clone()),
                None => None,
            });
        }
        let mut locked = Vec::from_iter(on_host.iter().map(|words| words.as_deref().map(lock)));
        let mut out = locked[job.written].take().expect("a result is never a constant");
        let slots =
            Vec::from_iter(job.slots.iter().zip(&locked).map(
                |(slot, words)| match slot.storage.constant() {
                    Some(constant) => {
                        let (values, range) = constant.host.location();
                        &values.bytes()[range.start - slot.origin..range.end]
                    }
                    None => words.as_ref().map_or(&[][..], |words| cast_slice(words)),
                },
            ));
        let cpu = self.cpu()?;
        let matrix = match (&job.matrix, job.graph.weights().next()) {
            (Some(resident), Some((_, weight))) => Some(match resident.cpu.get() {
                Some(matrix) => matrix,
                None => cpu.matrix(weight).map(|matrix| resident.cpu.get_or_init(|| matrix))?,
            }),
            _ => None,
        };
        cpu.run(&job.graph, &slots, cast_slice_mut(&mut out), matrix)?;
        match &job.slots[job.written].memory {
            Some(memory @ Memory::Gpu(_)) => self.write(memory, 0, cast_slice(&out)),
            _ => Ok(()),
        }
    }

    /// Frees what it holds for itself, but for compiled kernels.
    pub fn release(&mut self) -> Result<()> {
        self.cpu.iter().for_each(Cpu::release_scratch);
        let Some(engine) = &mut self.gpu else { return Ok(()) };
        (engine.plans, self.cpu) = (HashMap::new(), None);
        engine.queue.release()
    }
}

impl GpuEngine {
    /// Plans are kept by structure, and checked before their first use.
    fn plan(&mut self, graph: &Graph, last_try: bool) -> Result<Option<Arc<Plan>>> {
        self.queue.ensure_alive()?;
        let structure = graph.structure();
        if let Some(plan) = self.plans.get(&structure) {
            return Ok(plan.clone());
        }
        let (plan, _) = Plan::new(&self.gpu, graph)?;
        let plan = match self.checks.verdict(&self.gpu, graph, &plan) {
            // The check is tried again with the next new shape.
            Err(Error::OutOfMemory(_)) if last_try => {
                let op = graph.nodes()[0].op.name();
                self.checks
                    .warn(&self.gpu, format!("there is no memory to check {op}, so it runs on the CPU"));
                None
            }
            Err(error) => return Err(error),
            Ok(Verdict { on_cpu, .. }) if !on_cpu.is_empty() => None,
            Ok(Verdict { demotions, .. }) if demotions.is_empty() => Some(plan),
            Ok(Verdict { demotions, .. }) => Some(Plan::new(&self.gpu.with_demotions(demotions), graph)?.0),
        };
        if self.plans.len() == MAX_PLANS {
            self.plans.clear();
        }
        Ok(self.plans.entry(structure).or_insert(plan.map(Arc::new)).clone())
    }
}
