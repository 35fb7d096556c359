//! Decides which device gets which layers, and how long the context can be, before anything is loaded.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use pewter_gpu::{Adapter, Target};
use pewter_graph::{Bytes, Capacity, Claim, Error, Graph, Ledger, PAGE_TOKENS, Result};

use crate::device::{self, Account};
use crate::{Options, spilled};

/// A default context shrinks to this before layers go to a slower device.
pub(crate) const USEFUL_CONTEXT: usize = 4096;
/// And to this before a model is refused.
pub(crate) const MIN_CONTEXT: usize = 512;
/// A sequence's own, and a snapshot of its prompt.
const MIN_SLOTS: usize = 2;

/// What a program must have room for.
#[derive(Debug, Clone, Copy)]
pub struct Requirements {
    /// The most tokens in a step.
    pub step_tokens: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The user did not ask for this context, so a shorter one may do.
    pub may_shrink: bool,
    /// The outputs that a step must be able to have. It gets more while there is memory.
    pub outputs: usize,
    /// The bytes to leave on the first device for other work, such as a tower's. They are not left if they are more
    /// than half of its memory.
    pub leave_free: u64,
}

impl Requirements {
    pub fn new(step_tokens: usize, context: usize) -> Self {
        Self { step_tokens, context, may_shrink: false, outputs: 1, leave_free: 0 }
    }

    /// The context, or as little as `least` if it may shrink.
    pub fn at_least(&self, least: usize) -> usize {
        if self.may_shrink { self.context.min(least) } else { self.context }
    }

    /// One sequence that has `context` tokens.
    pub fn capacity(&self, context: usize) -> Capacity {
        Capacity {
            tokens: self.step_tokens.min(context),
            outputs: self.outputs,
            pages: context.div_ceil(PAGE_TOKENS),
            slots: MIN_SLOTS,
        }
    }
}

/// A device that may take layers.
pub(crate) struct DeviceBudget {
    name: String,
    /// The CPU has none.
    target: Option<Target>,
    /// What the loaded models have been allotted.
    pub allotted: Arc<Ledger>,
}

impl DeviceBudget {
    pub fn of_gpu(adapter: &Adapter, options: &Options) -> Result<Self> {
        let allotted = device::ledger(Some(adapter), Account::Allotted, options);
        Ok(Self { name: adapter.caps().name.clone(), target: Some(options.target(adapter)?), allotted })
    }

    pub fn of_cpu(options: &Options) -> Self {
        Self {
            name: "the CPU".into(),
            target: None,
            allotted: device::ledger(None, Account::Allotted, options),
        }
    }

    fn describe(&self) -> String {
        let (limit, free) = (self.allotted.limit(), self.allotted.free());
        let others =
            (free < limit).then(|| format!(" ({} of it kept for other models)", Bytes(limit - free)));
        let buffers = self.target.as_ref().map(|target| Bytes(target.caps.max_binding_bytes));
        let buffers = buffers.map(|bytes| format!(" in buffers of up to {bytes}"));
        format!(
            "{} may use {}{}{}",
            self.name,
            Bytes(limit),
            others.unwrap_or_default(),
            buffers.unwrap_or_default()
        )
    }
}

enum Footprint {
    Gpu(pewter_gpu::Footprint),
    Cpu(pewter_cpu::Footprint),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub context: usize,
    /// The layers of the first few devices, in order. A range may be empty.
    pub layers: Vec<Range<usize>>,
    /// From this layer on, the last GPU leaves its spills on the host.
    pub spills_from: Option<usize>,
    /// The bytes of weights that each program on the CPU holds, if the others must stay in their files.
    pub kept_weights: Option<u64>,
}

impl Plan {
    fn is_whole(&self, graph: &Graph) -> bool {
        self.layers.last().is_some_and(|last| last.end == graph.layer_count())
    }

