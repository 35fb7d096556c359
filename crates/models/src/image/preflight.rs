//! Whether a model of images, or a part of one, can run, judged before its weights are at hand.

pub use pewter_formats::component::PICKLE_BYTES;
use pewter_formats::component::{Component, parse_pickle_head};
use pewter_formats::gguf::Header;
pub use pewter_formats::safetensors::header_len as safetensors_header_len;
use pewter_formats::{parse_json, safetensors};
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
        let found = configs.iter().find(|(name, _)| *name == file);
        found.map(|(name, text)| parse_json(name, text)).transpose()
    };
    let required = |file: &str| {
        json(file)?.ok_or_else(|| Error::Invalid(format!("the model lacks {file}; use another upload")))
    };
    let mut model = None;
    if is_whole {
        let family = family_of_index(INDEX, &required(INDEX)?)?;
        model = Some((family, family.read_json(TRANSFORMER, &required(TRANSFORMER)?)?));
        Schedule::from_json(SCHEDULER, &required(SCHEDULER)?)?;
    }
    if let Some(json) = json(ENCODER)? {
        let config = LanguageModel::from_json(ENCODER, &json)?;
        model.iter().try_for_each(|(family, denoiser)| {
            text_encoder::check_fit(ENCODER, &config, family, &**denoiser)
        })?;
    }
    if let Some(json) = json(VAE)? {
        let config = Vae::from_json(VAE, &json, true)?;
        model.iter().try_for_each(|(family, denoiser)| config.check_fit(VAE, family, &**denoiser))?;
    }
    Ok(())
}

/// Checks the `config.json` of a transformer or a VAE. `None` if it is not from diffusers.
pub fn config(file: &str, json: &Value) -> Option<Result<()>> {
    let class = json["_class_name"].as_str()?;
    Some(match FAMILIES.iter().find(|family| family.class == class) {
        Some(family) => family.read_json(file, json).map(drop),
        None if class.starts_with("Autoencoder") => Vae::from_json(file, json, true).map(drop),
        None => Err(Error::Unsupported(format!(
            "{file} names the class {class:?}, which is not supported; use {}",
            supported()
        ))),
    })
}

/// Checks a GGUF by its header. `None` if it holds neither a model of images nor a VAE.
pub fn gguf(header: &Header) -> Option<Result<()>> {
    let mut files = Component::from_header(header.metadata.file(), header.tensors.clone());
    let content = Content::of(&files.tensors);
    (content.kind().is_some() || content == Content::Vae).then(|| {
        files.metadata = Some(header.metadata.clone());
        check(files)
    })
}

/// Checks a safetensors file of `size` that comes without a config, by its first [`safetensors_header_len`] bytes.
pub fn safetensors(file: &str, start: &[u8], size: u64) -> Result<()> {
    check(Component::from_header(file, safetensors::parse_header(file, start, size)?))
}

/// Checks a `.pth` file by its first [`PICKLE_BYTES`].
pub fn pickle(file: &str, start: &[u8]) -> Result<()> {
    check(Component::from_header(file, parse_pickle_head(file, start)?))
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
