//! The self-check: a GPU's kernels for a graph, against the CPU, before their first use.
//!
//! Kernels have a model's dimensions baked in, so it is the model's own pieces and weights that run.

mod decoder;
mod spot;
mod trial;
mod verdict;

use std::collections::BTreeMap;

use pewter_gpu::{Gpu, Matrix, Plan, Probe, Tier};
use pewter_graph::{Backend, Error, Graph, Result};

pub(crate) use self::decoder::Decoder;
pub(crate) use self::trial::Trial;
pub(crate) use self::verdict::{Verdict, identity};

type Demotions = BTreeMap<String, Tier>;

/// Enough for a fault that shows only when one kernel feeds the next.
const LAYERS_RUN_TOGETHER: usize = 2;

/// Finds the highest tier at which each kernel answers as `cpu` does.
pub(crate) fn examine(gpu: &Gpu, graph: &Graph, cpu: &dyn Backend) -> Result<Verdict> {
    let mut verdict = Verdict::default();
    let probes = gpu.probes(graph)?;
    for Probe { places, kernels, row_counts } in &probes {
        let trial = Trial::of_piece(
            graph.piece(places[0].clone())?,
            &affordable(gpu, graph, &places[0], row_counts)?,
            cpu,
        )?;
        if !verdict.settle(gpu, |gpu| trial.fault_on(gpu), kernels, true)? {
            verdict.on_cpu.extend(places.iter().map(|place| graph.unbroken(place.clone())));
        }
    }
    // Once ops have moved to the CPU, no whole layer runs on the GPU.
    if let (Some(first), true) = (graph.nodes().first(), verdict.on_cpu.is_empty()) {
        let layers = graph.piece(graph.layer_nodes(first.layer..first.layer + LAYERS_RUN_TOGETHER))?;
        let kernels: Vec<String> = probes.into_iter().flat_map(|probe| probe.kernels).collect();
        let trial = Trial::of_layers(layers, cpu)?;
        if !verdict.settle(gpu, |gpu| trial.fault_on(gpu), &kernels, false)? {
            verdict.on_cpu.push(0..graph.nodes().len());
        }
    }
    Ok(verdict)
}

/// The same for one op of the tensor library, with the plan that it would have and its weight's matrix.
pub(crate) fn examine_op(gpu: &Gpu, graph: &Graph, plan: &Plan, matrix: Option<&Matrix>) -> Result<Verdict> {
    let (mut verdict, spot) = (Verdict::default(), spot::SpotCheck::new(graph)?);
    if !verdict.settle(gpu, |gpu| fault_of(spot.passes_on(gpu, matrix)), &plan.kernels(), true)? {
        verdict.on_cpu.push(0..graph.nodes().len());
    }
    Ok(verdict)
}

/// What a run shows to be wrong, as the end of a sentence about its kernel. Errors that are no kernel's
/// fault, such as a lost device, are returned.
fn fault_of(passed: Result<bool>) -> Result<Option<String>> {
    match passed {
        Ok(passed) => Ok((!passed).then(|| "gave a wrong answer".into())),
        Err(Error::Device(cause)) => {
            tracing::debug!("{cause}");
            Ok(Some(if cause.contains("while compiling") { "did not compile" } else { "did not run" }.into()))
        }
        Err(error) => Err(error),
    }
}

/// The row counts that fit the GPU's memory. A real step with more would be refused as well.
fn affordable(
    gpu: &Gpu,
    graph: &Graph,
    nodes: &std::ops::Range<usize>,
    row_counts: &[usize],
) -> Result<Vec<usize>> {
    let footprint = gpu.target().footprint(&graph.piece(nodes.clone())?)?;
    let fits = |&rows: &usize| {
        let capacity = pewter_graph::Capacity { tokens: rows, outputs: rows, ..Default::default() };
        footprint.bytes(capacity) <= gpu.memory_limit()
            && footprint.largest_buffer(capacity) <= gpu.caps().max_binding_bytes
    };
    Ok(row_counts.iter().copied().filter(fits).collect())
}

impl Verdict {
    /// Lowers as little as it can until there is no fault, and says whether it could. With `singly`, each
    /// kernel is first lowered alone; whole layers have too many kernels for that.
    fn settle(
        &mut self,
        gpu: &Gpu,
        fault_on: impl Fn(&Gpu) -> Result<Option<String>>,
        kernels: &[String],
        singly: bool,
    ) -> Result<bool> {
        let fault_with = |demotions: &Demotions| fault_on(&gpu.with_demotions(demotions.clone()));
        let Some(fault) = fault_with(&self.demotions)? else { return Ok(true) };
        let all = if singly {
            Vec::from_iter(kernels.iter().map(|name| format!("\"{name}\""))).join(" or ")
        } else {
            "a run of whole layers".into()
        };
        let alone =
            kernels.chunks(1).filter(|_| singly).map(|one| (one, format!("the kernel \"{}\"", one[0])));
        for (suspects, who) in alone.chain([(kernels, all.clone())]) {
            for tier in Tier::ALL.into_iter().rev().filter(|&tier| tier < gpu.target().tier) {
                let mut demotions = self.demotions.clone();
                for name in suspects {
                    demotions.entry(name.clone()).and_modify(|held| *held = tier.min(*held)).or_insert(tier);
                }
                if fault_with(&demotions)?.is_none() {
                    self.demotions = demotions;
                    self.findings.push(format!("{who} {fault}, so it uses the {tier} tier"));
                    return Ok(true);
                }
            }
        }
        self.findings.push(format!("{all} {fault} at each tier, so it runs on the CPU"));
        Ok(false)
    }
}
