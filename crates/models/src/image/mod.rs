//! The networks that make and enlarge pictures. Each is a file that has its settings, the names of its tensors in
//! every format, and the graph that it records.
//!
//! A generator is a [`Pipeline`]: a [`Denoiser`], a text encoder with its tokenizer, and a VAE. To add a family of
//! them, write its file and list it in [`FAMILIES`].

mod denoiser;
pub mod flux2;
mod identify;
mod pipeline;
pub mod preflight;
mod rrdb;
mod schedule;
mod text_encoder;
mod vae;
mod variant;
pub mod z_image;

use std::ops::Range;

use pewter_formats::Fields;
use pewter_formats::component::Component;
use pewter_graph::{DType, Tensor};

pub use self::denoiser::{Denoiser, Sizes, StepInputs};
pub(crate) use self::identify::Content;
pub use self::identify::{Kind, Outline, kind_of};
pub use self::pipeline::{Parts, Pipeline, Task};
pub use self::rrdb::{Rrdb, UpscalerFile};
pub use self::schedule::{DynamicShift, Schedule};
pub use self::text_encoder::{MAX_TOKENS, TextEncoder};
pub use self::vae::{LatentScaling, Vae};
use self::variant::Name;
pub use self::variant::Variant;
use crate::Result;
use crate::nn::Recorder;
pub use crate::nn::Recording;

pub const FAMILIES: [&Family; 2] = [&flux2::FAMILY, &z_image::FAMILY];

/// The pixels on a side of a denoiser's token, and so what the sides of a generated picture are a multiple of.
pub const GRAIN: usize = 16;
const COLOURS: usize = 3;
/// The places of the VAE's latents on a side of a denoiser's token, and in all of it.
const PATCH: usize = 2;
const PATCH_AREA: usize = PATCH * PATCH;

/// A family of generators: how its files are known and read, and how its makers' pipeline draws.
#[derive(Debug)]
pub struct Family {
    /// As `pewter info` and the API give it.
    pub name: &'static str,
    title: &'static str,
    /// The class of its denoiser in diffusers, and those of its pipelines.
    class: &'static str,
    pipelines: &'static [&'static str],
    /// Tensors of which any one gives its denoiser away.
    signs: &'static [&'static str],
    /// Unsupported models that have those too, each with the tensors that together tell it apart.
    lookalikes: &'static [(&'static str, &'static [&'static str])],
    from_json: fn(Fields) -> Result<Box<dyn Denoiser>>,
    /// The shapes go by the names of diffusers.
    from_shapes: fn(&Component) -> Result<Box<dyn Denoiser>>,
    /// From a tensor's name in the makers' files to that in diffusers, which must stay as it is.
    in_diffusers: fn(&str) -> String,
    /// Gives the renamed tensors the layouts of diffusers.
    rearrange: fn(&mut Component) -> Result<()>,

    base: Release,
    distilled: Release,
    /// What a folder's `is_distilled`, its schedule and its name together say.
    variant_of_folder: fn(Option<bool>, &Schedule, &Name) -> Option<Variant>,

    /// After how many layers a text encoder of so many gives each hidden state that the denoiser reads.
    hidden_states: fn(usize) -> Vec<usize>,
    /// Whether the denoiser reads the states of the prompt's padding too.
    pub reads_padding: bool,
    /// The chat template's switch for reasoning, as it was in training.
    pub thinks: bool,
    /// Whose VAE it takes.
    vae_of: &'static str,
    /// Whether a place of its latents is a whole token, as a VAE with a batch norm makes them.
    pub packs_latents: bool,

    /// The logarithm of the shift for so many steps and tokens, where the pipeline overrides a dynamic schedule's.
    pub log_shift: Option<fn(usize, f64) -> f64>,
    /// The guidance at which the prompt alone is followed.
    pub neutral_guidance: f32,
    /// Why a model of this name cannot be given reference pictures.
    refuses_references: fn(&Name) -> Option<&'static str>,
    pub inpainting: Inpainting,
}

/// The base model or the distilled one, as its makers publish it.
#[derive(Debug)]
pub struct Release {
    title: &'static str,
    /// Its files' names in lower case and without punctuation. Uploads add only a type to them.
    names: &'static [&'static str],
    pub steps: usize,
    schedule: Schedule,
}

#[derive(Debug)]
pub struct Inpainting {
    pub strength: f32,
    /// Whether the picture is also the first reference.
    pub refers_to_picture: bool,
    /// The pixels along a side of a place of the latents at which the mask is read.
    pub mask_offsets: &'static [usize],
}

impl Family {
    pub fn release(&self, distilled: bool) -> &Release {
        if distilled { &self.distilled } else { &self.base }
    }
}

/// "Flux.2 klein or Z-Image", for errors.
fn supported() -> String {
    FAMILIES.map(|family| family.title).join(" or ")
}

/// `rows` in the fewest even runs of at most `most` rows, or of one.
fn runs(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let (each, end) = (rows.len().div_ceil(rows.len().div_ceil(most.max(1)).max(1)).max(1), rows.end);
    rows.step_by(each).map(move |start| start..end.min(start + each))
}

impl Recorder<'_> {
    /// Doubles the sides of `[1, channels, height, width]` by repeating each value.
    fn upsample(&mut self, x: Tensor) -> Result<Tensor> {
        let [_, channels, height, width] = self.dims(x)?;
        let x = if self.info(x).is_dense() { x } else { self.copy(x)? };
        let repeated = self.strided(x, 0, &[channels * height, 2, width, 2], &[width, 0, 1, 0])?;
        let doubled = self.copy(repeated)?;
        Ok(self.reshape_all(doubled, &[1, channels, 2 * height, 2 * width])?)
    }

    /// The first `channels` of a dense `[1, _, height, width]` in squares of `side`, as the view
    /// `[channels, row in a square, column in a square, squares down, squares across]`.
    fn squares(&mut self, x: Tensor, channels: usize, side: usize) -> Result<Tensor> {
        let [_, _, height, width] = self.dims(x)?;
        let strides = [height * width, width, 1, side * width, side];
        Ok(self.strided(x, 0, &[channels, side, side, height / side, width / side], &strides)?)
    }

    /// How many rows of `len` values a piece has.
    fn piece_rows(&self, len: usize) -> usize {
        self.piece_len / len
    }

    /// The matrix whose `rows` are made in runs of at most `most`.
    fn in_pieces(
        &mut self,
        rows: Range<usize>,
        most: usize,
        mut make: impl FnMut(&mut Self, Range<usize>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut pieces = runs(rows.clone(), most);
        let mut piece = pieces.next().unwrap_or_default();
        let mut part = make(self, piece.clone())?;
        if piece == rows {
            return Ok(part);
        }
        let width = self.shape(part).last();
        let whole = self.empty(DType::F32, &[rows.len(), width])?;
        loop {
            let place = self.slice(whole, 0, piece.start - rows.start..piece.end - rows.start)?;
            self.store(part, place)?;
            let Some(next) = pieces.next() else { return Ok(whole) };
            (part, piece) = (make(self, next.clone())?, next);
        }
    }
}
