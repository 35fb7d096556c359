//! Whether a model of images, or a part of one, can run, judged before its weights are at hand.

pub use pewter_formats::component::PICKLE_BYTES;
use pewter_formats::component::{Component, parse_pickle_head};
use pewter_formats::gguf::Header;
pub use pewter_formats::safetensors::header_len as safetensors_header_len;
use pewter_formats::{Fields, JsonFile, Tensors, parse_json, safetensors};
use serde_json::Value;

use super::identify::INDEX;
use super::pipeline::{SCHEDULER, family_of_index, read_denoiser};
use super::vae::BATCH_COUNT;
use super::{Content, FAMILIES, Schedule, UpscalerFile, Vae, supported, text_encoder};
use crate::{Error, LanguageModel, Result};

const TRANSFORMER: &str = "transformer/config.json";
const ENCODER: &str = "text_encoder/config.json";
const VAE: &str = "vae/config.json";

/// Checks a diffusers folder by the names and texts of its configs. Unless it `is_whole`, only some
/// parts are wanted, and they may be of any pipeline.
pub fn folder(configs: &[(&str, String)], is_whole: bool) -> Result<()> {
    let json = |file: &str| {
        let Some((_, text)) = configs.iter().find(|(name, _)| *name == file) else { return Ok(None) };
        parse_json(file, text).map(|value| Some(JsonFile { name: file.into(), value }))
    };
    let required = |file: &str| {
        json(file)?.ok_or_else(|| Error::Invalid(format!("the model lacks {file}; use another upload")))
    };
    let mut model = None;
    if is_whole {
        let family = family_of_index(required(INDEX)?.fields()?)?;
        model = Some((family, family.read_json(required(TRANSFORMER)?.fields()?)?));
        Schedule::from_json(required(SCHEDULER)?.fields()?)?;
    }
    let encoder = json(ENCODER)?.map(|file| LanguageModel::from_json(ENCODER, &file.value)).transpose()?;
    let vae = json(VAE)?.map(|file| Vae::from_json(file.fields()?, true)).transpose()?;
    let Some((family, denoiser)) = model else { return Ok(()) };
    encoder.map_or(Ok(()), |encoder| text_encoder::check_fit(ENCODER, &encoder, family, &*denoiser))?;
    vae.map_or(Ok(()), |vae| vae.check_fit(VAE, family, &*denoiser))
}

/// Checks the `config.json` of a transformer or a VAE. `None` if it is not from diffusers.
pub fn config(file: &str, json: &Value) -> Option<Result<()>> {
    let (class, config) = (json["_class_name"].as_str()?, Fields::new(file, json).ok()?);
    Some(match FAMILIES.iter().find(|family| family.class == class) {
        Some(family) => family.read_json(config).map(drop),
        None if class.starts_with("Autoencoder") => Vae::from_json(config, true).map(drop),
        None => Err(Error::Unsupported(format!(
            "{file} names the class {class:?}, which is not supported; use {}",
            supported()
        ))),
    })
}

/// Checks a GGUF by its header. `None` if it holds neither a model of images nor a VAE.
pub fn gguf(Header { metadata, tensors }: &Header) -> Option<Result<()>> {
    let content = Content::of(&Tensors::of_header(tensors.clone()));
    let is_for_images = content.kind().is_some() || content == Content::Vae;
    is_for_images
        .then(|| check(Component::from_header(metadata.file(), tensors.clone(), Some(metadata.clone()))))
}

/// Checks a safetensors file of `size` that comes without a config, by its first [`safetensors_header_len`] bytes.
pub fn safetensors(file: &str, start: &[u8], size: u64) -> Result<()> {
    check(Component::from_header(file, safetensors::parse_header(file, start, size)?, None))
}

/// Checks a `.pth` file by its first [`PICKLE_BYTES`].
pub fn pickle(file: &str, start: &[u8]) -> Result<()> {
    check(Component::from_header(file, parse_pickle_head(file, start)?, None))
}

fn check(mut files: Component) -> Result<()> {
    files.tensors.remove(BATCH_COUNT);
    match Content::of(&files.tensors) {
        Content::Denoiser(_) | Content::OtherGenerator(_) => read_denoiser(&mut files).map(drop),
        Content::Upscaler | Content::OtherUpscaler(_) => UpscalerFile::new(files).map(drop),
        Content::Vae => files.restore(),
        Content::Decoder => files.restore().and_then(|()| text_encoder::inferred_config(&files)).map(drop),
        Content::Unknown => Err(Error::Unsupported(format!(
            "{} has no config.json that names its architecture, and holds no part of {} or Real-ESRGAN; use \
             another model",
            files.name(),
            FAMILIES.map(|family| family.title).join(", ")
        ))),
    }
}
