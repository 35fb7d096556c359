//! A language model's tokens per second, or the milliseconds for each stage of an image model.

use std::num::NonZeroUsize;
use std::ops::ControlFlow::Continue;
use std::path::Path;
use std::time::{Duration, Instant};

use clap::Args;
use pewter_engine::bench::{Rate, Test, Timing, Work};
use pewter_engine::image::{ImageModel, ImageRequest, MAX_SIDE, Profile, Raster, Size, Stage, Upscaler};
use pewter_engine::store::Parts;
use pewter_engine::{Engine, KernelTime, LoadOptions, ModelKind, identify};
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::options::{self, ImageFiles, ModelOption, RunOptions};
use super::terminal;

const GENERATOR_SIZES: [Size; 2] = [Size { width: 512, height: 512 }, Size { width: 1024, height: 1024 }];
const UPSCALER_SIZES: [Size; 1] = [Size { width: 256, height: 256 }];
/// As in the shortest real pictures, whose first step also prepares the prompt's embeddings.
const STEPS: usize = 4;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    model: ModelOption,
    #[command(flatten)]
    text: TextTests,
    /// Sizes to time an image model at [default: 512x512,1024x1024]
    #[arg(long, value_name = "WxH", value_delimiter = ',')]
    size: Vec<Size>,
    #[command(flatten)]
    manner: Manner,
    #[command(flatten)]
    run: RunOptions,
    #[command(flatten)]
    files: ImageFiles,
}

#[derive(Args, Clone, Copy)]
struct Manner {
    /// Timed runs of each test, after a warm-up
    #[arg(short, long, value_name = "N", default_value = "5")]
    repetitions: NonZeroUsize,
    /// Also give the time per kernel in one step of each test
    #[arg(long)]
    profile: bool,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub fn run(self) -> Result {
        let path = options::fetch(&self.model.model, Parts::All)?;
        let options = self.run.load_options(None);
        let for_text = [("--kv-cache", options.kv_cache.is_some()), ("--mmproj", options.mmproj.is_some())];
        let for_text = self.text.given().into_iter().chain(for_text);
        let for_generators = self.files.given();
        match identify(&path)? {
            ModelKind::Text | ModelKind::Speech => {
                let for_images = [("--size", !self.size.is_empty())].into_iter().chain(for_generators);
                refuse("a language model", for_images)?;
                self.text.run(&path, options, self.manner)
            }
            ModelKind::Generator => {
                refuse("an image model", for_text)?;
                let model = ImageModel::load(&path, &options, &self.files.fetch()?)?;
                time_generator(&model, or(&self.size, &GENERATOR_SIZES), self.manner)
            }
            ModelKind::Upscaler => {
                let for_others = [("--quantize", options.quantize.is_some())];
                refuse("an upscaler", for_text.chain(for_generators).chain(for_others))?;
                let model = Upscaler::load(&path, &options)?;
                time_upscaler(&model, or(&self.size, &UPSCALER_SIZES), self.manner)
            }
        }
    }
}

/// Fails if any of these options was given.
fn refuse(model: &str, mut options: impl Iterator<Item = (&'static str, bool)>) -> Result {
    options.find(|&(_, is_given)| is_given).map_or(Ok(()), |(option, _)| {
        Err(Failure::Usage(format!("{option} does not apply to {model}; leave it out")))
    })
}

/// A default that clap filled in could not be told from an option that was given.
fn or<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
    if given.is_empty() { default } else { given }
}

#[derive(Args)]
struct TextTests {
    /// Prompt lengths to time, separated by commas; 0 skips [default: 512]
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    prompt: Vec<usize>,
    /// Numbers of generated tokens to time; 0 skips [default: 128]
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',')]
    generate: Vec<usize>,
    /// Tokens in the context before the clock starts [default: 0]
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    depth: Vec<usize>,
    /// Sequences at once; the rate is their total [default: 1]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    parallel: Vec<NonZeroUsize>,
    /// Exactly these tests, such as pp512,tg128@d8192,tg128@d128x32
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_label)]
    #[arg(conflicts_with_all = ["prompt", "generate", "depth", "parallel"])]
    tests: Vec<Test>,
    /// Context length in tokens [default: what the tests need]
    #[arg(short, long, value_name = "N")]
    context: Option<NonZeroUsize>,
}