    /// In words, what the CPU computes beside so many GPUs.
    pub fn cpu_share(&self, graph: &Graph, gpus: usize) -> Option<String> {
        let end = self.layers.get(gpus.checked_sub(1)?)?.end;
        // The head counts as a layer of the graph, but not of the model.
        let (layers, part) = (
            graph.layer_count() - 1,
            if graph.idle_parameters() > 0 { "experts" } else { "feed-forward part" },
        );
        let spilled = self
            .spills_from
            .map(|first| format!("the {part} of {} of its {layers} layers", end.min(layers) - first));
        let whole = match end {
            0 => Some("all of it".into()),
            _ if end < layers => {
                Some(format!("its head and the last {} of its {layers} layers", layers - end))
            }
            _ => (end == layers).then(|| "its head".into()),
        };
        spilled.into_iter().chain(whole).reduce(|spilled, whole| format!("{spilled}, and {whole}"))
    }
}

/// For a GPU that keeps all its weights.
const NO_SPILLS: usize = usize::MAX;

pub(crate) struct Planner<'a> {
    graph: &'a Graph,
    /// Only the last can be the CPU.
    budgets: &'a [DeviceBudget],
    requirements: Requirements,
    /// The numbers of layers after which another device may take over: those that part no cache from its readers.
    cuts: Vec<usize>,
    footprints: HashMap<(usize, Range<usize>), Footprint>,
    /// As in the [`Plan`].
    kept_weights: Option<u64>,
}

impl<'a> Planner<'a> {
    pub fn new(graph: &'a Graph, budgets: &'a [DeviceBudget], requirements: &Requirements) -> Self {
        let is_whole = |nodes: Range<usize>| graph.unbroken(nodes.clone()) == nodes;
        let cuts = (0..=graph.layer_count()).filter(|&count| is_whole(graph.layer_nodes(0..count))).collect();
        let mut requirements = *requirements;
        if requirements.leave_free > budgets[0].allotted.limit() / 2 {
            requirements.leave_free = 0;
        }
        Self { graph, budgets, requirements, cuts, footprints: HashMap::new(), kept_weights: None }
    }

    /// Tries the first `chosen` GPUs, then all of them, and then the CPU as well.
    pub fn plan(&mut self, chosen: usize) -> Result<Plan> {
        let (useful, least) =
            (self.requirements.at_least(USEFUL_CONTEXT), self.requirements.at_least(MIN_CONTEXT));
        let (asked, all) = (self.requirements.context, self.budgets.len());
        let gpus = self.gpus();
        let mut longest = 0;
        for devices in chosen.max(1)..=all {
            // The context is kept short so that fewer layers go to the CPU, which gains nothing if they all do.
            let on_gpus = |plan: Plan| plan.layers.iter().take(gpus).any(|layers| !layers.is_empty());
            let spills = devices > gpus && on_gpus(self.fill(devices, useful)?);
            longest = self.longest_context(devices, if spills { useful } else { asked })?;
            if longest >= if gpus < all && devices < all { useful } else { least } {
                return self.fill(devices, longest);
            }
        }
        let paging = if gpus < all {
            self.paging(useful)?.map_or_else(|| self.paging(least), |plan| Ok(Some(plan)))?
        } else {
            None
        };
        paging.map_or_else(|| Err(self.refusal(longest)?), Ok)
    }

    /// The plan that keeps the most weights in the host's memory, and leaves the others in their files.
    fn paging(&mut self, context: usize) -> Result<Option<Plan>> {
        const STEPS: u64 = 64;
        let (all, step) = (self.budgets.len(), self.budgets[self.budgets.len() - 1].allotted.free() / STEPS);
        let mut fill = |steps: usize| {
            self.kept_weights = Some(steps as u64 * step);
            self.fill(all, context).map(|plan| Some(plan).filter(|plan| plan.is_whole(self.graph)))
        };
        let steps = greatest(STEPS as usize, |steps| Ok(fill(steps)?.is_some()))?;
        let plan = fill(steps)?;
        self.kept_weights = plan.as_ref().and_then(|plan| plan.kept_weights);
        Ok(plan)
    }

