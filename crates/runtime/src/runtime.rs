//! Takes a graph from a user's choice of devices to a program that can be trusted.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use pewter_cpu::Cpu;
use pewter_gpu::{Adapter, Counters, Gpu};
use pewter_graph::{Backend, Bytes, Claim, Error, Graph, Ledger, Program, Result};

use crate::check::{self, Verdict};
use crate::placement::{self, DeviceBudget, Plan, Planner};
use crate::spilled::Spilling;
use crate::{DeviceChoice, Devices, Options, Placement, Requirements, device, tune};

/// The devices that a choice led to. Each is opened only if it gets layers.
pub struct Runtime {
    options: Options,
    /// The first `chosen` are to be used, and the others only if those are too small.
    gpus: Vec<Candidate>,
    chosen: usize,
    cpu: OnceCell<Cpu>,
}

const PAGED: &str = "with some weights read from its file for each token";

struct Candidate {
    name: String,
    adapter: Adapter,
    options: Options,
}

/// A program, and where it runs.
pub struct Compiled {
    pub program: Box<dyn Program>,
    /// The names of its devices.
    pub device: String,
    /// The context that there is room for.
    pub context: usize,
    /// Those of its devices.
    pub ledgers: Vec<Arc<Ledger>>,
    /// Until it is dropped, other models are placed around this one.
    pub allotment: Vec<Claim>,
    pub gpus: Vec<Gpu>,
    /// One for each of `gpus`.
    pub loads: Vec<Loaded>,
}

/// How loading went on one GPU.
#[derive(Debug, Clone)]
pub struct Loaded {
    pub verdict: Verdict,
    /// The bytes of weights that are used in place in their mapped file, and of those that were copied.
    pub wrapped_bytes: u64,
    pub copied_bytes: u64,
}

impl Runtime {
    pub fn open(options: &Options) -> Result<Self> {
        options.tier_cap()?;
        options.asked_tuning_time()?;
        let all = options.adapters();
        let mut ranks = options.chosen(&all)?;
        let chosen = ranks.len();
        if let (DeviceChoice::Auto, &[best]) = (&options.device, &ranks[..]) {
            // A lesser kind of GPU is often slower than the CPU.
            ranks
                .extend((best + 1..all.len()).filter(|&rank| all[rank].caps().kind == all[best].caps().kind));
        }
        let candidate = |(index, &rank): (usize, &usize)| {
            let (name, mut options) = (&all[rank].caps().name, options.clone());
            let has_twin = all.iter().filter(|other| other.caps().name == *name).count() > 1;
            // A GPU that a list names twice stands for two, so that a split can be tried on one.
            if ranks[..index].contains(&rank) {
                options.devices = Devices::private();
            }
            let name = if has_twin { format!("{name} (gpu:{rank})") } else { name.clone() };
            Candidate { name, adapter: all[rank].clone(), options }
        };
        let gpus = ranks.iter().enumerate().map(candidate).collect();
        Ok(Self { options: options.clone(), gpus, chosen, cpu: OnceCell::new() })
    }

    /// Places and compiles `graph`, with room reserved for a first step of any size and guaranteed for its context.
    pub fn compile(&self, graph: &Graph, requirements: &Requirements) -> Result<Compiled> {
        let graph = &*self.fitted(graph, requirements);
        let load = |gpus, placed| self.load(graph, requirements, gpus, placed);
        let on_gpus = match self.place(graph, requirements, &self.gpus) {
            // The CPU was part of that plan.
            Err(refusal @ Error::OutOfMemory(_)) => return Err(refusal),
            placed => placed.and_then(|placed| load(&self.gpus, placed)),
        };
        match on_gpus {
            Err(error)
                if self.options.device == DeviceChoice::Auto
                    && !self.gpus.is_empty()
                    && !matches!(error, Error::Invalid(_) | Error::Io(_)) =>
            {
                tracing::warn!("using the CPU, because {error}");
                load(&[], self.place(graph, requirements, &[])?)
            }
            result => result,
        }
    }

    /// In words, what [`Runtime::compile`] would give the CPU if that is not simply all or nothing, or else why it
    /// would fail.
    pub fn cpu_share(&self, graph: &Graph, requirements: &Requirements) -> Result<Option<String>> {
        let graph = self.fitted(graph, requirements);
        let plan = Planner::new(&graph, &self.budgets(&self.gpus)?, requirements).plan(self.chosen)?;
        let share = plan.cpu_share(&graph, self.gpus.len());
        Ok(match plan.kept_weights {
            Some(_) => Some(format!("{}, {PAGED}", share.as_deref().unwrap_or("all of it"))),
            None => share,
        })
    }

