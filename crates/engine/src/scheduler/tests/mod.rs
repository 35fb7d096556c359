mod memory;
mod sharing;
mod slots;
mod speculation;
mod steps;

use std::sync::{Arc, Mutex};

use pewter_graph::{
    Builder, Capacity, Delta, Graph, KernelTime, Moves, PAGE_TOKENS, Rope, RopePairs, Sampling, Step, Tensor,
    Token, Weight,
};
use pewter_runtime::{Compiled, DeviceChoice, Options, Requirements, Runtime};

use super::*;
use crate::sampling::{Sampler, Window, split_mix};

const WIDTH: usize = 64;
const WINDOW: usize = 30;
const VOCABULARY: usize = 200;
const CONTEXT: usize = 1200;
const LIMITS: Limits = Limits { parallel: 32, pages: 1000, slots: None };
/// Its embedding is NaN. Its logit is 0, far below the likely ones.
const BROKEN_TOKEN: u32 = 199;

/// With `slots`, it also has a ring and a recurrent state.
fn network(slots: bool) -> pewter_graph::Result<(Graph, Layout)> {
    let mut builder = Builder::new();
    let matrix = |builder: &mut Builder, seed: u64, rows: usize, last_row: Option<f32>| {
        let uniform = |at: usize| (split_mix(seed, at as u64) >> 40) as f32 / (1 << 24) as f32 - 0.5;
        let mut values: Vec<f32> = (0..rows * WIDTH).map(uniform).collect();
        if let Some(value) = last_row {
            values[(rows - 1) * WIDTH..].fill(value);
        }
        Weight::from_f32("matrix", &[rows, WIDTH], &values).map(|weight| builder.weight(weight))
    };
    let table = matrix(&mut builder, 1, VOCABULARY, Some(f32::NAN))?;
    let x = builder.embed(table)?;
    let frequencies = (0..WIDTH / 2).map(|pair| 0.8f32.powi(pair as i32)).collect();
    let rope = Rope::new(frequencies, RopePairs::Halves, 1.0);
    let mut project = |seed| {
        let weight = matrix(&mut builder, seed, WIDTH, None)?;
        let projected = builder.linear(x, weight, None)?;
        let head = builder.reshape(projected, &[1, WIDTH])?;
        builder.rope(head, &rope)
    };
    let (q, k, v) = (project(2)?, project(3)?, project(4)?);
    let cache = builder.kv_state(1, WIDTH)?;
    builder.cache_write(k, v, cache)?;
    let attended = builder.attention(q, cache, 1.0, None)?;
    let attended = builder.reshape(attended, &[WIDTH])?;
    let mut x = builder.add(x, attended)?;
    if slots {
        let ring = builder.ring_state(1, WIDTH, WINDOW)?;
        builder.cache_write(v, k, ring)?;
        let recent = builder.attention(q, ring, 1.0, Some(WINDOW))?;
        let recent = builder.reshape(recent, &[WIDTH])?;
        let weight = matrix(&mut builder, 6, 3 * WIDTH, None)?;
        let (qkv, gate) = (builder.linear(x, weight, None)?, builder.slice(x, 1, 0..1)?);
        let [convolution, rate, norm] =
            [(&[3 * WIDTH, 4][..], 0.5), (&[1], -0.002), (&[WIDTH], 1.0)].map(|(dims, value)| {
                builder
                    .weight(Weight::from_f32("constant", dims, &vec![value; dims.iter().product()]).unwrap())
            });
        let state = builder.slot_state(Delta::state_bytes(1, WIDTH))?;
        let delta = Delta {
            qkv: builder.causal_conv(qkv, convolution, None, true)?,
            z: x,
            a: gate,
            b: gate,
            rate,
            a_bias: rate,
            norm,
            eps: 1e-6,
            heads: 1,
            size: WIDTH,
            key_heads: 1,
            tiled: false,
            state,
        };
        let read = builder.gated_delta(delta)?;
        x = builder.add(recent, read)?;
    }
    let x = builder.select_outputs(x)?;
    let head = matrix(&mut builder, 5, VOCABULARY, Some(0.0))?;
    let logits = builder.linear(x, head, None)?;
    let sampled = builder.sample(logits)?;
    let layout = Layout {
        logits: builder.output(logits)?,
        sampled: builder.output(sampled)?,
        hidden: builder.output(x)?,
        media_embeddings: None,
        source: None,
    };
    Ok((builder.finish(), layout))
}

#[derive(Default)]
struct Log {
    steps: Vec<Step>,
    waits: usize,
    reserved_pages: Vec<usize>,
    lose_wait: Option<usize>,
    /// More than this cannot be reserved.
    room: Option<Capacity>,
}

/// A CPU program that records its calls, may claim to be asynchronous and may lose a step.
struct Watched {
    inner: Box<dyn Program>,
    asynchronous: bool,
    log: Arc<Mutex<Log>>,
}

impl Program for Watched {
    fn reserve(&mut self, capacity: Capacity) -> pewter_graph::Result<()> {
        let mut log = self.log.lock().unwrap();
        if log.room.is_some_and(|room| room.union(capacity) != room) {
            return Err(pewter_graph::Error::OutOfMemory("the device is full".into()));
        }
        log.reserved_pages.push(capacity.pages);
        self.inner.reserve(capacity)
    }

