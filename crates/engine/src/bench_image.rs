//! Speed tests of image models, through the calls that make any other picture.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use pewter_runtime::Network;

use crate::bench::Rate;
use crate::image::{
    ImageModel, ImageRequest, ImageTimings, MAX_SIDE, Profile, Progress, Raster, Size, Stage, Upscaler,
};
use crate::sampling::split_mix;
use crate::{Error, KernelTime, Result};

/// As in the shortest real pictures, whose first step also prepares the prompt's embeddings.
const STEPS: usize = 4;

/// The mean of the repetitions and their sample deviation.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Timing {
    /// Such as `step512x512`.
    pub test: String,
    pub milliseconds: f64,
    pub stddev: f64,
    /// From one more run, if it was asked for.
    pub kernels: Option<Vec<KernelTime>>,
}

impl Timing {
    fn of(test: String, times: impl IntoIterator<Item = Duration>, kernels: Option<Vec<KernelTime>>) -> Self {
        let Rate { mean, stddev } =
            Rate::of(&Vec::from_iter(times.into_iter().map(|time| time.as_secs_f64() * 1e3)));
        Self { test, milliseconds: mean, stddev, kernels }
    }
}

/// The time per kernel in some `work` on a network.
fn profile<T>(network: &Network, work: impl FnOnce(Option<&mut Profile>) -> Result<T>) -> Result<Profile> {
    if network.gpu().is_none() {
        return Err(Error::Invalid(
            "an image model's kernels are timed only on a GPU; leave out --profile".into(),
        ));
    }
    let mut profile = Profile::new();
    work(Some(&mut profile)).map(|_| profile)
}

/// A stage may run several graphs, or one several times.
fn kernels_of(profile: &Profile, wanted: Stage) -> Vec<KernelTime> {
    let kernels = profile.iter().filter(|(stage, _)| *stage == wanted);
    KernelTime::summarize(kernels.flat_map(|(_, KernelTime { name, calls, total })| {
        std::iter::repeat_n((name.clone(), *total / *calls as u32), *calls)
    }))
}

pub struct GeneratorBench<'a> {
    model: &'a ImageModel,
    pictures: u64,
    texts: Vec<Duration>,
    /// The latest, if they are wanted.
    profile: Option<Profile>,
}

impl<'a> GeneratorBench<'a> {
    pub fn new(model: &'a ImageModel, profiles: bool) -> Self {
        Self { model, pictures: 0, texts: Vec::new(), profile: profiles.then(Profile::default) }
    }

    /// Whether the model draws at this size.
    pub fn check(&self, size: Size) -> Result<()> {
        self.model.settings(&self.request(size)).map(drop)
    }

    /// The times of one step and of the decoding, after one picture to warm up.
    pub fn measure(&mut self, size: Size, repetitions: NonZeroUsize) -> Result<[Timing; 2]> {
        self.draw(size, None)?;
        if self.profile.is_some() {
            self.profile = Some(profile(self.model.network(), |profile| self.draw(size, profile))?);
        }
        let runs: Vec<ImageTimings> =
            (0..repetitions.get()).map(|_| self.draw(size, None)).collect::<Result<_>>()?;
        self.texts.extend(runs.iter().map(|run| run.text));
        Ok([
            Timing::of(
                format!("step{size}"),
                runs.iter().flat_map(|run| run.steps.iter().copied()),
                self.kernels(Stage::Step { index: STEPS - 1, count: STEPS }),
            ),
            Timing::of(
                format!("decode{size}"),
                runs.iter().map(|run| run.decode),
                self.kernels(Stage::Decode),
            ),
        ])
    }

    /// The time to read a prompt, over all that was measured, as it does not depend on the size.
    pub fn text(&self) -> Option<Timing> {
        (!self.texts.is_empty())
            .then(|| Timing::of("text".into(), self.texts.iter().copied(), self.kernels(Stage::Text)))
    }

    fn kernels(&self, stage: Stage) -> Option<Vec<KernelTime>> {
        Some(kernels_of(self.profile.as_ref()?, stage))
    }

    fn draw(&mut self, size: Size, profile: Option<&mut Profile>) -> Result<ImageTimings> {
        self.pictures += 1;
        Ok(self.model.make(&self.request(size), &mut carry_on, None, profile)?.timings)
    }

    fn request(&self, size: Size) -> ImageRequest {
        ImageRequest {
            // The model would not read the same prompt twice.
            prompt: format!("A lighthouse on a rocky coast at dawn, sketch number {:04}", self.pictures),
            size: Some(size),
            steps: Some(STEPS),
            seed: Some(self.pictures),
            ..ImageRequest::default()
        }
    }
}

/// The time to enlarge a picture of this size, after one to warm up.
pub fn upscale(model: &Upscaler, size: Size, repetitions: NonZeroUsize, profiles: bool) -> Result<Timing> {
    let Size { width, height } = size;
    if width.max(height) > MAX_SIDE {
        return Err(Error::Invalid(format!("{size} is too large to time; give sides of at most {MAX_SIDE}")));
    }
    let levels = Vec::from_iter((0..width * height * 3).map(|at| split_mix(0, at as u64) as u8));
    let noise = Raster::from_interleaved([height, width], 3, &levels)?;
    let time = || -> Result<Duration> {
        let started = Instant::now();
        model.upscale(&noise, None, &mut carry_on)?;
        Ok(started.elapsed())
    };
    time()?;
    let profile = profiles
        .then(|| profile(model.network(), |profile| model.make(&noise, None, &mut carry_on, profile)));
    let kernels = profile.transpose()?.map(|profile| kernels_of(&profile, Stage::Upscale));
    let times: Vec<Duration> = (0..repetitions.get()).map(|_| time()).collect::<Result<_>>()?;
    Ok(Timing::of(format!("upscale{size}"), times, kernels))
}

fn carry_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}
