use std::sync::{Arc, Mutex};

use pewter_graph::{Builder, Graph, Rope, RopePairs, Token, Weight};
use pewter_runtime::{Compiled, Demand, DeviceChoice, Options, Runtime};

use super::*;
use crate::batch::Batch;
use crate::sampling::{Sampler, SamplingSettings, split_mix};

const WIDTH: usize = 64;
const VOCABULARY: usize = 200;
const CONTEXT: usize = 1200;
/// Its embedding is NaN. Its logit is 0, far below the likely ones.
const BROKEN_TOKEN: u32 = 199;

fn network() -> pewter_graph::Result<(Graph, Layout)> {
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
    let rope = Rope { frequencies, pairs: RopePairs::Halves, scale: 1.0 };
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
    let x = builder.add(x, attended)?;
    let x = builder.select_outputs(x)?;
    let head = matrix(&mut builder, 5, VOCABULARY, Some(0.0))?;
    let logits = builder.linear(x, head, None)?;
    let sampled = builder.sample(logits)?;
    let layout =
        Layout { logits: builder.output(logits)?, sampled: builder.output(sampled)?, context: CONTEXT };
    Ok((builder.finish(), layout))
}

#[derive(Default)]
struct Log {
    steps: Vec<Step>,
    waits: usize,
    reserved_pages: Vec<usize>,
    lose_wait: Option<usize>,
}

/// A CPU program that records its calls, may claim to be asynchronous and may lose a step.
struct Watched {
    inner: Box<dyn Program>,
    asynchronous: bool,
    log: Arc<Mutex<Log>>,
}

impl Program for Watched {
    fn reserve(&mut self, capacity: Capacity) -> pewter_graph::Result<()> {
        self.log.lock().unwrap().reserved_pages.push(capacity.pages);
        self.inner.reserve(capacity)
    }

    fn write(&mut self, input: Tensor, bytes: &[u8]) -> pewter_graph::Result<()> {
        self.inner.write(input, bytes)
    }

    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> pewter_graph::Result<()> {
        self.log.lock().unwrap().steps.push(step.clone());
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
    scheduler: Arc<Mutex<Scheduler>>,
    log: Arc<Mutex<Log>>,
}

impl Rig {
    fn new(asynchronous: bool) -> Self {
        let (graph, layout) = network().unwrap();
        let runtime = Runtime::open(&Options { device: DeviceChoice::Cpu, ..Options::default() }).unwrap();
        let demand = Demand { step_tokens: STEP_TOKENS, context: layout.context, may_shrink: false };
        let Compiled { mut program, device, .. } = runtime.compile(&graph, &demand).unwrap();
        program.poison().unwrap();
        let log = Arc::<Mutex<Log>>::default();
        let program = Box::new(Watched { inner: program, asynchronous, log: Arc::clone(&log) });
        Self { scheduler: Arc::new(Mutex::new(Scheduler::new(program, device, layout))), log }
    }

    /// Starts a reply of `count` tokens to each prompt, with a penalty so that the draws matter twice.
    fn start(&self, prompts: &[Vec<u32>], count: usize, end_tokens: &[u32]) -> Batch {
        let batch = Batch::open(&self.scheduler, prompts.len(), STEP_TOKENS).unwrap();
        let settings =
            SamplingSettings { temperature: 0.5, top_k: 8, top_p: 1.0, min_p: 0.0, repeat_penalty: 1.3 };
        for (member, prompt) in prompts.iter().enumerate() {
            let (sampler, until) = (Sampler::new(settings, 7), prompt.len() + count);
            batch.feed(member, prompt, Goal::Draw { sampler, until, end_tokens: end_tokens.into() }).unwrap();
        }
        batch
    }

    fn alone(&self, prompt: &[u32], count: usize) -> Vec<u32> {
        rest(&self.start(&[prompt.into()], count, &[]), 0)
    }

