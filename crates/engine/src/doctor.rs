//! Checks and times one language model, for `pewter doctor -m`.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use pewter_formats::Summary;
use pewter_gpu::Kind;
use pewter_runtime::{DeviceChoice, Gpu, LAYERS_LIMIT, Loaded, Tier};

use crate::bench::{Bench, Test, Timing, Work};
use crate::{Engine, Error, LoadOptions, Result, Text, TextOptions, engine};

/// macOS unwires memory that no residency set holds after about a second.
pub const PAUSE: Duration = Duration::from_secs(3);
const REPETITIONS: NonZeroUsize = NonZeroUsize::new(3).unwrap();
/// The tokens of the prompt and of the reply that are timed: `bench`'s own, and fewer for a software driver.
const LENGTHS: [usize; 2] = [512, 128];
const SOFTWARE_LENGTHS: [usize; 2] = [32, 8];
const COMPARED_TOKENS: usize = 32;
const COMPARED_TEXT: &str = "Pewter is an alloy of tin with a little antimony and copper. It melts at a low heat, \
    and so for hundreds of years it was cast into plates, spoons and mugs for the table.";

/// All that was found. A part is missing if one of `problems` kept it from being measured.
#[derive(Debug, Default)]
pub struct Checkup {
    pub architecture: String,
    pub summary: Summary,
    /// Its devices and its context, if it loaded.
    pub placement: Option<(String, usize)>,
    pub gpus: Vec<GpuCheckup>,
    /// For a prompt and for steps of one token, unless the model runs on the CPU alone.
    pub agreements: Vec<Agreement>,
    pub timings: Vec<Timing>,
    pub step: Option<StepTimes>,
    pub problems: Vec<String>,
}

#[derive(Debug)]
pub struct GpuCheckup {
    pub name: String,
    pub tier: Tier,
    pub load: Loaded,
    /// `None` without a residency set.
    pub wired_bytes: Option<u64>,
    /// The shapes that were measured. Other kernels have the rule of thumb's.
    pub choices: BTreeMap<String, String>,
    pub has_timestamps: bool,
}

/// How the logits of a short text compare with the CPU's.
#[derive(Debug)]
pub struct Agreement {
    pub work: Work,
    pub tokens: usize,
    /// The tokens after which both would draw the same one greedily.
    pub same_draws: usize,
    /// The relative L2 error, after each row's mean is taken off.
    pub error: f64,
}

/// The seconds of one decode step: straight after another, and after [`PAUSE`].
#[derive(Debug)]
pub struct StepTimes {
    pub busy: f64,
    pub after_pause: f64,
}

impl Checkup {
    /// Only a model that cannot be read or built is an error. What a device does to it is in the result.
    pub fn run(path: &Path, options: &LoadOptions) -> Result<Self> {
        let checkpoint = engine::open(path, options)?;
        let build = || engine::build(&checkpoint, options);
        let (model, runtime) = (build()?, &options.runtime);
        let tokens = compared_tokens(path, model.config.vocabulary, model.config.context);
        let wants_gpu = !runtime.chosen(&runtime.adapters())?.is_empty();
        let (architecture, summary) = (checkpoint.architecture()?, checkpoint.summary());
        let mut checkup = Self { architecture, summary, ..Self::default() };
        // The CPU goes first, so that the model is never in memory twice.
        let on_cpu = || {
            let runtime = pewter_runtime::Options { device: DeviceChoice::Cpu, ..runtime.clone() };
            let options =
                LoadOptions { runtime, context: NonZeroUsize::new(tokens.len()), ..options.clone() };
            Engine::new(build()?, &options)?.logits(&tokens, None)
        };
        let expected = wants_gpu.then(|| checkup.attempt("running it on the CPU", on_cpu())).flatten();

        let runtime = pewter_runtime::Options { repeat_self_check: true, ..runtime.clone() };
        let loaded = Engine::new(model, &LoadOptions { runtime, ..options.clone() });
        let Some(engine) = checkup.attempt("loading it", loaded) else { return Ok(checkup) };
        checkup.placement = Some((engine.device().into(), engine.context()));
        if wants_gpu && engine.gpus().is_empty() {
            checkup.problems.push("it does not run on the GPU".into());
        } else if let Some(expected) = expected {
            checkup.compare(&engine, &tokens, &expected);
        }
        checkup.time(&engine);
        checkup.gpus.extend(engine.gpus().iter().zip(&engine.loads).map(GpuCheckup::of));
        Ok(checkup)
    }

