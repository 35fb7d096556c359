//! What is asked of an image model, and the settings that it comes to.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use pewter_models::image::{Family, GRAIN};

use super::Picture;
use super::pixels::natural_size;
use crate::Result;

pub const MAX_SIDE: usize = 4096;
pub const MAX_STEPS: usize = 1000;
pub const MAX_REFERENCES: usize = 10;
const MAX_GUIDANCE: f32 = 100.0;
const USUAL_GUIDANCE: f32 = 4.0;
const USUAL_SIZE: Size = Size { width: 1024, height: 1024 };
/// Flux.2 was trained on no smaller or longer references.
const MIN_REFERENCE_SIDE: usize = 64;
const MAX_REFERENCE_RATIO: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    /// As pictures give it.
    pub(super) fn height_and_width(self) -> [usize; 2] {
        [self.height, self.width]
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(width, height): (&str, &str)| {
            Some(Self { width: width.trim().parse().ok()?, height: height.trim().parse().ok()? })
        };
        let size = text.split_once(['x', 'X', '×']).and_then(parse);
        size.ok_or_else(|| format!("{text:?} is not a size; give the width and the height, as in 1024x768"))
    }
}

#[derive(Debug, Clone, Default)]
pub struct ImageRequest {
    pub prompt: String,
    /// What guidance steers away from. By default it is the empty prompt.
    pub negative_prompt: Option<String>,
    /// By default that of `init` or else of the first reference, within a million pixels, or else 1024x1024.
    pub size: Option<Size>,
    pub steps: Option<usize>,
    pub guidance: Option<f32>,
    /// By default it is drawn at random.
    pub seed: Option<u64>,
    pub references: Vec<Picture>,
    /// The picture to start from.
    pub init: Option<Picture>,
    /// The share of the steps that `init` goes through.
    pub strength: Option<f32>,
    /// Where `init` is repainted: white, as against black.
    pub mask: Option<Picture>,
    /// The dimensions and values of noise, in place of the seed's.
    pub noise: Option<(Vec<usize>, Vec<f32>)>,
}

/// A request's choices, with the model's defaults filled in.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Settings {
    pub size: Size,
    /// The steps of the whole schedule, of which a strength leaves out the first.
    pub steps: usize,
    pub seed: u64,
    /// `None` if the prompt alone is followed.
    pub guidance: Option<f32>,
    pub strength: Option<f32>,
}

impl ImageRequest {
    pub(super) fn settings(&self, family: &Family, distilled: bool) -> Result<Settings> {
        self.check_pictures()?;
        let steps = self.steps.unwrap_or(family.release(distilled).steps);
        require!((1..=MAX_STEPS).contains(&steps), "cannot take {steps} steps; use from 1 to {MAX_STEPS}");
        let guidance = self.guidance.or((!distilled).then_some(USUAL_GUIDANCE));
        if let Some(guidance) = guidance {
            require!(
                (0.0..=MAX_GUIDANCE).contains(&guidance),
                "the guidance is {guidance}; use one from 0 to {MAX_GUIDANCE}, such as 4"
            );
        }
        let guidance = guidance.filter(|&guidance| guidance > family.neutral_guidance);
        require!(
            guidance.is_some() || self.negative_prompt.is_none(),
            "a negative prompt works only with guidance; use a base model with a guidance such as 4, or leave it out"
        );
        let usual_strength = || if self.mask.is_some() { family.inpainting.strength } else { 0.6 };
        let strength = self.init.as_ref().map(|_| self.strength.unwrap_or_else(usual_strength));
        if let Some(strength) = strength {
            require!(
                strength > 0.0 && strength <= 1.0,
                "the strength is {strength}; use one above 0 and up to 1"
            );
        }
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(0) >> 32);
        Ok(Settings { size: self.checked_size()?, steps, seed, guidance, strength })
    }

    fn checked_size(&self) -> Result<Size> {
        let given = self.init.as_ref().or(self.references.first()).map(natural_size);
        let size = self.size.or(given.map(|[height, width]| Size { width, height })).unwrap_or(USUAL_SIZE);
        let near = |side: usize| (side.clamp(GRAIN, MAX_SIDE) + GRAIN / 2) / GRAIN * GRAIN;
        let nearest = Size { width: near(size.width), height: near(size.height) };
        require!(
            size == nearest,
            "cannot make a picture of {size}: each side must be a multiple of {GRAIN}, up to {MAX_SIDE}; \
             ask for a size such as {nearest}"
        );
        Ok(size)
    }

    fn check_pictures(&self) -> Result<()> {
        for (given, what) in [(self.mask.is_some(), "a mask"), (self.strength.is_some(), "a strength")] {
            require!(
                !given || self.init.is_some(),
                "{what} needs a picture to start from; give one (--init)"
            );
        }
        if let Some((init, mask)) = self.init.as_ref().zip(self.mask.as_ref()) {
            let ([height, width], [mask_height, mask_width]) = (init.size(), mask.size());
            let stretch = (height * mask_width) as f64 / (width * mask_height) as f64;
            require!(
                stretch.ln().abs() < 0.05,
                "the mask is {mask_width}x{mask_height} and the picture {width}x{height}; give a mask of the \
                 picture's shape"
            );
        }
        let count = self.references.len();
        require!(
            count <= MAX_REFERENCES,
            "there are {count} reference pictures; give at most {MAX_REFERENCES}"
        );
        for (reference, number) in self.references.iter().zip(1..) {
            let [height, width] = reference.size();
            let (short, long) = (height.min(width), height.max(width));
            require!(
                short >= MIN_REFERENCE_SIDE && long <= MAX_REFERENCE_RATIO * short,
                "reference picture {number} is {width}x{height}; give one whose sides are at least \
                 {MIN_REFERENCE_SIDE}, and neither over {MAX_REFERENCE_RATIO} times the other"
            );
        }
        Ok(())
    }

    /// For latents of `dims`.
    pub(super) fn check_noise(&self, size: Size, dims: [usize; 3]) -> Result<()> {
        let Some((given, values)) = &self.noise else { return Ok(()) };
        let batched = [&[1], &dims[..]].concat();
        require!(
            (*given == batched || *given == dims) && values.len() == dims.iter().product::<usize>(),
            "the noise has the shape {given:?} and {} values, but a picture of {size} needs {batched:?}; \
             give other noise, or another size",
            values.len()
        );
        require!(values.iter().all(|value| value.is_finite()), "the noise is not all finite; draw it again");
        Ok(())
    }
}
