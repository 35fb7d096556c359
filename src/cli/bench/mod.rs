mod image;
pub mod kernels;
pub mod text;

use std::num::NonZeroUsize;

use clap::Args;
use pewter_engine::image::{ImageModel, Size, Upscaler};
use pewter_engine::store::Parts;
use pewter_engine::{ModelKind, identify};

use self::text::TextTests;
use super::failure::{Failure, Result};
use super::options::{ImageFiles, ModelOption, RunOptions};

const GENERATOR_SIZES: [Size; 2] = [square(512), square(1024)];
const UPSCALER_SIZES: [Size; 1] = [square(256)];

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
        let path = self.model.fetch_parts(Parts::All)?;
        let options = self.run.load_options(None);
        let for_text = [("--kv-cache", options.kv_cache.is_some()), ("--mmproj", options.mmproj.is_some())];
        let for_text = self.text.given().into_iter().chain(for_text);
        let for_generators = self.files.given();
        match identify(&path).map_err(pewter_engine::Error::from)? {
            ModelKind::Text | ModelKind::Speech => {
                refuse(
                    "a language model",
                    [("--size", !self.size.is_empty())].into_iter().chain(for_generators),
                )?;
                self.text.run(&path, options, self.manner)
            }
            ModelKind::Generator => {
                refuse("an image model", for_text)?;
                let model = ImageModel::load(&path, &options, &self.files.fetch()?)?;
                image::generator(&model, or(&self.size, &GENERATOR_SIZES), self.manner)
            }
            ModelKind::Upscaler => {
                refuse(
                    "an upscaler",
                    for_text.chain(for_generators).chain([("--quantize", options.quantize.is_some())]),
                )?;
                let model = Upscaler::load(&path, &options)?;
                image::upscaler(&model, or(&self.size, &UPSCALER_SIZES), self.manner)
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

const fn square(side: usize) -> Size {
    Size { width: side, height: side }
}
