//! The files of models that make images, and of those that enlarge them.
//!
//! A generator has a transformer, a text encoder with its tokenizer, and a VAE. They come as a diffusers
//! folder, or as single files whose settings are inferred from their tensors.

pub mod check;
mod content;
mod encoder;
mod index;
mod outline;
mod schedule;
mod search;
mod settings;
mod transformer;
mod transformer_names;
mod upscaler;
mod vae;
mod variant;

use std::path::{Path, PathBuf};

use pewter_graph::DType;

pub(crate) use self::content::Content;
pub use self::content::{Kind, kind_of};
use self::index::Index;
pub use self::outline::Outline;
pub use self::schedule::{DynamicShift, Schedule};
use self::transformer::Family;
pub use self::transformer::{Flux2Config, Transformer, ZImageConfig};
pub use self::upscaler::{RrdbConfig, UpscalerFile};
pub use self::vae::{LatentScaling, VaeConfig};
use self::variant::Name;
pub use self::variant::Variant;
use pewter_formats::component::Component;
pub use pewter_formats::component::read_noise;
use pewter_formats::{Checkpoint, Result, Summary, Weights};

/// Parts to use instead of a folder's own, or of those beside a file. Each is a file, a folder with the part,
/// or a diffusers folder to take it from.
#[derive(Debug, Clone, Default)]
pub struct Parts {
    pub text_encoder: Option<PathBuf>,
    pub vae: Option<PathBuf>,
    pub tokenizer: Option<PathBuf>,
    /// Holds whatever the files and the name say, and is needed where they do not tell.
    pub variant: Option<Variant>,
}

/// A generator's files, mapped, with parts that fit one another.
#[derive(Debug)]
pub struct Pipeline {
    pub transformer: Transformer,
    pub vae: VaeConfig,
    pub schedule: Schedule,
    /// Whether it was trained to take a few steps without guidance.
    pub distilled: bool,
    /// Whether it is Flux.2 klein KV, whose reference pictures attend only to themselves.
    pub caches_references: bool,
    /// A Qwen3, whose output head may be absent.
    pub text_encoder: Checkpoint,
    /// A `tokenizer.json`, or a folder with one. `None` if the encoder's GGUF has the tokenizer.
    pub tokenizer: Option<PathBuf>,
    /// Whether that is a diffusers folder's own, whose chat template and padding hold for the model.
    pub has_own_tokenizer: bool,
    transformer_files: Component,
    vae_files: Component,
    quantize: Option<DType>,
}

impl Pipeline {
    /// Opens a diffusers folder, a transformer's file, or a folder that holds one such file.
    pub fn open(path: &Path, parts: &Parts) -> Result<Self> {
        let index = Index::open(path)?;
        let mut transformer_files = search::transformer(path)?;
        let transformer = Transformer::read(&transformer_files)?;
        transformer_names::convert(&mut transformer_files)?;

        let stated = index.as_ref().map(|index| index.schedule(&transformer)).transpose()?;

        // A diffusers folder names its own parts.
        let own = index.as_ref().map(|_| path);
        let model = &transformer_files.path;
        let text_encoder =
            search::TEXT_ENCODER.find(parts.text_encoder.as_deref().or(own), model, |files| {
                encoder::open(files, &transformer)
            })?;
        let (vae, vae_files) =
            search::VAE.find(parts.vae.as_deref().or(own), model, |files| vae::open(files, &transformer))?;
        let tokenizer = search::tokenizer(parts.tokenizer.as_deref(), own, model, &text_encoder)?;

        let (family, name) = (transformer.family(), Name::of(own.unwrap_or(model)));
        let by_files = || index.as_ref()?.variant(stated.as_ref()?, &name);
        let variant = parts.variant.or_else(by_files).or_else(|| name.published(family));
        let distilled =
            variant.ok_or_else(|| variant::unknown(own.unwrap_or(model), family))? == Variant::Distilled;
        Ok(Self {
            schedule: stated.unwrap_or_else(|| Schedule::published(&transformer, distilled)),
            caches_references: family == Family::Flux2 && name.has("kv"),
            has_own_tokenizer: parts.tokenizer.is_none()
                && own.zip(tokenizer.as_ref()).is_some_and(|(own, found)| found.starts_with(own)),
            transformer,
            vae,
            distilled,
            text_encoder,
            tokenizer,
            transformer_files,
            vae_files,
            quantize: None,
        })
    }

    /// As [`Checkpoint::quantize_at_load`], for the text encoder and the transformer.
    pub fn quantize_at_load(&mut self, dtype: DType) -> Result<()> {
        self.text_encoder.quantize_at_load(dtype)?;
        self.quantize = Some(dtype);
        Ok(())
    }

    /// By the names and in the layouts of diffusers, whichever the files have.
    pub fn transformer_weights(&self) -> Weights<'_> {
        self.transformer_files.weights(self.quantize)
    }

    /// By the names of diffusers, whichever the files have.
    pub fn vae_weights(&self) -> Weights<'_> {
        self.vae_files.weights(None)
    }

    /// What the files of all three parts hold, before any quantising at load.
    pub fn summary(&self) -> Summary {
        self.summaries().into_iter().fold(Summary::default(), Summary::joined)
    }

    /// The same for the transformer, the text encoder and the VAE.
    pub fn summaries(&self) -> [Summary; 3] {
        [self.transformer_files.summary.clone(), self.text_encoder.summary(), self.vae_files.summary.clone()]
    }
}
