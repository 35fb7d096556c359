//! Speed tests of image models, through the calls that make any other picture.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use crate::bench::Rate;
use crate::image::{ImageModel, ImageRequest, ImageTimings, MOST_SIDE, Raster, Size, Upscaler};
use crate::sampling::split_mix;
use crate::{Error, Result};

/// Every step of a picture does the same work.
const STEPS: usize = 2;

/// The mean of the repetitions and their sample deviation.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Timing {
    /// Such as `step512x512`.
    pub test: String,
    pub milliseconds: f64,
    pub stddev: f64,
}

impl Timing {
    fn of(test: String, times: impl IntoIterator<Item = Duration>) -> Self {
        let Rate { mean, stddev } =
            Rate::of(&Vec::from_iter(times.into_iter().map(|time| time.as_secs_f64() * 1e3)));
        Self { test, milliseconds: mean, stddev }
    }
}

pub struct GeneratorBench<'a> {
    model: &'a ImageModel,
    pictures: u64,
    texts: Vec<Duration>,
}

impl<'a> GeneratorBench<'a> {
    pub fn new(model: &'a ImageModel) -> Self {
        Self { model, pictures: 0, texts: Vec::new() }
    }

    /// Whether the model draws at this size.
    pub fn check(&self, size: Size) -> Result<()> {
        self.model.settings(&self.request(size)).map(drop)
    }

    /// The times of one step and of the decoding, after one picture to warm up.
    pub fn measure(&mut self, size: Size, repetitions: NonZeroUsize) -> Result<[Timing; 2]> {
        self.draw(size)?;
        let runs: Vec<ImageTimings> =
            (0..repetitions.get()).map(|_| self.draw(size)).collect::<Result<_>>()?;
        self.texts.extend(runs.iter().map(|run| run.text));
        Ok([
            Timing::of(format!("step{size}"), runs.iter().flat_map(|run| run.steps.iter().copied())),
            Timing::of(format!("decode{size}"), runs.iter().map(|run| run.decode)),
        ])
    }

    /// The time to read a prompt, over all that was measured, as it does not depend on the size.
    pub fn text(&self) -> Option<Timing> {
        (!self.texts.is_empty()).then(|| Timing::of("text".into(), self.texts.iter().copied()))
    }

    fn draw(&mut self, size: Size) -> Result<ImageTimings> {
        self.pictures += 1;
        Ok(self.model.generate(&self.request(size), &mut |_| ControlFlow::Continue(()))?.timings)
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
pub fn upscale(model: &Upscaler, size: Size, repetitions: NonZeroUsize) -> Result<Timing> {
    let Size { width, height } = size;
    if width.max(height) > MOST_SIDE {
        return Err(Error::Invalid(format!(
            "{size} is too large to time; give sides of at most {MOST_SIDE}"
        )));
    }
    let levels = Vec::from_iter((0..width * height * 3).map(|at| split_mix(0, at as u64) as u8));
    let noise = Raster::from_interleaved([height, width], 3, &levels)?;
    let time = || -> Result<Duration> {
        let started = Instant::now();
        model.upscale(&noise, None, &mut |_| ControlFlow::Continue(()))?;
        Ok(started.elapsed())
    };
    time()?;
    let times: Vec<Duration> = (0..repetitions.get()).map(|_| time()).collect::<Result<_>>()?;
    Ok(Timing::of(format!("upscale{size}"), times))
}
