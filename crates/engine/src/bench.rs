//! Speed tests with llama-bench's meanings, on the step loop that replies use.

use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroUsize;
use std::time::Instant;

use pewter_graph::{Attention, CausalConv, Delta, Graph, KernelTime, Keys, Op, Scan};

use crate::sampling::split_mix;
use crate::scheduler::{Batch, Draw, Goal, STEP_TOKENS};
use crate::{Engine, Result};

/// An idle H100 runs at a sixth of its clock, and takes some tenths of a second of work to raise it.
const WARM_UP_SECONDS: f64 = 0.5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// Reading a prompt, up to its first drawn token.
    Prompt,
    /// Drawing tokens, one step for each.
    Generation,
}

#[derive(Debug, Clone, Copy)]
pub struct Test {
    pub work: Work,
    pub tokens: NonZeroUsize,
    /// Tokens that each sequence holds before the clock starts.
    pub depth: usize,
    /// Sequences that do the work together.
    pub parallel: NonZeroUsize,
}

/// The mean of the repetitions and their sample deviation.
#[derive(Debug, Clone, Copy)]
pub struct Rate {
    pub mean: f64,
    pub stddev: f64,
}

/// What one decode step of all of a test's sequences reads.
#[derive(Debug, Clone, Copy)]
pub struct StepBytes {
    pub weights: u64,
    /// Keys and values, as the mean over the test's steps.
    pub cache: u64,
}

/// What a test came to.
#[derive(Debug)]
pub struct Timing {
    pub test: Test,
    /// Tokens per second over all sequences.
    pub rate: Rate,
    pub bytes: Option<StepBytes>,
    /// The time per kernel in the test's first step.
    pub kernels: Option<Vec<KernelTime>>,
}

impl Timing {
    pub fn of(engine: &Engine, test: Test, repetitions: NonZeroUsize, profile: bool) -> Result<Self> {
        let bench = Bench::warm_up(engine, test)?;
        let rate = bench.measure(repetitions)?;
        // A prompt is not bound by memory.
        let bytes = (test.work == Work::Generation).then(|| engine.traffic.step_bytes(&test));
        let kernels = profile.then(|| bench.start().and_then(|()| bench.batch.profile())).transpose()?;
        Ok(Self { test, rate, bytes, kernels })
    }
}

impl Test {
    /// The context that it needs.
    pub fn positions(&self) -> usize {
        self.depth.saturating_add(self.tokens.get())
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.work == Work::Prompt { "pp" } else { "tg" }, self.tokens)
    }
}

/// A test whose sequences are filled to its depth.
pub struct Bench<'a> {
    engine: &'a Engine,
    test: Test,
    batch: Batch,
}

impl<'a> Bench<'a> {
    /// Fills the sequences and runs the test, so that pools are grown and a GPU has raised its clock.
    pub fn warm_up(engine: &'a Engine, test: Test) -> Result<Self> {
        let (Test { depth, parallel, .. }, needed, context) = (test, test.positions(), engine.context());
        require!(
            needed <= context,
            "{test} at depth {depth} needs a context of {needed} tokens, but it is {context}; use a smaller test \
                 or a larger context"
        );
        require!(
            parallel.get() <= STEP_TOKENS,
            "{parallel} sequences do not fit in one step; use at most {STEP_TOKENS}"
        );
        let bench = Self { engine, test, batch: engine.batch(test.parallel.get(), STEP_TOKENS) };
        if test.depth > 0 {
            for member in 0..test.parallel.get() {
                bench.batch.feed(member, &bench.tokens(member, 0, test.depth), Goal::Cache);
            }
            bench.batch.finish()?;
        }
        let mut warmed = bench.seconds()?;
        while warmed < WARM_UP_SECONDS && !engine.gpus().is_empty() {
            warmed += bench.seconds()?;
        }
        Ok(bench)
    }

    pub fn measure(&self, repetitions: NonZeroUsize) -> Result<Rate> {
        let tokens = (self.test.tokens.get() * self.test.parallel.get()) as f64;
        let rates: Vec<f64> =
            (0..repetitions.get()).map(|_| Ok(tokens / self.seconds()?)).collect::<Result<_>>()?;
        Ok(Rate::of(&rates))
    }

