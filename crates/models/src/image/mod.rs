//! The networks that make and enlarge pictures. Each is a file that has its settings, the names of its tensors in
//! every format, and the graph that it records.
//!
//! A generator is a [`Pipeline`]: a [`Denoiser`], a text encoder with its tokenizer, and a VAE. To add a family of
//! them, write its file and list it in [`FAMILIES`].

pub mod flux2;
mod identify;
mod pipeline;
pub mod preflight;
mod recorder;
mod rrdb;
mod schedule;
mod text_encoder;
mod vae;
mod variant;
pub mod z_image;

use std::fmt::Debug;

use pewter_formats::component::{Component, Shapes};
use pewter_formats::settings::{MAX_HEAD_DIM, MAX_SIZE, check_size, unsupported};
use pewter_formats::{Fields, Weights};
use pewter_graph::Tensor;
use serde_json::Value;

pub(crate) use self::identify::Content;
pub use self::identify::{Kind, Outline, kind_of};
pub use self::pipeline::{Parts, Pipeline, Task};
use self::recorder::Recorder;
pub use self::recorder::Recording;
pub use self::rrdb::{Rrdb, UpscalerFile};
pub use self::schedule::{DynamicShift, Schedule};
pub use self::text_encoder::{MAX_TOKENS, TextEncoder};
pub use self::vae::{LatentScaling, Vae};
use self::variant::Name;
pub use self::variant::Variant;
use crate::{Error, Result};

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
    from_shapes: fn(&Shapes) -> Result<Box<dyn Denoiser>>,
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

/// A diffusion transformer, which predicts the flow from a picture to noise.
pub trait Denoiser: Debug + Send + Sync {
    fn sizes(&self) -> Sizes;

    /// The values of [`StepInputs::time`] for `sigma`, the latents' share of noise.
    fn time(&self, sigma: f32) -> Vec<f32>;

    /// The dimensions of [`StepInputs::text`] for a prompt of `tokens`.
    fn text_dims(&self, tokens: usize) -> [usize; 2];

    /// What is made of a prompt's embeddings once for all steps. `None` if a step takes them as they are.
    fn record_text(&self, _: &mut Recorder, _: &Weights, _embeddings: Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// How the latents change with their share of noise, laid out as they are.
    fn record_step(&self, g: &mut Recorder, weights: &Weights, inputs: &StepInputs) -> Result<Tensor>;
}

#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    /// The latents in a token.
    pub token_len: usize,
    /// The text encoder's chosen hidden states, side by side.
    pub text_width: usize,
}

pub struct StepInputs<'a> {
    /// `[channels, height, width]`, as is each reference.
    latents: Tensor,
    references: &'a [Tensor],
    /// One row.
    time: Tensor,
    text: Tensor,
}

/// "Flux.2 klein or Z-Image", for errors.
fn supported() -> String {
    FAMILIES.map(|family| family.title).join(" or ")
}

/// Refuses each of these settings unless it is absent or has the one value that is supported.
fn expect(config: Fields, settings: &[(&str, Value)]) -> Result<()> {
    for (key, supported) in settings {
        if let Some(other) = config.value(key).filter(|&value| value != supported) {
            let instead = if supported.is_null() { "without it".into() } else { format!("with {supported}") };
            return Err(unsupported(config.file(), format!("\"{key}\": {other}"), &instead));
        }
    }
    Ok(())
}

fn check_heads(file: &str, heads: usize, head_dim: usize, axes: &[usize], count: usize) -> Result<()> {
    check_size(file, "head size", head_dim, MAX_HEAD_DIM)?;
    check_size(file, "number of heads", heads, MAX_SIZE / head_dim)?;
    if !head_dim.is_multiple_of(8) {
        return Err(unsupported(file, format!("heads of {head_dim}"), "whose head size is a multiple of 8"));
    }
    let are_pairs = axes.iter().all(|axis| (2..=head_dim).contains(axis) && axis.is_multiple_of(2));
    if axes.len() == count && are_pairs && axes.iter().sum::<usize>() == head_dim {
        return Ok(());
    }
    let cause =
        format!("its RoPE axes are not {count} even numbers that add up to its head size, {head_dim}");
    Err(Error::damaged(file, cause))
}

/// Modules as a model's makers name them, and as diffusers does.
type Modules = &'static [(&'static str, &'static str)];

/// `name`, with the module that it starts with replaced if `modules` has it.
fn translated(modules: &[(&str, &str)], name: &str) -> String {
    let translate = |(original, module): &(&str, &str)| {
        Some(format!("{module}.{}", name.strip_prefix(original)?.strip_prefix('.')?))
    };
    modules.iter().find_map(translate).unwrap_or_else(|| name.to_owned())
}

/// The same for a model with `lists` of blocks, each under both names and with the modules of one block.
fn translated_in_blocks(modules: Modules, lists: &[(&str, &str, Modules)], name: &str) -> String {
    let name = name.strip_suffix(".scale").map_or(name.to_owned(), |norm| format!("{norm}.weight"));
    let in_block = lists.iter().find_map(|&(original, list, modules)| {
        let (index, rest) = name.strip_prefix(original)?.strip_prefix('.')?.split_once('.')?;
        Some(format!("{list}.{index}.{}", translated(modules, rest)))
    });
    in_block.unwrap_or_else(|| translated(modules, &name))
}
