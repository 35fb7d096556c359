//! Decides which device gets which layers, and how long the context can be, before anything is loaded.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use pewter_gpu::{Adapter, Footprint, Target};
use pewter_graph::{Bytes, Capacity, Error, Graph, PAGE_TOKENS, Result};

use crate::Options;

/// A default context shrinks to this before layers go to a slower device.
const USEFUL_CONTEXT: usize = 4096;
/// And to this before a model is refused.
const MIN_CONTEXT: usize = 512;
/// A sequence's own, and a snapshot of its prompt.
const MIN_SLOTS: usize = 2;
const MAX_SLOTS: usize = 1 << 16;

/// What a program must have room for.
#[derive(Debug, Clone, Copy)]
pub struct Requirements {
    /// The most tokens in a step.
    pub step_tokens: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The user did not ask for this context, so a shorter one may do.
    pub may_shrink: bool,
}

impl Requirements {
    /// One sequence that has `context` tokens.
    pub fn capacity(&self, context: usize) -> Capacity {
        Capacity {
            tokens: self.step_tokens.min(context),
            outputs: 1,
            pages: context.div_ceil(PAGE_TOKENS),
            slots: MIN_SLOTS,
        }
    }
}

/// A GPU that may take layers.
pub(crate) struct DeviceBudget {
    pub target: Target,
    pub limit: u64,
    /// What the GPU has beyond that, for the model's towers.
    pub set_aside: u64,
}

impl DeviceBudget {
    pub fn new(adapter: &Adapter, options: &Options, set_aside: u64) -> Result<Self> {
        let limit = options.memory_limit(adapter).saturating_sub(set_aside);
        Ok(Self { target: options.target(adapter)?, limit, set_aside })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub context: usize,
    /// The layers of the first few GPUs, in order. A range may be empty. The CPU gets those that are left.
    pub layers: Vec<Range<usize>>,
}

pub(crate) struct Planner<'a> {
    graph: &'a Graph,
    budgets: &'a [DeviceBudget],
    requirements: Requirements,
    /// The numbers of layers after which another device may take over: those that part no cache from its readers.
    cuts: Vec<usize>,
    footprints: HashMap<(usize, Range<usize>), Footprint>,
}

impl<'a> Planner<'a> {
    pub fn new(graph: &'a Graph, budgets: &'a [DeviceBudget], requirements: &Requirements) -> Self {
        let is_whole = |nodes: Range<usize>| graph.unbroken(nodes.clone()) == nodes;
        let cuts = (0..=graph.layer_count()).filter(|&count| is_whole(graph.layer_nodes(0..count))).collect();
        Self { graph, budgets, requirements: *requirements, cuts, footprints: HashMap::new() }
    }

    /// Tries the first `chosen` GPUs, then all of them, and then the CPU as well if that is allowed.
    pub fn plan(&mut self, chosen: usize, cpu_allowed: bool) -> Result<Plan> {
        let asked = self.requirements.context;
        let at_least = |context: usize| if self.requirements.may_shrink { asked.min(context) } else { asked };
        let (useful, least) = (at_least(USEFUL_CONTEXT), at_least(MIN_CONTEXT));
        let mut longest = 0;
        for budgets in chosen..=self.budgets.len() {
            longest = self.longest_context(budgets)?;
            if longest >= useful || (!cpu_allowed && longest >= least) {
                return Ok(Plan { context: longest, layers: self.fill(budgets, longest)? });
            }
        }
        if cpu_allowed {
            let layers = self.fill(self.budgets.len(), useful)?;
            // With no layer on a GPU, nothing is gained by a shorter context.
            return Ok(Plan {
                context: if layers.iter().all(Range::is_empty) { asked } else { useful },
                layers,
            });
        }
        Err(self.refusal(longest)?)
    }

    /// What the whole graph and context take on the first GPU.
    pub fn whole_bytes(&mut self) -> Result<u64> {
        let capacity = self.requirements.capacity(self.requirements.context);
        Ok(self.footprint(0, 0..self.graph.layer_count())?.bytes(capacity))
    }

    /// The longest context, up to the one asked for, with which the first `budgets` GPUs hold every layer.
    pub fn longest_context(&mut self, budgets: usize) -> Result<usize> {
        let (asked, layers) = (self.requirements.context, self.graph.layer_count());
        let context = |pages: usize| asked.min(pages * PAGE_TOKENS);
        let holds_all =
            |pages| Ok(self.fill(budgets, context(pages))?.last().is_some_and(|last| last.end == layers));
        greatest(asked.div_ceil(PAGE_TOKENS), holds_all).map(context)
    }