    pub fn is_sound(&self) -> bool {
        self.problems.is_empty()
            && self.gpus.iter().all(GpuCheckup::is_sound)
            && self.agreements.iter().all(Agreement::is_close)
    }

    fn attempt<T>(&mut self, what: &str, result: Result<T, Error>) -> Option<T> {
        result.map_err(|error| self.problems.push(format!("{what}: {error}"))).ok()
    }

    fn compare(&mut self, engine: &Engine, tokens: &[u32], expected: &[f32]) {
        for (work, step) in [(Work::Prompt, tokens.len()), (Work::Generation, 1)] {
            let found =
                self.attempt("comparing it with the CPU", engine.logits(tokens, NonZeroUsize::new(step)));
            self.agreements
                .extend(found.map(|found| Agreement::of(work, &found, expected, engine.vocabulary())));
        }
    }

    fn time(&mut self, engine: &Engine) {
        let is_software = engine.gpus().iter().any(|gpu| gpu.caps().kind == Kind::Software);
        let test = |work, tokens: usize| Test {
            work,
            tokens: NonZeroUsize::new(tokens.min(engine.context() - 1)).unwrap_or(NonZeroUsize::MIN),
            depth: 0,
            parallel: NonZeroUsize::MIN,
        };
        let [prompt, reply] = if is_software { SOFTWARE_LENGTHS } else { LENGTHS };
        for test in [test(Work::Prompt, prompt), test(Work::Generation, reply)] {
            let timing = self.attempt(&format!("timing {test}"), Timing::of(engine, test, REPETITIONS, true));
            self.timings.extend(timing);
        }
        let step_times = Bench::warm_up(engine, test(Work::Generation, 1)).and_then(|bench| {
            let busy = 1.0 / bench.measure(REPETITIONS)?.mean;
            std::thread::sleep(PAUSE);
            Ok(StepTimes { busy, after_pause: 1.0 / bench.measure(NonZeroUsize::MIN)?.mean })
        });
        self.step = self.attempt("timing a step after a pause", step_times);
    }
}

impl GpuCheckup {
    fn of((gpu, load): (&Gpu, &Loaded)) -> Self {
        Self {
            name: gpu.caps().name.clone(),
            tier: gpu.target().tier,
            load: load.clone(),
            wired_bytes: gpu.wired_bytes(),
            choices: gpu.target().tuning.choices.clone(),
            has_timestamps: gpu.has_timestamps(),
        }
    }

    /// Whether the self-check found nothing, not even what the model can run in spite of.
    fn is_sound(&self) -> bool {
        let verdict = &self.load.verdict;
        verdict.findings.is_empty()
            && verdict.replaced.is_empty()
            && verdict.inexact.is_empty()
            && verdict.drops_nan.is_empty()
    }
}

impl Agreement {
    fn of(work: Work, found: &[f32], expected: &[f32], vocabulary: usize) -> Self {
        let (mut same_draws, mut squared_error, mut squared_norm) = (0, 0.0, 0.0);
        for (found, expected) in found.chunks(vocabulary).zip(expected.chunks(vocabulary)) {
            let draw = |row: &[f32]| (0..vocabulary).max_by(|&a, &b| row[a].total_cmp(&row[b]));
            same_draws += usize::from(draw(found) == draw(expected));
            // A shift of a whole row changes no probability, and would only swell the norm.
            for (found, expected) in centred(found).zip(centred(expected)) {
                squared_error += (found - expected).powi(2);
                squared_norm += expected * expected;
            }
        }
        let error = (squared_error / f64::max(squared_norm, f64::MIN_POSITIVE)).sqrt();
        Self { work, tokens: expected.len() / vocabulary, same_draws, error }
    }

    /// The limit is the self-check's, which tells garbage from rounding.
    pub fn is_close(&self) -> bool {
        self.error <= LAYERS_LIMIT
    }
}

fn centred(row: &[f32]) -> impl Iterator<Item = f64> {
    let values = row.iter().copied().map(f64::from);
    let mean = values.clone().sum::<f64>() / row.len() as f64;
    values.map(move |value| value - mean)
}

/// Real text where there is a tokenizer, since made-up tokens leave many logits nearly tied.
fn compared_tokens(path: &Path, vocabulary: usize, context: usize) -> Vec<u32> {
    let text = Text::load(path, &TextOptions::default()).and_then(|text| text.encode_plain(COMPARED_TEXT));
    let tokens = text.unwrap_or_default().into_iter().chain((1..).map(|index| index * 7919));
    tokens.map(|token| token % vocabulary as u32).take(COMPARED_TOKENS.min(context)).collect()
}