    /// The most that the default contexts of these models may be, for all of them to be loaded. With `leaves_a_part`, a
    /// quarter of the memory stays free. It is no less than one model would get before it spills or is refused.
    pub fn shared_context(&self, models: &[(Graph, Requirements)], leaves_a_part: bool) -> Result<usize> {
        let budgets = self.budgets(&self.gpus)?;
        let (preferred, cpu) = budgets.split_at(self.gpus.len().max(1));
        let room: u64 = preferred.iter().map(|budget| budget.allotted.free()).sum();
        let fitting =
            placement::shared_context(models, preferred, if leaves_a_part { room / 4 * 3 } else { room })?;
        Ok(fitting.max(if cpu.is_empty() { placement::MIN_CONTEXT } else { placement::USEFUL_CONTEXT }))
    }

    /// The graph itself if its GPUs have room for a useful context. If not, its table of embeddings is the first to go.
    fn fitted<'a>(&self, graph: &'a Graph, requirements: &Requirements) -> Cow<'a, Graph> {
        let is_short = |budgets: Vec<DeviceBudget>| {
            let useful = requirements.at_least(placement::USEFUL_CONTEXT);
            Planner::new(graph, &budgets, requirements)
                .longest_context(self.chosen, useful)
                .is_ok_and(|most| most < useful)
        };
        let smaller = graph
            .with_table_on_host()
            .filter(|_| self.chosen > 0 && self.budgets(&self.gpus).is_ok_and(is_short));
        smaller.map_or(Cow::Borrowed(graph), Cow::Owned)
    }

    fn cpu(&self) -> Result<&Cpu> {
        match self.cpu.get() {
            Some(cpu) => Ok(cpu),
            None => device::cpu(&self.options).map(|cpu| self.cpu.get_or_init(|| cpu)),
        }
    }

    fn budgets(&self, gpus: &[Candidate]) -> Result<Vec<DeviceBudget>> {
        let cpu = self.options.device.allows_cpu().then(|| Ok(DeviceBudget::of_cpu(&self.options)));
        gpus.iter().map(|gpu| DeviceBudget::of_gpu(&gpu.adapter, &gpu.options)).chain(cpu).collect()
    }

    fn place(
        &self,
        graph: &Graph,
        requirements: &Requirements,
        gpus: &[Candidate],
    ) -> Result<(Plan, Vec<Claim>)> {
        // Two models that are loaded at once must not both count on the same memory.
        static PLACING: Mutex<()> = Mutex::new(());
        let (budgets, _placing) = (self.budgets(gpus)?, PLACING.lock());
        let mut planner = Planner::new(graph, &budgets, requirements);
        let plan = planner.plan(self.chosen.min(gpus.len()))?;
        let context = plan.context;
        if context < requirements.context {
            tracing::warn!(
                "the context is {context} tokens, not {}, to fit the memory; -c sets it",
                requirements.context
            );
        }
        if let Some(share) =
            plan.cpu_share(graph, gpus.len()).filter(|_| self.options.device == DeviceChoice::Auto)
        {
            tracing::warn!("the model does not fit the GPU's memory, so the CPU takes {share}");
        }
        if plan.kept_weights.is_some() {
            let limit = Bytes(budgets[budgets.len() - 1].allotted.limit());
            tracing::warn!("the model does not fit {limit}, so it runs {PAGED}; --memory raises that");
        }
        planner.allot(&plan).map(|allotment| (plan, allotment))
    }

    fn load(
        &self,
        graph: &Graph,
        requirements: &Requirements,
        candidates: &[Candidate],
        (plan, allotment): (Plan, Vec<Claim>),
    ) -> Result<Compiled> {
        let (mut gpus, mut verdicts, mut names) = (Vec::new(), Vec::new(), Vec::new());
        // The GPU of each node, if it has one.
        let mut owners: Vec<Option<usize>> = vec![None; graph.nodes().len()];
        let used = candidates.iter().zip(&plan.layers).filter(|(_, layers)| !layers.is_empty());
        for (Candidate { name, adapter, options }, layers) in used {
            let nodes = graph.layer_nodes(layers.clone());
            let (gpu, verdict) = self.open_checked(adapter, options, &graph.stage(nodes.clone())?)?;
            let lines = verdict.findings.iter().map(|finding| finding.line.clone());
            lines.chain(verdict.why_nan_is_lost()).for_each(|line| tracing::warn!("on {name}, {line}"));
            let owners = &mut owners[nodes];
            owners.fill(Some(gpus.len()));
            verdict.on_cpu.iter().for_each(|nodes| owners[nodes.clone()].fill(None));
            names.extend(owners.iter().any(Option::is_some).then_some(name.as_str()));
            gpus.push(gpu.with_demotions(verdict.demotions.clone()));
            verdicts.push(verdict);
        }
        let mut ledgers = Vec::from_iter(gpus.iter().map(|gpu| gpu.ledger().clone()));
        let paging = plan
            .kept_weights
            .map(|most| device::cpu(&self.options).map(|cpu| cpu.keeping(most)))
            .transpose()?;
        let cpu = || paging.as_ref().map_or_else(|| self.cpu(), Ok);
        if owners.contains(&None) || plan.spills_from.is_some() {
            ledgers.push(cpu()?.ledger().clone());
            names.push(cpu()?.name());
        }
        let spilling = match gpus.last().zip(plan.spills_from) {
            Some((gpu, first_layer)) => Some(Spilling { gpu, cpu: cpu()?, first_layer }),
            None => None,
        };
        let mut placements: Vec<Placement> = Vec::new();
        for run in owners.chunk_by(|a, b| a == b) {
            let start = placements.last().map_or(0, |last| last.nodes.end);
            let nodes: Range<usize> = start..start + run.len();
            let backend: &dyn Backend = match (run[0], &spilling) {
                (Some(gpu), Some(spilling)) if gpu + 1 == gpus.len() => spilling,
                (Some(gpu), _) => &gpus[gpu],
                (None, _) => cpu()?,
            };
            placements.push(Placement { backend, nodes });
        }
        // The self-check has loaded weights too.
        let before = Vec::from_iter(gpus.iter().map(Gpu::counters));
        let mut program = crate::compile(graph, &placements)?;
        program.guarantee(requirements.capacity(plan.context))?;
        program.reserve(requirements.capacity(requirements.step_tokens.min(plan.context)))?;
        let loaded = |((gpu, before), verdict): ((&Gpu, Counters), Verdict)| Loaded {
            verdict,
            wrapped_bytes: gpu.counters().wrapped_bytes - before.wrapped_bytes,
            copied_bytes: gpu.counters().copied_bytes - before.copied_bytes,
        };
        let loads = gpus.iter().zip(before).zip(verdicts).map(loaded).collect();
        Ok(Compiled {
            program,
            device: names.join(" + "),
            context: plan.context,
            ledgers,
            allotment,
            gpus,
            loads,
        })
    }

    fn open_checked(&self, adapter: &Adapter, options: &Options, stage: &Graph) -> Result<(Gpu, Verdict)> {
        let open = |options: &Options| self.tune_and_check(device::gpu(adapter, options)?, options, stage);
        let (gpu, verdict) = open(options)?;
        let Some(library) = options.shader_library.as_ref().filter(|_| !verdict.findings.is_empty()) else {
            return Ok((gpu, verdict));
        };
        let from_source = open(&Options { shader_library: None, ..options.clone() })?;
        if from_source.1.has_same_faults(&verdict) {
            return Ok((gpu, verdict));
        }
        tracing::warn!(
            "the shader library {} failed the self-check, so kernels are compiled from source",
            library.display()
        );
        Ok((from_source.0, from_source.1.replacing(verdict)))
    }

    fn tune_and_check(&self, usual: Gpu, options: &Options, stage: &Graph) -> Result<(Gpu, Verdict)> {
        let cache = options.cache_dir();
        let cache = cache.as_deref();
        let verdict_on = |gpu: &Gpu| match self.options.skip_self_check {
            true => Ok(Verdict::default()),
            false => Verdict::remembered(
                cache,
                self.options.repeat_self_check,
                gpu,
                stage,
                check::identity(stage),
                || check::examine(gpu, stage, self.cpu()?),
            ),
        };
        // A library holds only the usual shapes.
        let budget = self.options.tuning_time(usual.caps())?.filter(|_| options.shader_library.is_none());
        let Some((cache, budget)) = cache.zip(budget) else {
            return verdict_on(&usual).map(|verdict| (usual, verdict));
        };
        let tuned = tune::tuned(cache, &usual, stage, budget)?;
        let verdict = verdict_on(&tuned)?;
        if !verdict.findings.is_empty() {
            let usual_verdict = verdict_on(&usual)?;
            if !usual_verdict.has_same_faults(&verdict) {
                tracing::debug!("the measured shapes are passed over, since {:?}", verdict.findings);
                return Ok((usual, usual_verdict.replacing(verdict)));
            }
        }
        Ok((tuned, verdict))
    }
}