impl TextTests {
    /// Each option, and whether it was given.
    fn given(&self) -> [(&'static str, bool); 6] {
        [
            ("-p", !self.prompt.is_empty()),
            ("-n", !self.generate.is_empty()),
            ("-d", !self.depth.is_empty()),
            ("--parallel", !self.parallel.is_empty()),
            ("--tests", !self.tests.is_empty()),
            ("-c", self.context.is_some()),
        ]
    }

    fn run(&self, model: &Path, options: LoadOptions, manner: Manner) -> Result {
        let tests = self.tests();
        let Some(positions) = tests.iter().map(Test::positions).max() else {
            return Err(Failure::Usage("there is nothing to time; give -p or -n a value above 0".into()));
        };
        let options = LoadOptions { context: self.context.or(NonZeroUsize::new(positions)), ..options };
        let engine = Engine::load(model, &options)?;
        let mut report = Report::start(engine.device(), manner);
        let width = tests.iter().map(|test| label(test).len()).max().unwrap_or(0);
        for test in tests {
            let timing = Timing::of(&engine, test, manner.repetitions, manner.profile)?;
            let line = format!("{:width$}  {}", label(&test), rate(timing.rate, 10));
            report.add(line, to_json(&timing, engine.device()), timing.kernels.as_deref())?;
        }
        report.finish()
    }

    fn tests(&self) -> Vec<Test> {
        if !self.tests.is_empty() {
            return self.tests.clone();
        }
        let mut tests = Vec::new();
        for &depth in or(&self.depth, &[0]) {
            for &parallel in or(&self.parallel, &[NonZeroUsize::MIN]) {
                for (work, counts) in
                    [(Work::Prompt, or(&self.prompt, &[512])), (Work::Generation, or(&self.generate, &[128]))]
                {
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
        let (tokens, depth, parallel) = (tokens.parse().ok()?, depth.parse().ok()?, parallel.parse().ok()?);
        Some(Test { work, tokens, depth, parallel })
    };
    parse().ok_or("write ppN or tgN, then @dN for a depth and xN for sequences, as in tg128@d128x32")
}

/// Its mean takes at least `width` columns.
pub fn rate(Rate { mean, stddev }: Rate, width: usize) -> String {
    format!("{mean:width$.2} ± {stddev:.2} tokens/s")
}

pub fn to_json(timing: &Timing, device: &str) -> Value {
    let row = json!({
        "test": timing.test.to_string(),
        "tokens_per_second": timing.rate.mean,
        "stddev": timing.rate.stddev,
        "device": device,
        "depth": timing.test.depth,
        "parallel": timing.test.parallel,
        "step_bytes": timing.bytes.map(|bytes| bytes.weights + bytes.cache),
        "step_weight_bytes": timing.bytes.map(|bytes| bytes.weights),
        "step_kv_bytes": timing.bytes.map(|bytes| bytes.cache),
    });
    with_kernels(row, timing.kernels.as_deref())
}

/// Times one step and the decoding at each size, after one picture to warm up.
fn time_generator(model: &ImageModel, sizes: &[Size], manner: Manner) -> Result {
    let mut pictures = 0;
    let mut request = |size| {
        pictures += 1;
        // The model would not read the same prompt twice.
        let prompt = format!("A lighthouse on a rocky coast at dawn, sketch number {pictures:04}");
        ImageRequest {
            prompt,
            size: Some(size),
            steps: Some(STEPS),
            seed: Some(pictures),
            ..Default::default()
        }
    };
    for &size in sizes {
        model.settings(&request(size)).map_err(Failure::of_request)?;
    }
    let draw = |request| model.generate(&request, &mut |_| Continue(())).map(|image| image.timings);
    let (mut report, mut texts) = (Report::start(model.device(), manner), Vec::new());
    for &size in sizes {
        draw(request(size))?;
        let profile = manner.profile.then(|| model.profile(&request(size)));
        report.profile = profile.transpose().map_err(Failure::of_request)?;
        let (mut steps, mut decodes) = (Vec::new(), Vec::new());
        for _ in 0..manner.repetitions.get() {
            let timings = draw(request(size))?;
            texts.push(timings.text);
            steps.extend(timings.steps);
            decodes.push(timings.decode);
        }
        report.add_stage(&format!("step{size}"), Stage::Step { index: STEPS - 1, count: STEPS }, &steps)?;
        report.add_stage(&format!("decode{size}"), Stage::Decode, &decodes)?;
    }
    // The time to read a prompt does not depend on the size.
    report.add_stage("text", Stage::Text, &texts)?;
    report.finish()
}

/// Times the enlarging of noise at each size, after one picture to warm up.
fn time_upscaler(model: &Upscaler, sizes: &[Size], manner: Manner) -> Result {
    let mut report = Report::start(model.device(), manner);
    for &size @ Size { width, height } in sizes {
        if width.max(height) > MAX_SIDE {
            return Err(Failure::Usage(format!(
                "{size} is too large to time; give sides of at most {MAX_SIDE}"
            )));
        }
        let levels = (0..(width * height * 3) as u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 24) as u8);
        let noise = Raster::from_interleaved([height, width], 3, &Vec::from_iter(levels));
        let noise = noise.map_err(|error| Failure::Usage(error.0))?;
        let time = || {
            let started = Instant::now();
            model.upscale(&noise, None, &mut |_| Continue(())).map_err(Failure::of_request)?;
            Ok(started.elapsed())
        };
        time()?;
        let profile = manner.profile.then(|| model.profile(&noise));
        report.profile = profile.transpose().map_err(Failure::of_request)?;
        let times = (0..manner.repetitions.get()).map(|_| time()).collect::<Result<Vec<_>>>()?;
        report.add_stage(&format!("upscale{size}"), Stage::Upscale, &times)?;
    }
    report.finish()
}

/// Prints each line as it comes, or JSON at the end.
struct Report<'a> {
    device: &'a str,
    json: Option<Vec<Value>>,
    /// An image model's latest, if its kernels are wanted.
    profile: Option<Profile>,
}

impl<'a> Report<'a> {
    fn start(device: &'a str, manner: Manner) -> Self {
        terminal::running_on(device);
        Self { device, json: manner.json.then(Vec::new), profile: None }
    }

    fn add(&mut self, line: String, row: Value, kernels: Option<&[KernelTime]>) -> Result {
        if let Some(rows) = &mut self.json {
            rows.push(row);
            return Ok(());
        }
        terminal::print_line(line)?;
        kernels.map(kernel_table).map_or(Ok(()), terminal::print_line)
    }

    fn add_stage(&mut self, test: &str, stage: Stage, times: &[Duration]) -> Result {
        let times = Vec::from_iter(times.iter().map(|time| time.as_secs_f64() * 1e3));
        let Rate { mean: milliseconds, stddev } = Rate::of(&times);
        let kernels = self.profile.as_ref().map(|profile| profile.kernels(stage));
        let row =
            json!({"test": test, "milliseconds": milliseconds, "stddev": stddev, "device": self.device});
        let line = format!("{test:16}  {milliseconds:10.2} ± {stddev:.2} ms");
        self.add(line, with_kernels(row, kernels.as_deref()), kernels.as_deref())
    }

    fn finish(self) -> Result {
        self.json.map_or(Ok(()), |rows| terminal::print_line(Value::from(rows)))
    }
}

fn microseconds(kernel: &KernelTime) -> f64 {
    kernel.total.as_secs_f64() * 1e6
}

pub fn kernel_table(kernels: &[KernelTime]) -> String {
    let all: f64 = kernels.iter().map(microseconds).sum();
    terminal::table(kernels.iter().map(|kernel| {
        let (total, calls) = (microseconds(kernel), kernel.calls);
        [
            ("KERNEL", kernel.name.clone()),
            ("CALLS", format!("{calls:5}")),
            ("  TOTAL µs", format!("{total:10.1}")),
            ("   EACH µs", format!("{:10.1}", total / calls as f64)),
            ("SHARE", format!("{:4.1}%", 100.0 * total / all)),
        ]
    }))
}

fn with_kernels(mut row: Value, kernels: Option<&[KernelTime]>) -> Value {
    if let Some(kernels) = kernels {
        let to_json =
            |it: &KernelTime| json!({"name": it.name, "calls": it.calls, "microseconds": microseconds(it)});
        row["kernels"] = kernels.iter().map(to_json).collect();
    }
    row
}
