//! Runs jobs on a GPU, with plans that are kept by structure and checked before their first use.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use pewter_cpu::Cpu;
use pewter_gpu::{Buffer, Gpu, Plan, Queue};
use pewter_graph::{Error, Result, Structure};

use super::engine::{Job, host_bytes, run_on_cpu};
use super::memory::{HostBytes, Memory};
use super::room::Turns;
use super::storage::Bound;
use crate::Options;
use crate::check::{self, Verdict};

/// Offsets and scalars are part of a structure, so a long run meets ever more of them. A plan is
/// quickly made again, since its kernels stay compiled.
const MAX_PLANS: usize = 8192;

pub(super) struct GpuEngine {
    pub queue: Queue,
    /// `None` for an op that runs on the CPU.
    plans: HashMap<Structure, Option<Arc<Plan>>>,
    /// By [`Plan::identity`].
    verdicts: HashMap<u64, Verdict>,
    warnings: Vec<String>,
    cache_dir: Option<PathBuf>,
    skip_self_check: bool,
    threads: Option<NonZeroUsize>,
    float_activations: bool,
    cpu: Option<Cpu>,
    pub gpu: Gpu,
}

impl GpuEngine {
    pub fn new(gpu: Gpu, options: &Options) -> Result<Self> {
        Ok(Self {
            queue: Queue::new(&gpu)?,
            gpu,
            plans: HashMap::new(),
            verdicts: HashMap::new(),
            warnings: Vec::new(),
            cache_dir: options.cache_dir(),
            skip_self_check: options.skip_self_check,
            threads: options.threads,
            float_activations: options.float_activations,
            cpu: None,
        })
    }

    /// A check that lacks memory is an error if `turns` can still make room.
    pub fn run(&mut self, job: &Job, turns: &Turns) -> Result<()> {
        self.queue.ensure_alive()?;
        let structure = job.graph.structure();
        let plan = match self.plans.get(&structure) {
            Some(plan) => plan.clone(),
            None => {
                let plan = self.plan(job, turns)?.map(Arc::new);
                if self.plans.len() == MAX_PLANS {
                    self.plans.clear();
                }
                self.plans.entry(structure).or_insert(plan).clone()
            }
        };
        let Some(plan) = plan else { return self.run_on_cpu(job) };
        let buffers: Vec<&Buffer> = job.slots.iter().filter_map(Bound::buffer).collect();
        self.queue.run(&plan, &buffers, job.matrix.as_ref().and_then(|resident| resident.gpu.as_ref()))
    }

    pub fn release(&mut self) -> Result<()> {
        (self.plans, self.cpu) = (HashMap::new(), None);
        self.queue.release()
    }

    fn plan(&mut self, job: &Job, turns: &Turns) -> Result<Option<Plan>> {
        let plan = Plan::new(&self.gpu, &job.graph)?;
        if self.skip_self_check {
            return Ok(Some(plan));
        }
        let identity = plan.identity();
        if !self.verdicts.contains_key(&identity) {
            let verdict = match self.verdict(job, &plan, &[]) {
                Err(Error::OutOfMemory(_)) if !turns.can_make_room && turns.has_begun() => {
                    self.verdict_in_place(job, &plan)
                }
                verdict => verdict,
            };
            match verdict {
                Ok(verdict) => {
                    verdict.findings.iter().for_each(|finding| self.warn(finding.line.clone()));
                    self.verdicts.insert(identity, verdict);
                }
                // The check is tried again with the next new shape.
                Err(Error::OutOfMemory(_)) if !turns.can_make_room => {
                    let kernels = plan.kernels().join(" and ");
                    self.warn(format!("there is no memory to check {kernels}, so it runs on the CPU"));
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
        }
        match &self.verdicts[&identity] {
            Verdict { on_cpu, .. } if !on_cpu.is_empty() => Ok(None),
            Verdict { demotions, .. } if demotions.is_empty() => Ok(Some(plan)),
            Verdict { demotions, .. } => {
                Plan::new(&self.gpu.with_demotions(demotions.clone()), &job.graph).map(Some)
            }
        }
    }

    fn verdict(&self, job: &Job, plan: &Plan, lent: &[Option<&Buffer>]) -> Result<Verdict> {
        let matrix = job.matrix.as_ref().and_then(|resident| resident.gpu.as_ref());
        let examine = || check::examine_op(&self.gpu, &job.graph, plan, matrix, lent);
        Verdict::remembered(self.cache_dir.as_deref(), false, &self.gpu, &job.graph, plan.identity(), examine)
    }

    /// Checks in the operands' own buffers, while their contents wait on the host.
    fn verdict_in_place(&mut self, job: &Job, plan: &Plan) -> Result<Verdict> {
        let copies = self.download(job)?;
        let lent = job.slots.iter().map(|slot| slot.buffer().filter(|_| matches!(slot, Bound::Variable(_))));
        let verdict = self.verdict(job, plan, &Vec::from_iter(lent));
        job.slots.iter().zip(&copies).try_for_each(|(slot, copy)| self.upload(copy, slot))?;
        verdict
    }

    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            tracing::warn!("on {}, {warning}", self.gpu.caps().name);
            self.warnings.push(warning);
        }
    }

    /// The job's slots, with a copy on the host for each variable.
    fn download<'a>(&mut self, job: &Job<'a>) -> Result<Vec<Bound<'a>>> {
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
        Ok(copies)
    }

    /// Writes one of those copies back. A constant has none.
    fn upload(&mut self, copy: &Bound, slot: &Bound) -> Result<()> {
        let (Bound::Variable(copy), Some(buffer)) = (copy, slot.buffer()) else { return Ok(()) };
        // SAFETY: the copy is the caller's own.
        self.queue.write(buffer, 0, unsafe { host_bytes(copy) }?)
    }

    /// Brings the operands over, and takes the result back.
    fn run_on_cpu(&mut self, job: &Job) -> Result<()> {
        let copies = self.download(job)?;
        let cpu = match &mut self.cpu {
            Some(cpu) => cpu,
            none => none.insert(Cpu::new(self.threads)?.with_float_activations(self.float_activations)),
        };
        // SAFETY: the copies are this function's own.
        unsafe { run_on_cpu(cpu, job, &copies) }?;
        self.upload(&copies[job.written], &job.slots[job.written])
    }
}
