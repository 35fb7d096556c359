//! Runs jobs on a GPU, with plans that are kept by structure and checked before their first use.

use std::collections::HashMap;
use std::sync::Arc;

use pewter_cpu::Cpu;
use pewter_gpu::{Buffer, Gpu, Plan, Queue};
use pewter_graph::{Error, Result, Structure};

use super::engine::{Job, host_bytes, run_on_cpu};
use super::memory::{HostBytes, Memory};
use super::storage::Bound;
use crate::check::{SpotChecks, Verdict};
use crate::{Options, device};

/// Offsets and scalars are part of a structure, so a long run meets ever more of them. A plan is
/// quickly made again, since its kernels stay compiled.
const MAX_PLANS: usize = 8192;

pub(super) struct GpuEngine {
    pub queue: Queue,
    /// `None` for an op that runs on the CPU.
    plans: HashMap<Structure, Option<Arc<Plan>>>,
    checks: SpotChecks,
    options: Options,
    cpu: Option<Cpu>,
    pub gpu: Gpu,
}

impl GpuEngine {
    pub fn new(gpu: Gpu, options: &Options) -> Result<Self> {
        let (queue, checks) = (Queue::new(&gpu)?, SpotChecks::new(options));
        Ok(Self { queue, plans: HashMap::new(), checks, options: options.clone(), cpu: None, gpu })
    }

    /// A check that lacks memory is an error, unless this is the `last_try`.
    pub fn run(&mut self, job: &Job, last_try: bool) -> Result<()> {
        self.queue.ensure_alive()?;
        let structure = job.graph.structure();
        let plan = match self.plans.get(&structure) {
            Some(plan) => plan.clone(),
            None => {
                let plan = self.plan(job, last_try)?.map(Arc::new);
                if self.plans.len() == MAX_PLANS {
                    self.plans.clear();
                }
                self.plans.entry(structure).or_insert(plan).clone()
            }
        };
        let Some(plan) = plan else { return self.run_on_cpu(job) };
        let buffers: Vec<&Buffer> = job.slots.iter().filter_map(Bound::buffer).collect();
        let matrix = job.matrix.as_ref().and_then(|resident| resident.gpu.as_ref());
        self.queue.run(&plan, &buffers, matrix.map(|(_, pinned)| pinned))
    }

    pub fn release(&mut self) -> Result<()> {
        (self.plans, self.cpu) = (HashMap::new(), None);
        self.queue.release()
    }

    fn plan(&mut self, job: &Job, last_try: bool) -> Result<Option<Plan>> {
        let (plan, _) = Plan::new(&self.gpu, &job.graph)?;
        Ok(match self.checks.verdict(&self.gpu, &job.graph, &plan) {
            // The check is tried again with the next new shape.
            Err(Error::OutOfMemory(_)) if last_try => {
                let op = job.graph.nodes()[0].op.name();
                self.checks
                    .warn(&self.gpu, format!("there is no memory to check {op}, so it runs on the CPU"));
                None
            }
            Err(error) => return Err(error),
            Ok(Verdict { on_cpu, .. }) if !on_cpu.is_empty() => None,
            Ok(Verdict { demotions, .. }) if demotions.is_empty() => Some(plan),
            Ok(Verdict { demotions, .. }) => {
                Some(Plan::new(&self.gpu.with_demotions(demotions), &job.graph)?.0)
            }
        })
    }

    /// Brings the operands over, and takes the result back.
    fn run_on_cpu(&mut self, job: &Job) -> Result<()> {
        let mut copies = Vec::new();
        for slot in &job.slots {
            copies.push(match slot {
                Bound::Variable(Memory::Gpu(buffer)) => {
                    let copy = Memory::Host(HostBytes::new(buffer.bytes())?.into());
                    // SAFETY: the copy is this function's own.
                    self.queue.read(buffer, 0, unsafe { host_bytes(&copy) }?)?;
                    Bound::Variable(copy)
                }
                Bound::Variable(memory) => Bound::Variable(memory.clone()),
                &Bound::Constant { host, origin, .. } => Bound::Constant { host, origin, buffer: None },
            });
        }
        let cpu = match &mut self.cpu {
            Some(cpu) => cpu,
            none => none.insert(device::cpu(&self.options)?),
        };
        // SAFETY: the copies are this function's own.
        unsafe { run_on_cpu(cpu, job, &copies) }?;
        let (Bound::Variable(result), Some(buffer)) = (&copies[job.written], job.slots[job.written].buffer())
        else {
            return Ok(());
        };
        // SAFETY: as above.
        self.queue.write(buffer, 0, unsafe { host_bytes(result) }?)
    }
}
