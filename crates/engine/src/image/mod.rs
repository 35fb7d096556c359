//! Makes, edits and enlarges pictures.

mod flow;
mod generate;
mod pixels;
mod progress;
mod prompt;
mod request;
mod upscale;

use std::time::Duration;

pub use pewter_formats::component::read_noise;
pub use pewter_media::picture::{Picture, Raster};
pub use pewter_models::image::{Kind, Outline, Parts, Pipeline, UpscalerFile, Variant};
use pewter_runtime::{DeviceChoice, Network, Options};

pub use self::generate::ImageModel;
pub use self::progress::{Profile, Progress, Stage, Watch};
pub use self::request::{ImageRequest, MAX_REFERENCES, MAX_SIDE, MAX_STEPS, Settings, Size};
pub use self::upscale::Upscaler;
use crate::Result;

#[derive(Debug, Clone)]
pub struct Image {
    pub picture: Picture,
    pub settings: Settings,
    pub timings: ImageTimings,
}

/// Each includes the upload of any weights that were not on the device.
#[derive(Debug, Clone, Default)]
pub struct ImageTimings {
    pub text: Duration,
    /// The time to read the pictures that were given.
    pub encode: Duration,
    pub steps: Vec<Duration>,
    pub decode: Duration,
}

/// The results along the way, laid out as diffusers has them.
#[derive(Debug, Clone, Copy)]
pub enum Trace<'a> {
    Embeddings(&'a [f32]),
    /// The whole schedule, with any steps that a strength leaves out.
    Sigmas(&'a [f32]),
    /// After each step.
    Latents(&'a [f32]),
    /// `[height, width, 3]`, from 0 to 1.
    Pixels(&'a [f32]),
}

impl Image {
    /// What a file should record, so that the picture can be made again.
    pub fn metadata(&self, prompt: &str, model: &str) -> Vec<(&'static str, String)> {
        let Settings { steps, seed, guidance, strength, .. } = self.settings;
        let mut texts = vec![
            ("prompt", prompt.to_owned()),
            ("seed", seed.to_string()),
            ("model", model.to_owned()),
            ("steps", steps.to_string()),
        ];
        texts.extend(guidance.map(|guidance| ("guidance", guidance.to_string())));
        texts.extend(strength.map(|strength| ("strength", strength.to_string())));
        texts.push(("Software", format!("Pewter {}", env!("CARGO_PKG_VERSION"))));
        texts
    }
}

/// The first of the chosen devices that passes `check`.
fn open_network(options: &Options, check: impl Fn(&Network) -> Result<()>) -> Result<Network> {
    let open = |choice: &DeviceChoice| -> Result<Network> {
        let network = Network::open(&Options { device: choice.clone(), ..options.clone() })?;
        check(&network).map(|()| network)
    };
    let choices = match &options.device {
        DeviceChoice::List(list) => list.clone(),
        DeviceChoice::Auto => vec![DeviceChoice::Auto, DeviceChoice::Cpu],
        choice => vec![choice.clone()],
    };
    choices[1..].iter().fold(open(&choices[0]), |opened, next| {
        opened.or_else(|error| {
            tracing::warn!("using the next device, because {error}");
            open(next)
        })
    })
}
