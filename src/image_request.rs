use pewter_engine::image::{self, Size};

use crate::{Pixels, Result};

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
pub struct ImageRequest {
    prompt: String,
    negative_prompt: Option<String>,
    size: Option<Size>,
    steps: Option<usize>,
    guidance: Option<f32>,
    seed: Option<u64>,
    references: Vec<Pixels>,
    init: Option<Pixels>,
    strength: Option<f32>,
    mask: Option<Pixels>,
    noise: Option<(Vec<usize>, Vec<f32>)>,
}

impl ImageRequest {
    /// What the picture should show, or how to change its references, in at most 512 tokens.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            negative_prompt: None,
            size: None,
            steps: None,
            guidance: None,
            seed: None,
            references: Vec::new(),
            init: None,
            strength: None,
            mask: None,
            noise: None,
        }
    }

    pub(crate) fn for_engine(&self) -> Result<image::ImageRequest> {
        let opaque = |pixels: &Pixels| pixels.raster().map(|raster| raster.over_white());
        Ok(image::ImageRequest {
            prompt: self.prompt.clone(),
            negative_prompt: self.negative_prompt.clone(),
            size: self.size,
            steps: self.steps,
            guidance: self.guidance,
            seed: self.seed,
            references: self.references.iter().map(opaque).collect::<Result<_>>()?,
            init: self.init.as_ref().map(opaque).transpose()?,
            strength: self.strength,
            mask: self.mask.as_ref().map(opaque).transpose()?,
            noise: self.noise.clone(),
        })
    }

    /// Each side is a multiple of 16, up to 4096. The default follows [`ImageRequest::init`], or else the first
    /// reference, and is 1024 by 1024 with neither.
    pub fn size(self, width: usize, height: usize) -> Self {
        Self { size: Some(Size { width, height }), ..self }
    }

    /// The steps from pure noise to a picture, from 1 to 1000.
    pub fn steps(self, steps: usize) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// How hard to steer towards the prompt and away from the negative one, for a model that is not distilled.
    /// It doubles the work of a step.
    pub fn guidance(self, scale: f32) -> Self {
        Self { guidance: Some(scale), ..self }
    }

    /// What guidance steers away from. It is empty by default, and an error without guidance.
    pub fn negative_prompt(self, text: impl Into<String>) -> Self {
        Self { negative_prompt: Some(text.into()), ..self }
    }

    /// One seed gives the same noise on every device. By default it is drawn afresh, and [`Pixels::seed`]
    /// tells which it was.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// A picture for a Flux.2 model to edit or to draw on. Each call adds one, up to 10.
    pub fn reference(mut self, picture: Pixels) -> Self {
        self.references.push(picture);
        self
    }

    /// A picture to start from, in place of pure noise.
    pub fn init(self, picture: Pixels) -> Self {
        Self { init: Some(picture), ..self }
    }

    /// The share of the steps to run from [`ImageRequest::init`], up to 1. The less it is, the more of that
    /// picture stays.
    pub fn strength(self, share: f32) -> Self {
        Self { strength: Some(share), ..self }
    }

    /// Repaints [`ImageRequest::init`] where this is white, and keeps it where this is black.
    pub fn mask(self, mask: Pixels) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Normal noise to use in place of the seed's, such as another program's. Its dimensions are
    /// `[1, 128, height / 16, width / 16]` for Flux.2, and `[1, 16, height / 8, width / 8]` for Z-Image.
    pub fn noise(self, values: impl Into<Vec<f32>>, dims: &[usize]) -> Self {
        Self { noise: Some((dims.into(), values.into())), ..self }
    }
}
