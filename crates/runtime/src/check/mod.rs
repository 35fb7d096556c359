//! The self-check: a GPU's kernels for a graph, against the CPU, before their first use.
//!
//! Kernels have a model's dimensions baked in, so it is the model's own pieces and weights that run. A piece whose rows
//! vary with the step gets a `trial` of a few short steps. One of a fixed shape may be far too large for the CPU to
//! repeat, so it gets a `spot` check.

mod decoder;
mod spot;
mod trial;
mod verdict;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use pewter_gpu::{Gpu, Plan, Probe, Tier};
use pewter_graph::{Backend, EXACT_TOKENS, Error, Graph, Op, Result};

pub(crate) use self::decoder::Decoder;
pub use self::trial::LAYERS_LIMIT;
pub(crate) use self::trial::Trial;
pub(crate) use self::verdict::identity;
pub use self::verdict::{Finding, Verdict};
use crate::Options;

type Demotions = BTreeMap<String, Tier>;
type Outcome<T> = std::result::Result<T, Fault>;

/// Enough for a fault that shows only when one kernel feeds the next.
const LAYERS_RUN_TOGETHER: usize = 2;

/// Finds the highest tier at which each kernel answers as `cpu` does.
pub(crate) fn examine(gpu: &Gpu, graph: &Graph, cpu: &dyn Backend) -> Result<Verdict> {
    let mut verdict = Verdict::default();
    let (plan, _) = Plan::new(gpu, graph)?;
    plan.compile_ahead(gpu);
    let probes = plan.probes(graph);
    let mut passed = Vec::new();
    for probe @ Probe { places, kernels, .. } in &probes {
        let trial = trial_of(probe, gpu, graph, cpu)?;
        match verdict.settle(gpu, |gpu| trial.outcome_on(gpu), kernels, true)? {
            Some(lapses) => passed.push((kernels, trial, verdict.demotions.clone(), lapses)),
            None => verdict.on_cpu.extend(places.iter().map(|place| graph.unbroken(place.clone()))),
        }
    }
    // Once ops have moved to the CPU, no whole layer runs on the GPU.
    if let (Some(first), true) = (graph.nodes().first(), verdict.on_cpu.is_empty()) {
        let layers = graph.piece(graph.layer_nodes(first.layer..first.layer + LAYERS_RUN_TOGETHER))?;
        let kernels: Vec<String> = probes.iter().flat_map(|probe| probe.kernels.clone()).collect();
        let trial = Trial::of_layers(layers, cpu)?;
        if verdict.settle(gpu, |gpu| trial.outcome_on(gpu), &kernels, false)?.is_none() {
            verdict.on_cpu.push(0..graph.nodes().len());
            passed.clear();
        }
    }
    for (kernels, trial, demotions, mut lapses) in passed {
        // A later finding may have given this piece other kernels.
        if kernels.iter().any(|name| demotions.get(name) != verdict.demotions.get(name)) {
            lapses = trial.outcome_on(&gpu.with_demotions(verdict.demotions.clone()))?.unwrap_or(lapses);
        }
        verdict.inexact.extend(kernels.iter().filter(|_| lapses.is_inexact).cloned());
        verdict.drops_nan.extend(kernels.iter().filter(|_| lapses.drops_nan).cloned());
    }
    Ok(verdict)
}

fn trial_of(
    Probe { places, row_counts, .. }: &Probe,
    gpu: &Gpu,
    graph: &Graph,
    cpu: &dyn Backend,
) -> Result<Trial> {
    let piece = graph.piece(places[0].clone())?;
    // The kernel for the most rows is tried with all that it takes.
    let mut short =
        Vec::from_iter(row_counts.iter().copied().filter(|rows| (2..=EXACT_TOKENS).contains(rows)));
    short.pop();
    short.push(EXACT_TOKENS);
    let exact_lengths = affordable(gpu, &piece, &short)?;
    // Residual sums hand a NaN on whatever the layers do with it, so only the way from the last norm to the sampler
    // must keep it.
    let last = |wanted: fn(&Op) -> bool| graph.nodes().iter().rposition(|node| wanted(&node.op));
    let carries_nan = last(|op| matches!(op, Op::Sample { .. })).is_some_and(|sample| {
        let first = last(|op| matches!(op, Op::Norm { .. })).unwrap_or(sample);
        places.iter().any(|place| place.end > first)
    });
    let row_counts = affordable(gpu, &piece, row_counts)?;
    Ok(Trial::of_piece(piece, &row_counts, cpu)?.with_lapses(exact_lengths, carries_nan))
}

/// The verdicts on graphs of fixed shapes. Those come in every size, so each piece has a verdict of its own.
pub(crate) struct SpotChecks {
    /// By [`Probe::identity`].
    verdicts: HashMap<u64, Verdict>,
    warnings: Vec<String>,
    cache_dir: Option<PathBuf>,
    skip: bool,
}

impl SpotChecks {
    pub fn new(options: &Options) -> Self {
        let (cache_dir, skip) = (options.cache_dir(), options.skip_self_check);
        Self { verdicts: HashMap::new(), warnings: Vec::new(), cache_dir, skip }
    }

