use std::ffi::OsStr;
use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use pewter_engine::image::{self, Size};

use crate::error::from_engine;
use crate::{LoadOptions, Pixels, Result};

/// A Flux.2 klein or Z-Image model on a device, which makes and edits pictures.
///
/// It is `Send` and `Sync`. Its clones share one set of weights, and their calls take turns.
///
/// ```no_run
/// use pewter::{ImageModel, ImageRequest};
///
/// let model = ImageModel::load("black-forest-labs/FLUX.2-klein-4B")?;
/// let picture = model.generate(&ImageRequest::new("A lighthouse at dawn"))?;
/// std::fs::write("lighthouse.png", picture.to_png()?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct ImageModel {
    pub(crate) model: Arc<image::ImageModel>,
    /// What a PNG's metadata calls it.
    pub(crate) name: String,
}

/// A Real-ESRGAN model on a device, which enlarges pictures.
///
/// It is `Send` and `Sync`, and its clones share one set of weights.
///
/// ```no_run
/// use pewter::{Pixels, Upscaler};
///
/// let large = Upscaler::load("RealESRGAN_x4plus.safetensors")?.upscale(&Pixels::from_file("small.png")?)?;
/// # Ok::<(), pewter::Error>(())
/// ```
#[derive(Clone)]
pub struct Upscaler {
    pub(crate) model: Arc<image::Upscaler>,
    pub(crate) tile: Option<usize>,
}

/// How far a picture has come: see [`ImageModel::generate_with`].
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct ImageProgress<'a> {
    /// What is being done, such as `step 2 of 4`. The text is for people and may change between versions.
    pub stage: &'a str,
    /// The share of all the work that is done, from 0 to 1. It never falls.
    pub done: f64,
}

fn reporting_to(
    mut watch: impl FnMut(ImageProgress<'_>) -> ControlFlow<()>,
) -> impl FnMut(image::Progress) -> ControlFlow<()> {
    move |progress| watch(ImageProgress { stage: &progress.stage.to_string(), done: progress.done })
}

impl ImageModel {
    /// Loads a diffusers folder, a transformer's file with the other parts beside it, or a Hugging Face id.
    /// [`LoadOptions::load_image_model`] has the other choices.
    pub fn load(name: impl AsRef<OsStr>) -> Result<Self> {
        LoadOptions::new().load_image_model(name)
    }

    /// Makes one picture, in RGB.
    pub fn generate(&self, request: &ImageRequest) -> Result<Pixels> {
        self.generate_with(request, |_| ControlFlow::Continue(()))
    }

    /// As [`ImageModel::generate`], and calls `watch` between the parts of the work, several times in a step.
    /// If that breaks, the error is [`Cancelled`](crate::ErrorKind::Cancelled), and the model stays usable.
    ///
    /// `watch` runs within this call's turn, so it must not ask the same model for a picture.
    pub fn generate_with(
        &self,
        request: &ImageRequest,
        watch: impl FnMut(ImageProgress<'_>) -> ControlFlow<()>,
    ) -> Result<Pixels> {
        let image = self.model.generate(&request.0, &mut reporting_to(watch)).map_err(from_engine)?;
        Ok(Pixels::generated(image, &request.0.prompt, &self.name))
    }

    /// The name of the device that runs it.
    pub fn device(&self) -> &str {
        self.model.device()
    }
}

impl fmt::Debug for ImageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageModel").field("name", &self.name).field("device", &self.device()).finish()
    }
}

impl Upscaler {
    /// Loads a safetensors file. [`LoadOptions::load_upscaler`] has the other choices.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        LoadOptions::new().load_upscaler(path)
    }

    /// Works on squares of this many input pixels on a side, at least 16. By default the device's memory sets
    /// their size.
    #[must_use]
    pub fn tile(self, side: usize) -> Self {
        Self { tile: Some(side), ..self }
    }

    /// Makes each side [`Upscaler::scale`] times as long. The result is RGBA if `picture` is, and else RGB.
    pub fn upscale(&self, picture: &Pixels) -> Result<Pixels> {
        self.upscale_with(picture, |_| ControlFlow::Continue(()))
    }

    /// As [`Upscaler::upscale`], and calls `watch` as [`ImageModel::generate_with`] does.
    pub fn upscale_with(
        &self,
        picture: &Pixels,
        watch: impl FnMut(ImageProgress<'_>) -> ControlFlow<()>,
    ) -> Result<Pixels> {
        let large = self.model.upscale(&picture.raster(), self.tile, &mut reporting_to(watch));
        large.map(Pixels::from_raster).map_err(from_engine)
    }

    /// How many times as long it makes each side.
    pub fn scale(&self) -> usize {
        self.model.scale()
    }

    /// The name of the device that runs it.
    pub fn device(&self) -> &str {
        self.model.device()
    }
}