    fn assert_idle(&self) {
        let (scheduler, log) = (self.scheduler.lock().unwrap(), self.log.lock().unwrap());
        assert_eq!((scheduler.pages.in_use(), scheduler.sequences.len()), (0, 0));
        assert_eq!(log.steps.len(), log.waits);
    }
}

fn prompt(seed: u64, len: usize) -> Vec<u32> {
    (0..len).map(|at| (split_mix(seed, at as u64) % u64::from(BROKEN_TOKEN)) as u32).collect()
}

fn next(batch: &Batch, member: usize) -> Option<u32> {
    batch.next(member).unwrap().map(|output| match output {
        Output::Token(token) => token,
        Output::Logits(_) => panic!("a reply got logits"),
    })
}

fn rest(batch: &Batch, member: usize) -> Vec<u32> {
    std::iter::from_fn(|| next(batch, member)).collect()
}

#[test]
fn running_ahead_equals_step_by_step_and_stops_at_the_limit() {
    let (ahead, plain) = (Rig::new(true), Rig::new(false));
    let reply = ahead.alone(&prompt(1, 50), 40);
    assert_eq!(reply.len(), 40);
    assert_eq!(reply, plain.alone(&prompt(1, 50), 40));
    for (rig, steps_ahead) in [(ahead, 39), (plain, 0)] {
        rig.assert_idle();
        let steps = &rig.log.lock().unwrap().steps;
        assert_eq!(steps.len(), 40);
        assert_eq!(steps.iter().filter(|step| step.tokens == [Token::Sampled(0)]).count(), steps_ahead);
    }
}

#[test]
fn each_draw_follows_from_everything_before_it() {
    let rig = Rig::new(true);
    let mut tokens = prompt(2, 60);
    for drawn in rig.alone(&tokens, 12) {
        assert_eq!(rig.alone(&tokens, 1), [drawn]);
        tokens.push(drawn);
    }
}

#[test]
fn a_long_prompt_goes_in_chunks_with_one_output_and_pools_grow_with_it() {
    let rig = Rig::new(true);
    rig.alone(&prompt(3, 1100), 2);
    let log = rig.log.lock().unwrap();
    let shapes: Vec<_> = log.steps.iter().map(|step| (step.tokens.len(), step.outputs.clone())).collect();
    assert_eq!(shapes, [(512, vec![]), (512, vec![]), (76, vec![75]), (1, vec![0])]);
    assert_eq!(log.reserved_pages, [8, 16, CONTEXT.div_ceil(PAGE_TOKENS)]);
}

#[test]
fn packed_sequences_equal_each_alone() {
    let prompts = [prompt(4, 3), prompt(5, 600), prompt(6, 64), prompt(7, 1)];
    for asynchronous in [false, true] {
        let rig = Rig::new(asynchronous);
        let batch = rig.start(&prompts, 20, &[]);
        let packed: Vec<Vec<u32>> = (0..prompts.len()).map(|member| rest(&batch, member)).collect();
        drop(batch);
        assert!(rig.log.lock().unwrap().steps.iter().any(|step| step.segments.len() == prompts.len()));
        assert_eq!(packed, prompts.each_ref().map(|prompt| rig.alone(prompt, 20)));
        rig.assert_idle();
    }
}

#[test]
fn replies_taken_in_turn_equal_each_alone() {
    let rig = Rig::new(true);
    let prompts = [prompt(8, 60), prompt(9, 5)];
    let batches = prompts.clone().map(|prompt| rig.start(&[prompt], 30, &[]));
    let mut replies = [Vec::new(), Vec::new()];
    for turn in 0..200 {
        let which = (split_mix(0, turn) % 2) as usize;
        replies[which].extend(next(&batches[which], 0));
    }
    assert_eq!(replies, prompts.map(|prompt| rig.alone(&prompt, 30)));
}

#[test]
fn an_end_token_or_a_drop_leaves_nothing_behind() {
    let rig = Rig::new(true);
    let whole = rig.alone(&prompt(10, 9), 20);
    let end = whole.iter().position(|&token| token == whole[5]).unwrap();
    assert_eq!(rest(&rig.start(&[prompt(10, 9)], 20, &[BROKEN_TOKEN, whole[5]]), 0), whole[..=end]);
    rig.assert_idle();
    assert_eq!(next(&rig.start(&[prompt(10, 9)], 20, &[]), 0), Some(whole[0]));
    rig.assert_idle();
    assert_eq!(rig.alone(&prompt(10, 9), 20), whole);
}

#[test]
fn a_rewound_sequence_equals_a_fresh_one() {
    let rig = Rig::new(true);
    let tokens = prompt(11, 100);
    let goal = || Goal::Draw { sampler: Sampler::greedy(), until: 110, end_tokens: Vec::new() };
    let batch = Batch::open(&rig.scheduler, 1, STEP_TOKENS).unwrap();
    batch.feed(0, &tokens, goal()).unwrap();
    let fresh = rest(&batch, 0);
    batch.rewind(60).unwrap();
    batch.feed(0, &tokens[60..], goal()).unwrap();
    assert_eq!(rest(&batch, 0), fresh);
}

#[test]
fn lost_work_is_an_error_that_names_the_stage() {
    let rig = Rig::new(true);
    rig.log.lock().unwrap().lose_wait = Some(3);
    let batch = rig.start(&[prompt(12, 10)], 20, &[]);
    assert!(next(&batch, 0).is_some() && next(&batch, 0).is_some());
    let message = batch.next(0).unwrap_err().to_string();
    assert!(message.contains("decoding at position 11") && message.contains("work was lost"), "{message}");
    assert_eq!(next(&batch, 0), None);
    drop(batch);
    rig.assert_idle();
}

#[test]
fn a_value_that_is_not_finite_is_an_error_for_its_own_sequence() {
    let rig = Rig::new(true);
    let broken = vec![1, 2, BROKEN_TOKEN];
    let batch = rig.start(&[broken.clone(), prompt(13, 5)], 4, &[]);
    let message = batch.next(0).unwrap_err().to_string();
    assert!(message.contains("not finite") && message.contains("prefill of positions 0 to 2"), "{message}");
    assert_eq!(rest(&batch, 1), rig.alone(&prompt(13, 5), 4));

    let batch = Batch::open(&rig.scheduler, 1, 1).unwrap();
    batch.feed(0, &broken, Goal::Logits { positions: 0..3, rows_per_step: 1 }).unwrap();
    let message = batch.finish().unwrap_err().to_string();
    assert!(message.contains("not finite") && message.contains("decoding at position 2"), "{message}");
}
