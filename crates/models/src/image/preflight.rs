//! Whether a model of images, or a part of one, can run, judged before its weights are at hand.

pub use pewter_formats::component::PICKLE_BYTES;
use pewter_formats::component::{Shapes, check_types, parse_pickle_head};
use pewter_formats::gguf::{Header, Metadata};
use pewter_formats::{TensorEntry, parse_json, safetensors};
use serde_json::Value;

use super::identify::INDEX;
use super::pipeline::{SCHEDULER, family_of_index};
use super::vae::BATCH_COUNT;
use super::{Content, FAMILIES, Kind, Rrdb, Schedule, Vae, supported, text_encoder};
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
    let content = Content::of(header.tensors.iter());
    let is_for_images = content.kind().is_some() || content == Content::Vae;
    is_for_images.then(|| tensors(header.metadata.file(), &header.tensors, Some(&header.metadata)))
}

/// How many bytes of a safetensors file of `size` [`safetensors()`] needs, from its first 8.
pub fn safetensors_header_len(file: &str, start: &[u8], size: u64) -> Result<usize> {
    safetensors::header_len(file, start, size)
}

/// Checks a safetensors file of `size` that comes without a config, by its first bytes.
pub fn safetensors(file: &str, start: &[u8], size: u64) -> Result<()> {
    tensors(file, &safetensors::parse_header(file, start, size)?, None)
}

/// Checks a `.pth` file by its first [`PICKLE_BYTES`].
pub fn pickle(file: &str, start: &[u8]) -> Result<()> {
    tensors(file, &parse_pickle_head(file, start)?, None)
}

fn tensors(file: &str, entries: &[TensorEntry], metadata: Option<&Metadata>) -> Result<()> {
    let entries = Vec::from_iter(entries.iter().filter(|entry| entry.name != BATCH_COUNT));
    let all = || entries.iter().copied();
    match Content::of(all()) {
        Content::Denoiser(index) => drop(FAMILIES[index].read_tensors(file, &entries, metadata)?),
        Content::Upscaler => Rrdb::from_tensors(file, &entries).map(drop)?,
        Content::Vae => {}
        Content::Decoder => {
            check_types(file, all())?;
            text_encoder::inferred_config(&Shapes::of(file, all()))?;
        }
        other @ Content::OtherGenerator(_) => return Err(other.refusal(file, Kind::Generator)),
        other @ Content::OtherUpscaler(_) => return Err(other.refusal(file, Kind::Upscaler)),
        Content::Unknown => {
            return Err(Error::Unsupported(format!(
                "{file} has no config.json that names its architecture, and holds no part of {} or \
                 Real-ESRGAN; use another model",
                FAMILIES.map(|family| family.title).join(", ")
            )));
        }
    }
    check_types(file, all())
}