    /// Records what the plan takes on each device, so that later models leave it alone.
    pub fn allot(&mut self, plan: &Plan) -> Result<Vec<Claim>> {
        let capacity = self.requirements.capacity(plan.context);
        let (mut claims, last_gpu) = (Vec::new(), self.gpus().wrapping_sub(1));
        for (device, layers) in plan.layers.iter().enumerate().filter(|(_, layers)| !layers.is_empty()) {
            let spills_from = plan.spills_from.filter(|_| device == last_gpu).unwrap_or(NO_SPILLS);
            claims.push(self.budgets[device].allotted.claim(self.bytes(
                device,
                layers.clone(),
                spills_from,
                capacity,
            )?)?);
            if spills_from != NO_SPILLS {
                let bytes = self.spilled_to_host(device, layers.clone(), spills_from, capacity)?;
                claims.push(self.budgets[device + 1].allotted.claim(bytes)?);
            }
        }
        Ok(claims)
    }

    fn gpus(&self) -> usize {
        self.budgets.iter().filter(|budget| budget.target.is_some()).count()
    }

    /// What the whole graph takes on the first device with this context.
    pub fn whole_bytes(&mut self, context: usize) -> Result<u64> {
        self.bytes(0, 0..self.graph.layer_count(), NO_SPILLS, self.requirements.capacity(context))
    }

    /// The longest context, up to `most`, with which the first `devices` hold every layer.
    pub fn longest_context(&mut self, devices: usize, most: usize) -> Result<usize> {
        longest(most, |context| Ok(self.fill(devices, context)?.is_whole(self.graph)))
    }

    /// Spills may ask too much of the host, when caches take the GPU's room.
    fn fill(&mut self, devices: usize, context: usize) -> Result<Plan> {
        let spilling = self.take_in_turn(devices, context, true)?;
        if spilling.spills_from.is_none() || spilling.is_whole(self.graph) {
            return Ok(spilling);
        }
        self.take_in_turn(devices, context, false)
    }

    /// Gives each device as many layers as it has room for. If the CPU takes part, the last GPU may take more by
    /// spilling as few as it must.
    fn take_in_turn(&mut self, devices: usize, context: usize, may_spill: bool) -> Result<Plan> {
        let (capacity, mut start, mut on_host) = (self.requirements.capacity(context), 0, 0);
        let mut plan =
            Plan { context, layers: Vec::new(), spills_from: None, kept_weights: self.kept_weights };
        for device in 0..devices {
            let (first, DeviceBudget { target, allotted, .. }) = (self.cuts[start], &self.budgets[device]);
            let host =
                self.budgets[..devices].get(device + 1).filter(|next| may_spill && next.target.is_none());
            // A GPU's unified memory is missing from the CPU's.
            let room = allotted.free().saturating_sub(if target.is_none() { on_host } else { 0 });
            let fits = |planner: &mut Self, layers: Range<usize>, spills_from: usize| {
                let binds = match (planner.footprint(device, layers.clone())?, target) {
                    (Footprint::Gpu(gpu), Some(target)) => {
                        gpu.largest_buffer(capacity) <= target.caps.max_binding_bytes
                    }
                    _ => true,
                };
                Ok(binds && planner.bytes(device, layers, spills_from, capacity)? <= room)
            };
            let most_spills = if host.is_some() { first } else { NO_SPILLS };
            start += greatest(self.cuts.len() - 1 - start, |count| {
                fits(self, first..self.cuts[start + count], most_spills)
            })?;
            let (layers, mut spills_from) = (first..self.cuts[start], NO_SPILLS);
            if host.is_some() && !layers.is_empty() && !fits(self, layers.clone(), NO_SPILLS)? {
                spills_from =
                    first + greatest(layers.len(), |kept| fits(self, layers.clone(), first + kept))?;
                plan.spills_from = Some(spills_from);
                on_host += self.spilled_to_host(device, layers.clone(), spills_from, capacity)?;
            }
            if allotted.is_hosts() && !layers.is_empty() {
                on_host += self.bytes(device, layers.clone(), spills_from, capacity)?;
            }
            if host.is_some_and(|host| plan.spills_from.is_some() && on_host > host.allotted.free()) {
                return Ok(Plan { layers: Vec::new(), ..plan });
            }
            plan.layers.push(layers);
        }
        Ok(plan)
    }

