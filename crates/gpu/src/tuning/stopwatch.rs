//! Times a few dispatches on made-up buffers. It works from the host's clock, since AMD and Intel Macs have
//! no timestamps.

use std::collections::HashMap;

use pewter_graph::{Capacity, Claim, Graph, PAGE_TOKENS, Result, Segment, Step, Token};

use super::TrialStep;
use crate::compiler::Compiler;
use crate::dispatch::{Constant, Dispatch, Lowered, Resource};
use crate::exec::budget::SLOWEST_RATE;
use crate::footprint::pool_bytes;
use crate::step_data::{self, StepSizes};
use crate::{Footprint, Gpu, Queue};

/// Weights and pools are repeated up to this size, so that they do not stay in the GPU's cache.
const WORKING_SET: usize = 128 << 20;
const MAX_COPIES: usize = 32;
/// A lap is long enough to dwarf the submission, and a run short enough for the system's watchdog.
const LAP_SECONDS: f64 = 1e-3;
const LONGEST_RUN_SECONDS: f64 = 0.05;
const MAX_RUNS: usize = 128;
const LAPS: usize = 3;

/// One option: a piece of a graph as it lowers with it, and a step.
pub struct Entrant {
    lowered: Lowered,
    footprint: Footprint,
    capacity: Capacity,
    words: Vec<u32>,
    sizes: StepSizes,
}

impl Entrant {
    pub fn new(piece: &Graph, mut lowered: Lowered, TrialStep { rows, position }: TrialStep) -> Self {
        let pages = Vec::from_iter(0..(position + 1).div_ceil(PAGE_TOKENS) as u32);
        let step = Step {
            tokens: vec![Token::Id(0); rows],
            segments: vec![Segment { len: 1, position, pages, slot: Some(0), ..Segment::default() }; rows],
            outputs: (0..rows as u32).collect(),
            source: Some(0),
            ..Step::default()
        };
        let mut words = Vec::new();
        let sizes = step_data::pack(&step, &mut words);
        let footprint = Footprint::new(piece, &lowered);
        // The copies are there only because the piece was cut out.
        lowered
            .dispatches
            .retain(|dispatch| dispatch.kernel.template != "map" && !(dispatch.grid)(&sizes).contains(&0));
        Self { lowered, footprint, capacity: step.needs(), words, sizes }
    }

    pub fn dispatches(&self) -> &[Dispatch] {
        &self.lowered.dispatches
    }

    fn work(&self) -> f64 {
        self.dispatches().iter().map(|dispatch| dispatch.work.of(&self.sizes)).sum()
    }

    /// What it binds, with its bytes and whether a real step would find it outside the cache.
    fn needs(&self) -> impl Iterator<Item = (Resource, usize, bool)> {
        let Lowered { constants, plan, dispatches, .. } = &self.lowered;
        let activations: Vec<usize> = plan.buffer_bytes(self.capacity).collect();
        dispatches.iter().flat_map(|dispatch| &dispatch.bindings).map(move |binding| match binding.resource {
            Resource::Constant(index) => (
                binding.resource,
                constants[index].bytes(),
                matches!(constants[index], Constant::Matrix { .. }),
            ),
            Resource::Value(value) => {
                (binding.resource, plan.buffer_of(value).map_or(0, |at| activations[at]), false)
            }
            Resource::Keys(state) | Resource::Values(state) => {
                let pool = self.footprint.pools.iter().find(|(id, _)| *id == state);
                (
                    binding.resource,
                    pool.map_or(0, |&(_, state)| {
                        pool_bytes(state, self.capacity)
                            [usize::from(matches!(binding.resource, Resource::Values(_)))]
                    }),
                    true,
                )
            }
            _ => (binding.resource, 4 * self.words.len(), false),
        })
    }
}

pub struct Stopwatch<'a> {
    gpu: &'a Gpu,
    /// Multiplications in a second: the best so far.
    rate: f64,
}

/// Zeros for each resource, in one or more copies.
type Buffers = HashMap<Resource, Vec<wgpu::Buffer>>;
/// A lap of an entrant: it queues this many runs.
type Recorder<'a> = Box<dyn Fn(&mut Queue, usize) -> Result<()> + 'a>;

