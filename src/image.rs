use std::ffi::OsStr;
use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use pewter_engine::image;

use crate::error::from_engine;
use crate::{ImageRequest, LoadOptions, Pixels, Result};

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
        let request = request.for_engine()?;
        let image = self.model.generate(&request, &mut reporting_to(watch)).map_err(from_engine)?;
        Ok(Pixels::generated(image, &request.prompt, &self.name))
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
        let large = self.model.upscale(&picture.raster()?, self.tile, &mut reporting_to(watch));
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

impl Variant {
    pub(crate) fn inner(self) -> pewter_engine::image::Variant {
        match self {
            Self::Base => pewter_engine::image::Variant::Base,
            Self::Distilled => pewter_engine::image::Variant::Distilled,
        }
    }
}