    fn guarantee(&mut self, capacity: Capacity) -> pewter_graph::Result<()> {
        self.inner.guarantee(capacity)
    }

    fn compact(&mut self, capacity: Capacity, moves: &Moves) -> pewter_graph::Result<()> {
        self.inner.compact(capacity, moves)
    }

    fn write(&mut self, input: Tensor, bytes: &[u8]) -> pewter_graph::Result<()> {
        self.inner.write(input, bytes)
    }

    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> pewter_graph::Result<()> {
        let steps = &mut self.log.lock().unwrap().steps;
        assert!(steps.len() < 10_000, "the sequences never end");
        steps.push(step.clone());
        self.inner.submit(step, reads)
    }

    fn wait(&mut self) -> pewter_graph::Result<Vec<Vec<u8>>> {
        let mut log = self.log.lock().unwrap();
        log.waits += 1;
        let reads = self.inner.wait();
        if log.lose_wait == Some(log.waits) {
            Err(pewter_graph::Error::DeviceLost("work was lost".into()))
        } else {
            reads
        }
    }

    fn is_asynchronous(&self) -> bool {
        self.asynchronous
    }

    fn profile(&mut self, step: &Step) -> pewter_graph::Result<Vec<KernelTime>> {
        self.inner.profile(step)
    }

    fn poison(&mut self) -> pewter_graph::Result<()> {
        self.inner.poison()
    }
}

struct Rig {
    scheduler: Arc<Scheduler>,
    log: Arc<Mutex<Log>>,
}

impl Rig {
    fn new(asynchronous: bool) -> Self {
        Self::limited(asynchronous, LIMITS)
    }

    fn limited(asynchronous: bool, limits: Limits) -> Self {
        Self::within(asynchronous, limits, &host(1 << 40))
    }

    fn within(asynchronous: bool, limits: Limits, options: &Options) -> Self {
        let (graph, layout) = network(limits.slots.is_some()).unwrap();
        let requirements = Requirements::new(STEP_TOKENS, CONTEXT);
        let mut compiled = Runtime::open(options).unwrap().compile(&graph, &requirements).unwrap();
        let budget = Budget::new(&graph, &requirements, &mut compiled);
        let Compiled { mut program, device, .. } = compiled;
        program.poison().unwrap();
        let log = Arc::<Mutex<Log>>::default();
        let program = Box::new(Watched { inner: program, asynchronous, log: Arc::clone(&log) });
        Self { scheduler: Scheduler::new(program, device, layout, limits, budget), log }
    }

    /// Starts a reply of `count` tokens to each prompt.
    fn start(&self, prompts: &[Vec<u32>], count: usize, end_tokens: &[u32]) -> Batch {
        let batch = Batch::open(&self.scheduler, prompts.len(), STEP_TOKENS);
        for (member, prompt) in prompts.iter().enumerate() {
            batch.feed(
                member,
                prompt,
                Goal::Draw(Draw { end_tokens: end_tokens.into(), ..draw(prompt, count) }),
            );
        }
        batch
    }

    fn one(&self, prompt: &[u32], goal: Goal) -> Batch {
        let batch = Batch::open(&self.scheduler, 1, STEP_TOKENS);
        batch.feed(0, prompt, goal);
        batch
    }

    /// A reply that uses the prefix cache.
    fn share(&self, prompt: &[u32], count: usize) -> Batch {
        self.one(prompt, Goal::Draw(Draw { shares_prefix: true, ..draw(prompt, count) }))
    }

    fn stats(&self) -> Stats {
        self.scheduler.lock().stats()
    }

    fn alone(&self, prompt: &[u32], count: usize) -> Vec<u32> {
        rest(&self.start(&[prompt.into()], count, &[]), 0)
    }

    fn assert_idle(&self) {
        let Stats { running, waiting, pages_in_use, .. } = self.stats();
        assert_eq!((running, waiting, pages_in_use, self.scheduler.lock().sequences.len()), (0, 0, 0, 0));
        let log = self.log.lock().unwrap();
        assert!(log.steps.len() <= log.waits + 1);
    }
}

/// A CPU of its own, with this much memory.
fn host(bytes: u64) -> Options {
    Options {
        device: DeviceChoice::Cpu,
        threads: Some(std::num::NonZeroUsize::MIN),
        memory: Some(pewter_graph::Bytes(bytes)),
        devices: pewter_runtime::Devices::private(),
        ..Options::default()
    }
}

/// With a penalty, so that the draws matter twice.
fn draw(prompt: &[u32], count: usize) -> Draw {
    let settings =
        Sampling { temperature: 0.5, top_k: 8, repeat_penalty: 1.3, seed: 7, ..Sampling::greedy() };
    let sampler = Sampler { settings, repeat_window: Window::Last(64) };
    Draw { sampler, until: prompt.len() + count, ..Draw::default() }
}

fn prompt(seed: u64, len: usize) -> Vec<u32> {
    (0..len).map(|at| (split_mix(seed, at as u64) % u64::from(BROKEN_TOKEN)) as u32).collect()
}

fn next(batch: &Batch, member: usize) -> Option<u32> {
    batch.next(member).unwrap().map(|output| match output {
        Output::Token(drawn) => drawn.token,
        Output::Rows(_) => panic!("a reply got rows"),
    })
}

fn rest(batch: &Batch, member: usize) -> Vec<u32> {
    std::iter::from_fn(|| next(batch, member)).collect()
}
