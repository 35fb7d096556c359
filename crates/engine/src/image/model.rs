//! An image model's networks on a device, and what it keeps between pictures.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex};

use pewter_graph::Bytes;
use pewter_models::eager::Loader;
use pewter_models::image::files::{Flux2Config, Pipeline, Schedule, Transformer, ZImageConfig};
use pewter_models::image::{Denoiser, Embeddings, MAX_TOKENS, TextEncoder, Vae, denoiser};
use pewter_runtime::Options;
use pewter_runtime::tensor::{Device, Stats};

use super::pixels::{GRAIN, natural_size};
use super::prompt::Prompter;
use super::{ImageRequest, Parts, Settings};
use crate::{DeviceError, Error, LoadOptions, Result, tensor_device};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Flux2,
    ZImage,
}

impl Family {
    pub const USUAL_GUIDANCE: f32 = 4.0;

    pub fn usual_steps(self, distilled: bool) -> usize {
        match (self, distilled) {
            (Self::Flux2, true) => 4,
            (Self::ZImage, true) => 8,
            (_, false) => 50,
        }
    }

    pub fn inpainting_strength(self) -> f32 {
        if self == Self::Flux2 { 0.8 } else { 1.0 }
    }

    /// How far past the prompt's own prediction a guidance goes. The two count from different ends.
    pub fn push(self, guidance: f32) -> f32 {
        if self == Self::Flux2 { guidance - 1.0 } else { guidance }
    }
}

/// What memory and time depend on.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    width: usize,
    ffn_width: usize,
    blocks: usize,
    /// Multiplications, to read a prompt and to decode a pixel.
    pub text_work: f64,
    pub pixel_work: f64,
}

impl Extent {
    pub fn step_work(&self, tokens: usize) -> f64 {
        let per_token = self.width * (4 * self.width + 3 * self.ffn_width + 2 * tokens);
        per_token as f64 * (tokens * self.blocks) as f64
    }

    /// Of the residual stream, which is never cut.
    fn stream_bytes(&self, tokens: usize) -> u64 {
        (4 * tokens * self.width) as u64
    }

    /// A block holds the stream up to seven times over, and needs room for its pieces and two of its weights.
    fn least_bytes(&self, tokens: usize) -> u64 {
        8 * self.stream_bytes(tokens) + (4 * self.width * self.ffn_width) as u64
    }
}

/// Pictures take turns at this.
#[derive(Default)]
pub(super) struct Kept {
    /// The latest used is last.
    pub prompts: VecDeque<(Vec<u32>, Arc<Embeddings>)>,
    /// What the tensors in the device's pool were sized for.
    pub pooled_tokens: usize,
    pub rate: f64,
    pub warned_of_guidance: bool,
}

/// Flux.2 klein or Z-Image. It keeps weights and the latest prompts' embeddings between pictures, as far as there is
/// room.
pub struct ImageModel {
    pub(super) family: Family,
    pub(super) distilled: bool,
    caches_references: bool,
    pub(super) schedule: Schedule,
    pub(super) extent: Extent,
    pub(super) prompter: Prompter,
    pub(super) text_encoder: TextEncoder,
    pub(super) denoiser: Box<dyn Denoiser>,
    pub(super) vae: Vae,
    pub(super) kept: Mutex<Kept>,
    pub(crate) device: Device,
    label: String,
}