    fn bytes(
        &mut self,
        device: usize,
        layers: Range<usize>,
        spills_from: usize,
        capacity: Capacity,
    ) -> Result<u64> {
        let left_free = if device == 0 { self.requirements.leave_free } else { 0 };
        let kept = self.kept_weights.unwrap_or(u64::MAX);
        Ok(match self.footprint(device, layers)? {
            Footprint::Gpu(gpu) => gpu.spilled_bytes(capacity, spills_from) + left_free,
            Footprint::Cpu(cpu) => cpu.clone().keeping(kept).bytes(capacity) + left_free,
        })
    }

    fn spilled_to_host(
        &mut self,
        device: usize,
        layers: Range<usize>,
        spills_from: usize,
        capacity: Capacity,
    ) -> Result<u64> {
        let stage = self.graph.stage(self.graph.layer_nodes(layers.clone()))?;
        let kept = self.kept_weights.unwrap_or(u64::MAX);
        let Footprint::Gpu(gpu) = self.footprint(device, layers)? else { return Ok(0) };
        Ok(pewter_cpu::Footprint::new(&spilled::on_host(&stage, gpu.spills(spills_from)))
            .keeping(kept)
            .bytes(capacity))
    }

    fn footprint(&mut self, device: usize, layers: Range<usize>) -> Result<&Footprint> {
        Ok(match self.footprints.entry((device, layers.clone())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let stage = self.graph.stage(self.graph.layer_nodes(layers))?;
                new.insert(match &self.budgets[device].target {
                    Some(target) => Footprint::Gpu(target.footprint(&stage)?),
                    None => Footprint::Cpu(pewter_cpu::Footprint::new(&stage)),
                })
            }
        })
    }

    fn refusal(&mut self, longest: usize) -> Result<Error> {
        let (context, left_free) = (self.requirements.at_least(MIN_CONTEXT), self.requirements.leave_free);
        let needed = Bytes(self.whole_bytes(context)?);
        let weights = Bytes(match self.footprint(0, 0..self.graph.layer_count())? {
            Footprint::Gpu(gpu) => gpu.weights(),
            Footprint::Cpu(cpu) => cpu.weights(),
        });
        let towers = (left_free > 0).then(|| format!(", {} for pictures and sound", Bytes(left_free)));
        let room = Vec::from_iter(self.budgets.iter().map(DeviceBudget::describe)).join(", and ");
        let remedy = match longest {
            0 => "use a smaller or more quantised model".to_string(),
            _ => format!("a context of {longest} would fit (-c {longest})"),
        };
        let last = &self.budgets[self.budgets.len() - 1];
        let spill =
            last.target.as_ref().map_or("", |_| ", or let the CPU take the rest with --device gpu,cpu");
        Ok(Error::OutOfMemory(format!(
            "the model needs {needed} with a context of {context} ({weights} of it weights{}), but {room}; {remedy}, \
             or raise {}{spill}",
            towers.unwrap_or_default(),
            last.allotted.option()
        )))
    }
}

/// The longest default context with which all `models` together take no more than `room`.
pub(crate) fn shared_context(
    models: &[(Graph, Requirements)],
    budgets: &[DeviceBudget],
    room: u64,
) -> Result<usize> {
    let mut planners =
        Vec::from_iter(models.iter().map(|(graph, asked)| Planner::new(graph, budgets, asked)));
    longest(models.iter().map(|(_, asked)| asked.context).max().unwrap_or(0), |context| {
        let needs =
            planners.iter_mut().map(|planner| planner.whole_bytes(planner.requirements.at_least(context)));
        Ok(needs.sum::<Result<u64>>()? <= room)
    })
}