impl<'a> Stopwatch<'a> {
    pub fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, rate: SLOWEST_RATE }
    }

    /// The seconds that a run of each entrant takes, which are infinite if it does not compile. There are none
    /// if a run might be too long, to judge by the races so far.
    pub fn race(&mut self, compiler: &Compiler, entrants: &[Entrant]) -> Result<Option<Vec<f64>>> {
        if entrants[0].sizes.tokens > 1 && entrants[0].work() / self.rate > LONGEST_RUN_SECONDS {
            return Ok(None);
        }
        let (device, mut queue) = (&self.gpu.device, Queue::new(self.gpu)?);
        drop(compiler.pipelines(entrants.iter().flat_map(Entrant::dispatches)));
        let (buffers, _claim) = self.allocate(entrants)?;
        device.reporter.guarded("timing its kernels", || {
            let words = bytemuck::cast_slice(&entrants[0].words);
            queue.stage(&buffers[&Resource::StepData][0], 0, words.len())?.write(device, words)?;
            let recorders =
                Vec::from_iter(entrants.iter().map(|one| self.recorder(compiler, one, &buffers).ok()));
            let (mut best, mut runs) = (vec![f64::INFINITY; entrants.len()], 1);
            // They take turns, since a GPU's clock drifts. The first two laps warm up and find a length.
            for lap in 0..2 + LAPS {
                let mut least = f64::INFINITY;
                for (recorder, best) in recorders.iter().zip(&mut best) {
                    let Some(recorder) = recorder else { continue };
                    // The time of encoding is left out.
                    queue.defer();
                    recorder(&mut queue, runs)?;
                    let seconds = queue.time()?.as_secs_f64() / runs as f64;
                    least = least.min(seconds);
                    *best = if lap < 2 { seconds } else { best.min(seconds) };
                }
                if lap < 2 {
                    runs = ((LAP_SECONDS / least) as usize).clamp(1, MAX_RUNS);
                }
                self.rate = self.rate.max(entrants[0].work() / least);
                if runs == 1 && lap == 1 && least > 10.0 * LAP_SECONDS {
                    break;
                }
            }
            Ok(Some(best))
        })
    }

    fn allocate(&self, entrants: &[Entrant]) -> Result<(Buffers, Claim)> {
        let mut needs: HashMap<Resource, (usize, bool)> = HashMap::new();
        for (resource, bytes, cold) in entrants.iter().flat_map(Entrant::needs) {
            let need = needs.entry(resource).or_insert((0, cold));
            need.0 = need.0.max(bytes);
        }
        let bytes =
            |cold: bool| needs.values().filter(|need| need.1 == cold).map(|need| need.0).sum::<usize>();
        let room = WORKING_SET.min((self.gpu.device.ledger.limit() / 4) as usize);
        let copies = (room / bytes(true).max(1) + 1).min(MAX_COPIES);
        let claim = self.gpu.device.ledger.claim((bytes(false) + copies * bytes(true)) as u64)?;
        let make = |(&resource, &(bytes, cold)): (&Resource, &(usize, bool))| {
            let buffers =
                (0..if cold { copies } else { 1 }).map(|_| self.gpu.device.storage("a timing", bytes));
            Ok((resource, buffers.collect::<Result<_>>()?))
        };
        Ok((needs.iter().map(make).collect::<Result<_>>()?, claim))
    }

    fn recorder<'b>(
        &self,
        compiler: &Compiler,
        entrant: &'b Entrant,
        buffers: &Buffers,
    ) -> Result<Recorder<'b>> {
        let copies = buffers.values().map(Vec::len).max().unwrap_or(1);
        let mut launches = Vec::new();
        for (dispatch, pipeline) in entrant.dispatches().iter().zip(compiler.pipelines(entrant.dispatches())?)
        {
            let bind = |copy: usize| {
                let bound = dispatch.bindings.iter().map(|binding| &buffers[&binding.resource]);
                self.gpu.device.bind_group(&pipeline, bound.map(|copies| &copies[copy % copies.len()]))
            };
            let groups: Vec<_> = (0..copies).map(bind).collect();
            launches.push((
                pipeline,
                groups,
                Vec::from_iter(dispatch.slices(&entrant.sizes, f64::INFINITY)?),
            ));
        }
        Ok(Box::new(move |queue, runs| {
            for (run, (pipeline, groups, slices)) in
                (0..runs).flat_map(|run| launches.iter().map(move |one| (run, one)))
            {
                for &(mut slice) in slices {
                    // A lap is one submission, and says nothing of how fast a real step is.
                    slice.work = 0.0;
                    queue.dispatch_slice(&pipeline.raw, &groups[run % copies], slice)?;
                }
            }
            Ok(())
        }))
    }
}