impl ImageModel {
    /// Loads a folder or a transformer's file; [`crate::store::resolve`] finds one by name. Each weight goes to the
    /// device at its first use.
    pub fn load(path: &Path, options: &LoadOptions, parts: &Parts) -> Result<Self> {
        let mut pipeline = Pipeline::open(path, parts)?;
        if let Some(dtype) = options.quantize {
            pipeline.quantize_at_load(dtype)?;
        }
        let text = pewter_models::LanguageModel::read(&pipeline.text_encoder)?.config;
        let (family, states, [width, ffn_width, blocks]) = match pipeline.transformer {
            Transformer::Flux2(Flux2Config {
                heads,
                head_dim,
                ffn_width,
                double_blocks,
                single_blocks,
                ..
            }) => {
                (Family::Flux2, vec![9, 18, 27], [heads * head_dim, ffn_width, double_blocks + single_blocks])
            }
            Transformer::ZImage(ZImageConfig { width, ffn_width, layers, refiner_layers, .. }) => {
                (Family::ZImage, vec![text.layers - 1], [width, ffn_width, layers + refiner_layers])
            }
        };
        let text_layer = text.width * (2 * (text.heads + text.kv_heads) * text.head_dim + 3 * text.ffn_width);
        let text_work = (MAX_TOKENS * states[states.len() - 1]) as f64 * text_layer as f64;
        // A level has about ten convolutions of 3x3, and a quarter of the places of the one before.
        let levels = pipeline.vae.decoder_widths.iter().zip(0..);
        let pixel_work = levels.map(|(&width, level)| 90.0 * (width * width) as f64 / 4f64.powi(level)).sum();
        let extent = Extent { width, ffn_width, blocks, text_work, pixel_work };

        let prompter = Prompter::new(&pipeline, family)?;
        // With activations of 8 bits, pictures are off by half a level.
        let runtime = Options { float_activations: true, ..options.runtime.clone() };
        let device = tensor_device::open(&runtime, extent.least_bytes(MAX_TOKENS))?;
        let transformer = Loader { device: &device, weights: pipeline.transformer_weights() };
        let autoencoder = Loader { device: &device, weights: pipeline.vae_weights() };
        let (denoiser, vae) =
            (denoiser(&pipeline.transformer, &transformer)?, Vae::load(&pipeline.vae, &autoencoder)?);
        transformer.weights.finish()?;
        autoencoder.weights.finish()?;
        Ok(Self {
            family,
            distilled: pipeline.distilled,
            caches_references: pipeline.caches_references,
            schedule: pipeline.schedule,
            extent,
            prompter,
            text_encoder: TextEncoder::load(&device, &pipeline.text_encoder, &states)?,
            denoiser,
            vae,
            kept: Mutex::default(),
            label: tensor_device::label(&device),
            device,
        })
    }

    pub fn device(&self) -> &str {
        &self.label
    }

    pub fn family(&self) -> &'static str {
        match self.family {
            Family::Flux2 => "flux2-klein",
            Family::ZImage => "z-image",
        }
    }

    pub fn stats(&self) -> Stats {
        self.device.stats()
    }

    /// Checks all of a request, and does none of its work.
    pub fn settings(&self, request: &ImageRequest) -> Result<Settings> {
        let settings = request.settings(self.family, self.distilled)?;
        request.check_noise(settings.size, self.vae.latent_dims(settings.size.height_and_width()))?;
        self.prompts(request, &settings)?;
        if !self.vae.can_encode() && (request.init.is_some() || !request.references.is_empty()) {
            return Err(Error::Invalid(
                "this VAE has no encoder, so it cannot read a picture; name a whole one with --vae".into(),
            ));
        }
        if self.caches_references && (self.refers_to_init(request) || !request.references.is_empty()) {
            return Err(Error::Invalid(
                "Flux.2 klein KV reads reference pictures in a way of its own, which is not supported; edit and \
                 inpaint with another klein"
                    .into(),
            ));
        }
        self.check_room(self.tokens(request, &settings), &settings)?;
        Ok(settings)
    }

    /// The tokens of the prompt, and with guidance those of the negative one.
    pub(super) fn prompts(&self, request: &ImageRequest, settings: &Settings) -> Result<Vec<Vec<u32>>> {
        let negative = settings
            .guidance
            .map(|_| ("the negative prompt", request.negative_prompt.as_deref().unwrap_or("")));
        let both = [("the prompt", &*request.prompt)].into_iter().chain(negative);
        both.map(|(what, prompt)| self.prompter.tokens(what, prompt)).collect()
    }

    /// Flux.2 inpaints with the picture as its first reference.
    pub(super) fn refers_to_init(&self, request: &ImageRequest) -> bool {
        self.family == Family::Flux2 && request.mask.is_some()
    }

    /// In the transformer's sequence, at the most.
    pub(super) fn tokens(&self, request: &ImageRequest, settings: &Settings) -> usize {
        let own = std::iter::repeat_n(
            settings.size.height_and_width(),
            1 + usize::from(self.refers_to_init(request)),
        );
        let sizes = own.chain(request.references.iter().map(natural_size));
        MAX_TOKENS + sizes.map(|[height, width]| height * width / (GRAIN * GRAIN)).sum::<usize>()
    }

    fn check_room(&self, tokens: usize, settings: &Settings) -> Result<()> {
        let info = self.device.info();
        for (needs, has, what) in [
            (self.extent.least_bytes(tokens), info.memory_limit, "memory"),
            (self.extent.stream_bytes(tokens) / 8 * 9, info.largest_tensor, "one buffer"),
        ] {
            if let Some(has) = has.filter(|&has| has < needs) {
                return Err(Error::Device(DeviceError::OutOfMemory(format!(
                    "a picture of {} needs {} in {what}, but {} has {}; use a smaller size, fewer references, a \
                     higher --gpu-memory or --device cpu",
                    settings.size,
                    Bytes(needs),
                    info.name,
                    Bytes(has)
                ))));
            }
        }
        Ok(())
    }
}
