//! Takes a graph from a user's choice of devices to a program that can be trusted.

use std::cell::OnceCell;
use std::ops::Range;

use pewter_cpu::Cpu;
use pewter_gpu::{Adapter, Counters, Gpu};
use pewter_graph::{Backend, Error, Graph, Program, Result};

use crate::check::{self, Verdict};
use crate::placement::{DeviceBudget, Plan, Planner};
use crate::{DeviceChoice, Options, Placement, Requirements, tune};

/// The devices that a choice led to. Each is opened only if it gets layers.
pub struct Runtime {
    options: Options,
    /// With their names. The first `chosen` are to be used, and the others only if those are too small.
    adapters: Vec<(String, Adapter)>,
    chosen: usize,
    cpu: OnceCell<Cpu>,
}

/// A program, and where it runs.
pub struct Compiled {
    pub program: Box<dyn Program>,
    /// The names of its devices.
    pub device: String,
    /// The context that there is room for.
    pub context: usize,
    /// The slots that there is room for beside it.
    pub slots: usize,
    pub gpus: Vec<Gpu>,
    /// One for each of `gpus`.
    pub loads: Vec<Loaded>,
}

/// How loading went on one GPU.
#[derive(Debug, Clone)]
pub struct Loaded {
    pub verdict: Verdict,
    /// Of the weights that are used in place in their mapped file, and of those that were copied.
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
        let named = |rank: usize| {
            let name = &all[rank].caps().name;
            let has_twin = all.iter().filter(|other| other.caps().name == *name).count() > 1;
            (if has_twin { format!("{name} (gpu:{rank})") } else { name.clone() }, all[rank].clone())
        };
        Ok(Self {
            options: options.clone(),
            adapters: ranks.into_iter().map(named).collect(),
            chosen,
            cpu: OnceCell::new(),
        })
    }

    /// Places and compiles `graph`, with room reserved for a first step of any size.
    pub fn compile(&self, graph: &Graph, requirements: &Requirements) -> Result<Compiled> {
        let on_cpu = || {
            self.load(
                graph,
                requirements,
                &Plan { context: requirements.context, layers: Vec::new() },
                usize::MAX,
            )
        };
        if self.adapters.is_empty() {
            return on_cpu();
        }
        match self
            .plan(graph, requirements)
            .and_then(|(plan, slots)| self.load(graph, requirements, &plan, slots))
        {
            Err(error)
                if self.options.device == DeviceChoice::Auto
                    && !matches!(error, Error::Invalid(_) | Error::Io(_)) =>
            {
                tracing::warn!("using the CPU, because {error}");
                on_cpu()
            }
            result => result,
        }
    }

    fn cpu(&self) -> Result<&Cpu> {
        match self.cpu.get() {
            Some(cpu) => Ok(cpu),
            None => Cpu::new(self.options.threads).map(|cpu| self.cpu.get_or_init(|| cpu)),
        }
    }

    fn set_aside_on(&self, budget: usize) -> u64 {
        if budget == 0 { self.options.set_aside } else { 0 }
    }

    /// With the most slots.
    fn plan(&self, graph: &Graph, requirements: &Requirements) -> Result<(Plan, usize)> {
        let budget = |(index, (_, adapter)): (usize, &(String, Adapter))| {
            DeviceBudget::new(adapter, &self.options, self.set_aside_on(index))
        };
        let budgets: Vec<DeviceBudget> =
            self.adapters.iter().enumerate().map(budget).collect::<Result<_>>()?;
        let mut planner = Planner::new(graph, &budgets, requirements);
        let plan = planner.plan(self.chosen, self.options.device.allows_cpu())?;
        if plan.context < requirements.context {
            let Plan { context, .. } = plan;
            tracing::warn!(
                "the context is {context} tokens, not {}, to fit the GPU's memory; -c sets it",
                requirements.context
            );
        }
        let (on_gpus, layers) = (plan.layers.last().map_or(0, |last| last.end), graph.layer_count());
        if on_gpus < layers && self.options.device == DeviceChoice::Auto {
            tracing::warn!(
                "the model does not fit the GPU's memory, so {} of its {layers} layers run on the CPU",
                layers - on_gpus
            );
        }
        planner.most_slots(&plan).map(|slots| (plan, slots))
    }

    fn load(
        &self,
        graph: &Graph,
        requirements: &Requirements,
        plan: &Plan,
        slots: usize,
    ) -> Result<Compiled> {
        let (mut gpus, mut verdicts, mut names) = (Vec::new(), Vec::new(), Vec::new());
        // The GPU of each node, if it has one.
        let mut owners: Vec<Option<usize>> = vec![None; graph.nodes().len()];
        let budgets = self.adapters.iter().zip(&plan.layers).enumerate();
        for (budget, ((name, adapter), layers)) in budgets.filter(|(_, (_, layers))| !layers.is_empty()) {
            let nodes = graph.layer_nodes(layers.clone());
            let (gpu, verdict) =
                self.open_checked(adapter, self.set_aside_on(budget), &graph.stage(nodes.clone())?)?;
            let lines = verdict.findings.iter().map(|finding| finding.line.clone());
            lines.chain(verdict.why_nan_is_lost()).for_each(|line| tracing::warn!("on {name}, {line}"));
            let owners = &mut owners[nodes];
            owners.fill(Some(gpus.len()));
            verdict.on_cpu.iter().for_each(|nodes| owners[nodes.clone()].fill(None));
            names.extend(owners.iter().any(Option::is_some).then_some(name.as_str()));
            gpus.push(gpu.with_demotions(verdict.demotions.clone()));
            verdicts.push(verdict);
        }
        if owners.contains(&None) {
            names.push(self.cpu()?.name());
        }
        let mut placements: Vec<Placement> = Vec::new();
        for run in owners.chunk_by(|a, b| a == b) {
            let start = placements.last().map_or(0, |last| last.nodes.end);
            let nodes: Range<usize> = start..start + run.len();
            let backend: &dyn Backend = match run[0] {
                Some(gpu) => &gpus[gpu],
                None => self.cpu()?,
            };
            placements.push(Placement { backend, nodes });
        }
        // The self-check has loaded weights too.
        let before = Vec::from_iter(gpus.iter().map(Gpu::counters));
        let mut program = crate::compile(graph, &placements)?;
        program.reserve(requirements.capacity(requirements.step_tokens.min(plan.context)))?;
        let loaded = |((gpu, before), verdict): ((&Gpu, Counters), Verdict)| Loaded {
            verdict,
            wrapped_bytes: gpu.counters().wrapped_bytes - before.wrapped_bytes,
            copied_bytes: gpu.counters().uploaded_bytes - before.uploaded_bytes,
        };
        let loads = gpus.iter().zip(before).zip(verdicts).map(loaded).collect();
        Ok(Compiled { program, device: names.join(" + "), context: plan.context, slots, gpus, loads })
    }

    fn open_checked(&self, adapter: &Adapter, set_aside: u64, stage: &Graph) -> Result<(Gpu, Verdict)> {
        let open =
            |options: &pewter_gpu::Options| self.tune_and_check(adapter.open(options)?, options, stage);
        let memory_limit = Some(self.options.memory_limit(adapter).saturating_sub(set_aside));
        let options = pewter_gpu::Options { memory_limit, ..self.options.for_gpu()? };
        let (gpu, verdict) = open(&options)?;
        let Some(library) = options.shader_library.as_ref().filter(|_| !verdict.findings.is_empty()) else {
            return Ok((gpu, verdict));
        };
        let from_source = open(&pewter_gpu::Options { shader_library: None, ..options.clone() })?;
        if from_source.1.has_same_faults(&verdict) {
            return Ok((gpu, verdict));
        }
        tracing::warn!(
            "the shader library {} failed the self-check, so kernels are compiled from source",
            library.display()
        );
        Ok((from_source.0, from_source.1.replacing(verdict)))
    }

    fn tune_and_check(
        &self,
        usual: Gpu,
        options: &pewter_gpu::Options,
        stage: &Graph,
    ) -> Result<(Gpu, Verdict)> {
        let cache = options.cache_dir.as_deref();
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