/// The longest context of whole pages, or `most` itself, that passes.
fn longest(most: usize, mut passes: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
    let context = |pages: usize| most.min(pages * PAGE_TOKENS);
    greatest(most.div_ceil(PAGE_TOKENS), |pages| passes(context(pages))).map(context)
}

/// The greatest number up to `most` that passes a test which all smaller ones pass, or 0. The usual
/// answer is `most`, so that is tried first.
fn greatest(most: usize, mut passes: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
    let (mut good, mut bad, mut next) = (0, most + 1, most);
    while next > good {
        if passes(next)? {
            good = next;
        } else {
            bad = next;
        }
        next = good.midpoint(bad);
    }
    Ok(good)
}

#[cfg(test)]
mod tests {
    use pewter_gpu::Profile;
    use pewter_graph::{DType, Weight};

    use super::*;
    use crate::check::Decoder;

    const MIB: u64 = 1 << 20;

    /// Qwen2.5 3B's shapes at 4.5 bits, with a head in Q6_K: 1.7 GiB, and 36 KiB for each token.
    fn qwen() -> Graph {
        let zeros = Arc::new(vec![0; 256 << 20]);
        let decoder =
            Decoder { layers: 36, width: 2048, ffn: 11008, heads: [16, 2, 128], vocabulary: 151_936 };
        let matrix = |rows, columns| {
            let dtype = if rows > 100_000 { DType::Q6_K } else { DType::Q4_K };
            Weight::new("zeros", dtype, &[rows, columns], zeros.clone(), 0)
        };
        decoder.record(matrix).unwrap()
    }

    /// GPUs with memory of their own, and the CPU if the host has a limit.
    fn budgets(limits_mib: &[u64], host_mib: Option<u64>) -> Vec<DeviceBudget> {
        let gpus = limits_mib.iter().map(|mib| DeviceBudget {
            name: "a GPU".into(),
            target: Some(Target::new(&Profile::ALL[0].caps(), None)),
            allotted: Ledger::of_gpu("a GPU", mib * MIB, None),
        });
        let host = |mib| Options {
            memory: Some(Bytes(mib * MIB)),
            devices: crate::Devices::private(),
            ..Options::default()
        };
        gpus.chain(host_mib.map(|mib| DeviceBudget::of_cpu(&host(mib)))).collect()
    }

    fn asking(context: usize, may_shrink: bool) -> Requirements {
        Requirements { may_shrink, ..Requirements::new(512, context) }
    }

    fn plan(limits_mib: &[u64], chosen: usize, cpu: bool, context: usize, may_shrink: bool) -> Result<Plan> {
        let budgets = budgets(limits_mib, cpu.then_some(1 << 20));
        Planner::new(&qwen(), &budgets, &asking(context, may_shrink)).plan(chosen)
    }

    #[test]
    fn the_host_bounds_the_context_and_unified_memory_is_not_counted_twice() {
        let (graph, mut budgets) = (qwen(), budgets(&[1280], Some(2048)));
        let plan = |budgets: &[DeviceBudget], may_shrink| {
            Planner::new(&graph, budgets, &asking(32_768, may_shrink)).plan(1)
        };
        let context = plan(&budgets[1..], true).unwrap().context;
        // The weights and the activations leave about 230 MiB.
        assert!((6000..7000).contains(&context), "{context}");
        let message = plan(&budgets[1..], false).unwrap_err().to_string();
        assert!(message.contains(&format!("(-c {context}), or raise --memory")), "{message}");

        assert_eq!(plan(&budgets, false).unwrap().context, 32_768);
        budgets[0].allotted = Ledger::of_gpu("a GPU", 1280 * MIB, Some(budgets[1].allotted.clone()));
        assert!(plan(&budgets, false).is_err());
    }