impl fmt::Debug for Upscaler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upscaler").field("scale", &self.scale()).field("device", &self.device()).finish()
    }
}

/// A picture to make, from a prompt alone or from other pictures too.
///
/// Settings that are not given are the model's. Values out of range, and settings that the model cannot take,
/// are refused by [`ImageModel::generate`](crate::ImageModel::generate). Pictures with alpha are laid over white.
///
/// ```no_run
/// use pewter::{ImageRequest, Pixels};
///
/// let new = ImageRequest::new("A lighthouse at dawn").size(768, 512).seed(7);
/// let edit = ImageRequest::new("Make it night").reference(Pixels::from_file("photo.jpg")?);
/// let inpaint =
///     ImageRequest::new("A red door").init(Pixels::from_file("house.png")?).mask(Pixels::from_file("door.png")?);
/// # Ok::<(), pewter::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct ImageRequest(image::ImageRequest);

impl ImageRequest {
    /// What the picture should show, or how to change its references, in at most 512 tokens.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self(image::ImageRequest { prompt: prompt.into(), ..Default::default() })
    }

    /// Each side is a multiple of 16, up to 4096. The default follows [`ImageRequest::init`], or else the first
    /// reference, and is 1024 by 1024 with neither.
    pub fn size(self, width: usize, height: usize) -> Self {
        Self(image::ImageRequest { size: Some(Size { width, height }), ..self.0 })
    }

    /// The steps from pure noise to a picture, from 1 to 1000.
    pub fn steps(self, steps: usize) -> Self {
        Self(image::ImageRequest { steps: Some(steps), ..self.0 })
    }

    /// How hard to steer towards the prompt and away from the negative one, for a model that is not distilled.
    /// It doubles the work of a step.
    pub fn guidance(self, scale: f32) -> Self {
        Self(image::ImageRequest { guidance: Some(scale), ..self.0 })
    }

    /// What guidance steers away from. It is empty by default, and an error without guidance.
    pub fn negative_prompt(self, text: impl Into<String>) -> Self {
        Self(image::ImageRequest { negative_prompt: Some(text.into()), ..self.0 })
    }

    /// One seed gives the same noise on every device. By default it is drawn afresh, and [`Pixels::seed`]
    /// tells which it was.
    pub fn seed(self, seed: u64) -> Self {
        Self(image::ImageRequest { seed: Some(seed), ..self.0 })
    }

    /// A picture for a Flux.2 model to edit or to draw on. Each call adds one, up to 10.
    pub fn reference(mut self, picture: Pixels) -> Self {
        self.0.references.push(picture.raster().over_white());
        self
    }

    /// A picture to start from, in place of pure noise.
    pub fn init(self, picture: Pixels) -> Self {
        Self(image::ImageRequest { init: Some(picture.raster().over_white()), ..self.0 })
    }

    /// The share of the steps to run from [`ImageRequest::init`], up to 1. The less it is, the more of that
    /// picture stays.
    pub fn strength(self, share: f32) -> Self {
        Self(image::ImageRequest { strength: Some(share), ..self.0 })
    }

    /// Repaints [`ImageRequest::init`] where this is white, and keeps it where this is black.
    pub fn mask(self, mask: Pixels) -> Self {
        Self(image::ImageRequest { mask: Some(mask.raster().over_white()), ..self.0 })
    }

    /// Normal noise to use in place of the seed's, such as another program's. Its dimensions are
    /// `[1, 128, height / 16, width / 16]` for Flux.2, and `[1, 16, height / 8, width / 8]` for Z-Image.
    pub fn noise(self, values: impl Into<Vec<f32>>, dims: &[usize]) -> Self {
        Self(image::ImageRequest { noise: Some((dims.into(), values.into())), ..self.0 })
    }
}

/// How an image model was trained, which decides its usual steps and guidance: see [`LoadOptions::variant`].
///
/// [`LoadOptions::variant`]: crate::LoadOptions::variant
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Variant {
    /// Takes many steps with guidance, as Z-Image and Flux.2 klein base do.
    Base,
    /// Takes a few steps without guidance, as Z-Image Turbo and Flux.2 klein do.
    Distilled,
}