    fn seconds(&self) -> Result<f64> {
        self.start()?;
        let started = Instant::now();
        self.batch.finish()?;
        Ok(started.elapsed().as_secs_f64())
    }

    fn start(&self) -> Result<()> {
        let Test { work, tokens, depth, parallel } = self.test;
        let given = if work == Work::Prompt { tokens.get() } else { 1 };
        // Either way `tokens` positions are computed, and the last of them draws one token more.
        let until = self.test.positions() + 1;
        self.batch.rewind(depth);
        self.batch.refill()?;
        for member in 0..parallel.get() {
            let goal = Goal::Draw(Draw { until, ..Draw::default() });
            self.batch.feed(member, &self.tokens(member, depth, given), goal);
        }
        Ok(())
    }

    fn tokens(&self, member: usize, first: usize, count: usize) -> Vec<u32> {
        let vocabulary = self.engine.vocabulary() as u64;
        (first..first + count).map(|at| (split_mix(member as u64, at as u64) % vocabulary) as u32).collect()
    }
}

impl Rate {
    pub fn of(rates: &[f64]) -> Self {
        let count = rates.len() as f64;
        let mean = rates.iter().sum::<f64>() / count;
        let squares: f64 = rates.iter().map(|rate| (rate - mean).powi(2)).sum();
        Self { mean, stddev: (squares / (count - 1.0).max(1.0)).sqrt() }
    }
}

/// The bytes that a decode step must read, which set its floor on a device with a given bandwidth.
#[derive(Debug)]
pub(crate) struct Traffic {
    /// Read once, however many sequences share the step.
    shared_weights: usize,
    /// A row of each table that is only looked up.
    rows: usize,
    /// The bytes of a token in each layer's cache, and the layer's window.
    caches: Vec<(usize, Option<usize>)>,
    /// A sequence's recurrent states, which are read and written.
    recurrent: usize,
}

impl Traffic {
    pub fn of(graph: &Graph) -> Self {
        let (mut whole, mut tables, mut caches) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        let mut recurrent = 0;
        for node in graph.nodes() {
            match node.op {
                Op::Embed { table, .. } | Op::HostRows { table } => tables.extend([table]),
                Op::CausalConv(CausalConv { state, .. })
                | Op::GatedDelta(Delta { state, .. })
                | Op::SelectiveScan(Scan { state, .. }) => {
                    recurrent += 2 * graph.states()[state.index()].unit_bytes();
                }
                Op::Attention(Attention { keys: Keys::Cached(state), window, .. }) => {
                    caches.push((graph.cache(state).bytes_per_token(), window));
                }
                ref op => whole.extend(op.inputs()),
            }
        }
        let looked_up = tables.difference(&whole).filter_map(|&table| graph.weight(table));
        Self {
            shared_weights: whole.iter().filter_map(|&tensor| Some(graph.weight(tensor)?.byte_len())).sum(),
            rows: looked_up.map(|table| table.byte_len() / table.rows()).sum(),
            caches,
            recurrent,
        }
    }

    fn step_bytes(&self, test: &Test) -> StepBytes {
        let at = |position: usize| -> u64 {
            let seen = |window: Option<usize>| window.unwrap_or(usize::MAX).min(position + 1) as u64;
            self.caches.iter().map(|&(bytes, window)| bytes as u64 * seen(window)).sum()
        };
        let (sequences, steps) = (test.parallel.get(), test.tokens.get() as u64);
        let mean = (test.depth..test.positions()).map(at).sum::<u64>() / steps;
        let weights = (self.shared_weights + sequences * self.rows) as u64;
        StepBytes { weights, cache: (mean + self.recurrent as u64) * sequences as u64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deviation_is_that_of_a_sample() {
        let rate = Rate::of(&[10.0, 12.0, 14.0]);
        assert_eq!((rate.mean, rate.stddev), (12.0, 2.0));
        assert_eq!(Rate::of(&[7.0]).stddev, 0.0);
    }
}