    #[test]
    fn models_that_are_planned_together_all_get_their_context() {
        let (graph, budgets) = (qwen(), budgets(&[7000], None));
        let context =
            shared_context(&vec![(graph.clone(), asking(32_768, true)); 3], &budgets, 7000 * MIB).unwrap();
        let allot = |context| {
            let mut planner = Planner::new(&graph, &budgets, &asking(context, false));
            planner.plan(1).and_then(|plan| planner.allot(&plan))
        };
        let loaded = [(); 3].map(|()| allot(context).unwrap());
        assert!(allot(512).err().unwrap().to_string().contains("kept for other models"));
        drop(loaded);
        assert!([(); 3].map(|()| allot(context + PAGE_TOKENS))[2].is_err());
    }

    #[test]
    fn a_default_context_shrinks_so_that_the_model_stays_on_one_firepro() {
        let limit = Profile::ALL[0].caps().memory_limit(None) / MIB;
        let Plan { context, layers, .. } = plan(&[limit, limit], 1, true, 32_768, true).unwrap();
        assert_eq!((layers.len(), layers[0].clone()), (1, 0..37));
        // Weights, 36 KiB a token and some tens of MiB for activations.
        let spare = limit * MIB - qwen().weight_bytes() as u64 - context as u64 * 36 * 1024;
        assert!((20 * MIB..80 * MIB).contains(&spare), "{context} tokens leave {spare} bytes");
    }

    #[test]
    fn a_context_that_was_asked_for_takes_a_second_gpu() {
        let Plan { context, layers, .. } = plan(&[2688, 2688], 1, true, 32_768, false).unwrap();
        assert_eq!((context, layers.len(), layers[1].end), (32_768, 2, 37));
        assert!((28..36).contains(&layers[0].end), "{layers:?}");
    }

    #[test]
    fn the_cpu_takes_what_is_left() {
        // The table takes 243 MiB, and a layer 45 MiB with its cache. Of that 38.5 can spill, and need room to pass.
        let Plan { context, layers, spills_from, .. } = plan(&[1024], 1, true, 32_768, true).unwrap();
        assert_eq!((context, layers[0].clone()), (USEFUL_CONTEXT, 0..37));
        assert!((10..=12).contains(&spills_from.unwrap()), "{spills_from:?}");
        let Plan { layers, .. } = plan(&[450], 1, true, 32_768, true).unwrap();
        assert!((15..=22).contains(&layers[0].end), "{layers:?}");
        let Plan { context, layers, .. } = plan(&[100], 1, true, 32_768, true).unwrap();
        assert_eq!((context, layers[0].len()), (32_768, 0));
    }

    #[test]
    fn the_cpus_share_is_put_in_words() {
        let share = |end, spills_from| {
            Plan { context: 1, layers: vec![0..end, end..37], spills_from, kept_weights: None }
                .cpu_share(&qwen(), 1)
        };
        assert_eq!(share(37, None), None);
        assert_eq!(share(37, Some(11)).unwrap(), "the feed-forward part of 25 of its 36 layers");
        assert_eq!(share(30, None).unwrap(), "its head and the last 6 of its 36 layers");
    }

    #[test]
    fn a_named_device_refuses_with_the_sizes_and_what_would_fit() {
        let message = plan(&[2688], 1, false, 32_768, false).unwrap_err().to_string();
        assert!(
            message.contains("with a context of 32768") && message.contains("may use 2.62 GiB"),
            "{message}"
        );
        let offered: usize =
            message.split(['(', ')']).find_map(|part| part.strip_prefix("-c ")).unwrap().parse().unwrap();
        assert_eq!(plan(&[2688], 1, false, offered, false).unwrap().context, offered);
        assert!(plan(&[2688], 1, false, offered + PAGE_TOKENS, false).is_err());
        assert!(
            plan(&[1024], 1, false, 32_768, true)
                .unwrap_err()
                .to_string()
                .contains("smaller or more quantised")
        );
    }

    #[test]
    fn a_layers_cache_must_fit_the_largest_buffer() {
        // 256 MiB of keys at 512 bytes a token.
        assert_eq!(plan(&[1 << 20], 1, false, 1 << 20, true).unwrap().context, 1 << 19);
    }
}
