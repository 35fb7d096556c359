use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;
use pewter_engine::bench::{self, Rate, StepBytes, Test, Work};
use pewter_engine::{Engine, KernelTime};
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::options::{ModelOption, RunOptions};
use super::terminal;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    model: ModelOption,
    /// Prompt lengths to time, separated by commas; 0 skips
    #[arg(short, long, value_name = "N", value_delimiter = ',', default_value = "512")]
    prompt: Vec<usize>,
    /// Numbers of generated tokens to time; 0 skips
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',', default_value = "128")]
    generate: Vec<usize>,
    /// Tokens in the context before the clock starts
    #[arg(short, long, value_name = "N", value_delimiter = ',', default_value = "0")]
    depth: Vec<usize>,
    /// Sequences at once; the rate is their total
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1")]
    parallel: Vec<NonZeroUsize>,
    /// Exactly these tests, such as pp512,tg128@d8192,tg128@d128x32
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_label)]
    #[arg(conflicts_with_all = ["prompt", "generate", "depth", "parallel"])]
    tests: Vec<Test>,
    /// Timed runs of each test, after a warm-up
    #[arg(short, long, value_name = "N", default_value = "5")]
    repetitions: NonZeroUsize,
    /// Also give the time per kernel in one step of each test
    #[arg(long)]
    profile: bool,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
    /// Context length in tokens [default: what the tests need]
    #[arg(short, long, value_name = "N")]
    context: Option<NonZeroUsize>,
    #[command(flatten)]
    run: RunOptions,
}

struct Outcome {
    test: Test,
    rate: Rate,
    bytes: Option<StepBytes>,
    kernels: Option<Vec<KernelTime>>,
}

impl Bench {
    pub fn run(self) -> Result {
        let tests = self.tests();
        let Some(positions) = tests.iter().map(Test::positions).max() else {
            return Err(Failure::Usage("there is nothing to time; give -p or -n a value above 0".into()));
        };
        let options = self.run.load_options(self.context.or(NonZeroUsize::new(positions)));
        let engine = Engine::load(&self.model.fetch()?, &options)?;
        terminal::note(&format!("Running on {}", engine.device()));
        let width = tests.iter().map(|test| label(test).len()).max().unwrap_or(0);
        let mut outcomes = Vec::new();
        for test in tests {
            let bench = bench::Bench::warm_up(&engine, test)?;
            let rate = bench.measure(self.repetitions)?;
            let kernels = self.profile.then(|| bench.profile()).transpose()?;
            let outcome = Outcome { test, rate, bytes: bench.step_bytes(), kernels };
            if self.json {
                outcomes.push(outcome.to_json(engine.device()));
            } else {
                outcome.print(width)?;
            }
        }
        if self.json { terminal::print_line(Value::from(outcomes)) } else { Ok(()) }
    }

    fn tests(&self) -> Vec<Test> {
        if !self.tests.is_empty() {
            return self.tests.clone();
        }
        let mut tests = Vec::new();
        for &depth in &self.depth {
            for &parallel in &self.parallel {
                for (work, counts) in [(Work::Prompt, &self.prompt), (Work::Generation, &self.generate)] {
                    let counts = counts.iter().filter_map(|&count| NonZeroUsize::new(count));
                    tests.extend(counts.map(|tokens| Test { work, tokens, depth, parallel }));
                }
            }
        }
        tests
    }
}

fn label(test: &Test) -> String {
    let depth = if test.depth > 0 { format!(" @ d{}", test.depth) } else { String::new() };
    let parallel = if test.parallel.get() > 1 { format!(" x{}", test.parallel) } else { String::new() };
    format!("{test}{depth}{parallel}")
}

/// Reads what [`label`] writes, with or without its spaces.
fn parse_label(text: &str) -> std::result::Result<Test, &'static str> {
    let text = text.replace(' ', "");
    let parse = || {
        let (rest, parallel) = text.split_once('x').unwrap_or((&text, "1"));
        let (rest, depth) = rest.split_once("@d").unwrap_or((rest, "0"));
        let (work, tokens) = match rest.split_at_checked(2)? {
            ("pp", tokens) => (Work::Prompt, tokens),
            ("tg", tokens) => (Work::Generation, tokens),
            _ => return None,
        };
        Some(Test {
            work,
            tokens: tokens.parse().ok()?,
            depth: depth.parse().ok()?,
            parallel: parallel.parse().ok()?,
        })
    };
    parse().ok_or("write ppN or tgN, then @dN for a depth and xN for sequences, as in tg128@d128x32")
}

fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

impl Outcome {
    fn print(&self, width: usize) -> Result {
        let Rate { mean, stddev } = self.rate;
        terminal::print_line(format!("{:width$}  {mean:10.2} ± {stddev:.2} tokens/s", label(&self.test)))?;
        let Some(kernels) = &self.kernels else { return Ok(()) };
        let step: f64 = kernels.iter().map(|kernel| microseconds(kernel.total)).sum();
        let rows = kernels.iter().map(|KernelTime { name, calls, total }| {
            let total = microseconds(*total);
            [
                name.clone(),
                format!("{calls:5}"),
                format!("{total:10.1}"),
                format!("{:10.1}", total / *calls as f64),
                format!("{:4.1}%", 100.0 * total / step),
            ]
        });
        let header = ["KERNEL", "CALLS", "  TOTAL µs", "   EACH µs", "SHARE"];
        terminal::print_line(terminal::table(header, rows))
    }

    fn to_json(&self, device: &str) -> Value {
        let mut value = json!({
            "test": self.test.to_string(),
            "tokens_per_second": self.rate.mean,
            "stddev": self.rate.stddev,
            "device": device,
            "depth": self.test.depth,
            "parallel": self.test.parallel,
            "step_bytes": self.bytes.map(|bytes| bytes.weights + bytes.cache),
            "step_weight_bytes": self.bytes.map(|bytes| bytes.weights),
            "step_kv_bytes": self.bytes.map(|bytes| bytes.cache),
        });
        if let Some(kernels) = &self.kernels {
            value["kernels"] = Value::from_iter(kernels.iter().map(|kernel| {
                json!({"name": kernel.name, "calls": kernel.calls, "microseconds": microseconds(kernel.total)})
            }));
        }
        value
    }
}