    /// It warns of each finding once.
    pub fn verdict(&mut self, gpu: &Gpu, graph: &Graph, plan: &Plan) -> Result<Verdict> {
        let mut whole = Verdict::default();
        for Probe { places, kernels, identity, .. } in if self.skip { Vec::new() } else { plan.probes(graph) }
        {
            if !self.verdicts.contains_key(&identity) {
                plan.compile_ahead(gpu);
                let op = graph.isolated(places[0].clone());
                let examine = || examine_op(gpu, &op, &kernels);
                let verdict =
                    Verdict::remembered(self.cache_dir.as_deref(), false, gpu, &op, identity, examine)?;
                verdict.findings.iter().for_each(|finding| self.warn(gpu, finding.line.clone()));
                self.verdicts.insert(identity, verdict);
            }
            let Verdict { demotions, on_cpu, .. } = &self.verdicts[&identity];
            demotions.iter().for_each(|(name, &tier)| demote(&mut whole.demotions, name, tier));
            whole.on_cpu.extend(places.into_iter().filter(|_| !on_cpu.is_empty()));
        }
        Ok(whole)
    }

    pub fn warn(&mut self, gpu: &Gpu, warning: String) {
        if !self.warnings.contains(&warning) {
            tracing::warn!("on {}, {warning}", gpu.caps().name);
            self.warnings.push(warning);
        }
    }
}

fn examine_op(gpu: &Gpu, op: &Graph, kernels: &[String]) -> Result<Verdict> {
    let (mut verdict, spot) = (Verdict::default(), spot::SpotCheck::new(op)?);
    let outcome_on = |gpu: &Gpu| match spot.passes_on(gpu) {
        Ok(passed) => Ok(passed.then_some(()).ok_or(Fault::WRONG)),
        Err(error) => Fault::of(error).map(Err),
    };
    if verdict.settle(gpu, outcome_on, kernels, true)?.is_none() {
        verdict.on_cpu.push(0..1);
    }
    Ok(verdict)
}

pub(crate) fn demote(demotions: &mut Demotions, kernel: &str, tier: Tier) {
    demotions.entry(kernel.into()).and_modify(|held| *held = tier.min(*held)).or_insert(tier);
}

/// What a run shows to be wrong.
pub(crate) struct Fault {
    /// The end of a sentence about its kernel.
    pub what: &'static str,
    /// What the compiler or the driver said.
    pub message: Option<String>,
}

impl Fault {
    const WRONG: Self = Self { what: "gave a wrong answer", message: None };
    const MISSED_NAN: Self = Self { what: "drew a token from logits that are not finite", message: None };

    /// Errors that are no kernel's fault, such as a lost device, are returned.
    fn of(error: Error) -> Result<Self> {
        let Error::Device(cause) = error else { return Err(error) };
        tracing::debug!("{cause}");
        let what = if cause.contains("while compiling") { "did not compile" } else { "did not run" };
        // The remedy at its end does not apply, since the kernel is replaced.
        Ok(Self { what, message: Some(cause.rsplit_once("; ").map_or(&*cause, |(cause, _)| cause).into()) })
    }
}

/// The row counts that fit the GPU's memory. A real step with more would be refused as well.
fn affordable(gpu: &Gpu, piece: &Graph, row_counts: &[usize]) -> Result<Vec<usize>> {
    let footprint = gpu.target().footprint(piece)?;
    let fits = |&rows: &usize| {
        let capacity = pewter_graph::Capacity { tokens: rows, outputs: rows, ..Default::default() };
        footprint.bytes(capacity) <= gpu.memory_limit()
            && footprint.largest_buffer(capacity) <= gpu.caps().max_binding_bytes
    };
    Ok(row_counts.iter().copied().filter(fits).collect())
}

impl Verdict {
    /// Lowers as little as it can until there is no fault, and gives that run's outcome if it could. With
    /// `singly`, each kernel is first lowered alone; whole layers have too many kernels for that.
    fn settle<T>(
        &mut self,
        gpu: &Gpu,
        outcome_on: impl Fn(&Gpu) -> Result<Outcome<T>>,
        kernels: &[String],
        singly: bool,
    ) -> Result<Option<T>> {
        let outcome_with = |demotions: &Demotions| outcome_on(&gpu.with_demotions(demotions.clone()));
        let Fault { what, message } = match outcome_with(&self.demotions)? {
            Ok(outcome) => return Ok(Some(outcome)),
            Err(fault) => fault,
        };
        let all = if singly {
            Vec::from_iter(kernels.iter().map(|name| format!("\"{name}\""))).join(" or ")
        } else {
            "a run of whole layers".into()
        };
        let alone =
            kernels.chunks(1).filter(|_| singly).map(|one| (one, format!("the kernel \"{}\"", one[0])));
        // A kernel that is held to the portable tier does without 16-bit types, so even there it has a step down.
        let own = gpu.target().tier;
        let is_lower = |&tier: &Tier| tier < own || (tier == Tier::Portable && gpu.caps().short_types);
        let lower_tiers = Vec::from_iter(Tier::ALL.into_iter().rev().filter(is_lower));
        for (suspects, who) in alone.chain([(kernels, all.clone())]) {
            for &tier in &lower_tiers {
                let mut demotions = self.demotions.clone();
                suspects.iter().for_each(|name| demote(&mut demotions, name, tier));
                if let Ok(outcome) = outcome_with(&demotions)? {
                    self.demotions = demotions;
                    let means =
                        if tier < own { format!("the {tier} tier") } else { "no 16-bit types".into() };
                    self.findings
                        .push(Finding { line: format!("{who} {what}, so it uses {means}"), message });
                    return Ok(Some(outcome));
                }
            }
        }
        self.findings
            .push(Finding { line: format!("{all} {what} at each tier, so it runs on the CPU"), message });
        Ok(None)
    }
}