    /// The slots that leave the plan's context its memory.
    pub fn most_slots(&mut self, plan: &Plan) -> Result<usize> {
        let (capacity, mut most) = (self.requirements.capacity(plan.context), MAX_SLOTS);
        for (budget, layers) in plan.layers.iter().enumerate().filter(|(_, layers)| !layers.is_empty()) {
            most = greatest(most, |slots| self.fits(budget, layers.clone(), Capacity { slots, ..capacity }))?;
        }
        Ok(most)
    }

    /// Gives each GPU in turn as many layers as it has room for.
    fn fill(&mut self, budgets: usize, context: usize) -> Result<Vec<Range<usize>>> {
        let (capacity, mut start) = (self.requirements.capacity(context), 0);
        let mut take = |budget: usize| {
            let first = self.cuts[start];
            start += greatest(self.cuts.len() - 1 - start, |count| {
                self.fits(budget, first..self.cuts[start + count], capacity)
            })?;
            Ok(first..self.cuts[start])
        };
        (0..budgets).map(&mut take).collect()
    }

    fn fits(&mut self, budget: usize, layers: Range<usize>, capacity: Capacity) -> Result<bool> {
        let (DeviceBudget { target, limit, .. }, footprint) =
            (&self.budgets[budget], self.footprint(budget, layers)?);
        Ok(footprint.bytes(capacity) <= *limit
            && footprint.largest_buffer(capacity) <= target.caps.max_binding_bytes)
    }

    fn footprint(&mut self, budget: usize, layers: Range<usize>) -> Result<&Footprint> {
        Ok(match self.footprints.entry((budget, layers.clone())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(
                self.budgets[budget].target.footprint(&self.graph.stage(self.graph.layer_nodes(layers))?)?,
            ),
        })
    }

    fn refusal(&mut self, longest: usize) -> Result<Error> {
        let (needed, context) = (Bytes(self.whole_bytes()?), self.requirements.context);
        let weights = Bytes(self.footprint(0, 0..self.graph.layer_count())?.weights());
        let room = |DeviceBudget { target: Target { caps, .. }, limit, set_aside }: &DeviceBudget| {
            let towers = match *set_aside {
                0 => String::new(),
                bytes => format!(" (and {} for pictures and sound)", Bytes(bytes)),
            };
            format!(
                "{} may use {}{towers} in buffers of up to {}",
                caps.name,
                Bytes(*limit),
                Bytes(caps.max_binding_bytes)
            )
        };
        let room = Vec::from_iter(self.budgets.iter().map(room)).join(", and ");
        let remedy = match longest {
            0 => "use a smaller or more quantised model".to_string(),
            _ => format!("a context of {longest} would fit (-c {longest})"),
        };
        Ok(Error::OutOfMemory(format!(
            "the model needs {needed} with a context of {context} ({weights} of it weights), but {room}; {remedy}, \
             or let the CPU take the rest with --device gpu,cpu"
        )))
    }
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
    use std::sync::Arc;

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

    fn plan(limits_mib: &[u64], chosen: usize, cpu: bool, context: usize, may_shrink: bool) -> Result<Plan> {
        let target = Target::new(&Profile::ALL[0].caps(), None);
        let budgets = Vec::from_iter(limits_mib.iter().map(|mib| DeviceBudget {
            target: target.clone(),
            limit: mib * MIB,
            set_aside: 0,
        }));
        Planner::new(&qwen(), &budgets, &Requirements { step_tokens: 512, context, may_shrink })
            .plan(chosen, cpu)
    }

    #[test]
    fn a_default_context_shrinks_so_that_the_model_stays_on_one_firepro() {
        let limit = Profile::ALL[0].caps().memory_limit(None) / MIB;
        let Plan { context, layers } = plan(&[limit, limit], 1, true, 32_768, true).unwrap();
        assert_eq!((layers.len(), layers[0].clone()), (1, 0..37));
        // Weights, 36 KiB a token and some tens of MiB for activations.
        let spare = limit * MIB - qwen().weight_bytes() as u64 - context as u64 * 36 * 1024;
        assert!((20 * MIB..80 * MIB).contains(&spare), "{context} tokens leave {spare} bytes");
    }

    #[test]
    fn a_context_that_was_asked_for_takes_a_second_gpu() {
        let Plan { context, layers } = plan(&[2688, 2688], 1, true, 32_768, false).unwrap();
        assert_eq!((context, layers.len(), layers[1].end), (32_768, 2, 37));
        assert!((28..36).contains(&layers[0].end), "{layers:?}");
    }

    #[test]
    fn the_cpu_takes_what_is_left() {
        // The table takes 243 MiB and a layer 45 MiB with its cache.
        let Plan { context, layers } = plan(&[1024], 1, true, 32_768, true).unwrap();
        assert_eq!(context, USEFUL_CONTEXT);
        assert!((15..=17).contains(&layers[0].end), "{layers:?}");
        let Plan { context, layers } = plan(&[100], 1, true, 32_768, true).unwrap();
        assert_eq!((context, layers[0].len()), (32_768, 0));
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
