//! Tells what a file holds from the names of its tensors, since file names and GGUF metadata vary by uploader.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pewter_formats::component::{Component, holds_tensors, weight_files};
use pewter_formats::{CONFIG, JsonFile, Summary, Tensors, read_json};

use super::{FAMILIES, rrdb, supported};
use crate::{Error, Result};

/// What makes a folder one of diffusers.
pub(super) const INDEX: &str = "model_index.json";
/// What ComfyUI and stable-diffusion.cpp put before a denoiser's tensors.
pub(super) const DENOISER_PREFIX: &str = "model.diffusion_model.";

/// Models that are refused by name, each with the tensors that together give it away.
type Signs = &'static [(&'static str, &'static [&'static str])];

const OTHER_GENERATORS: Signs = &[
    ("Lumina 2", &["cap_embedder.1.weight"]),
    ("Flux.1", &["double_blocks.0.img_mod.lin.weight"]),
    ("Flux.1", &["single_transformer_blocks.0.proj_mlp.weight"]),
    ("Qwen-Image", &["transformer_blocks.0.img_mod.1.weight"]),
    ("Stable Diffusion 3", &["joint_blocks.0.x_block.attn.qkv.weight"]),
    ("Stable Diffusion", &["input_blocks.0.0.weight"]),
];

const OTHER_UPSCALERS: Signs = &[
    ("ESRGAN+", &["model.1.sub.0.RDB1.conv1x1.weight"]),
    ("SRVGGNetCompact", &["body.0.weight", "body.1.weight", "body.2.weight"]),
    ("SwinIR or one of its kin", &["conv_first.weight", "conv_after_body.weight"]),
];

const EMBEDDING_TABLES: [&str; 4] = [
    "token_embd.weight",
    "embed_tokens.weight",
    "model.embed_tokens.weight",
    "model.language_model.embed_tokens.weight",
];

/// What a model does with images.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Generator,
    Upscaler,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    /// With its place in [`FAMILIES`].
    Denoiser(usize),
    OtherGenerator(&'static str),
    Upscaler,
    OtherUpscaler(&'static str),
    Vae,
    /// A language model, which may serve as a text encoder.
    Decoder,
    Unknown,
}

impl Content {
    pub fn of(tensors: &Tensors) -> Self {
        let names = BTreeSet::from_iter(tensors.names().map(|name| {
            let mut prefixes = rrdb::PREFIXES.into_iter().chain([DENOISER_PREFIX]);
            prefixes.find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
        }));
        let has = |sign: &&str| names.contains(sign);
        let find = |signs: Signs| signs.iter().find(|(_, all)| all.iter().all(has)).map(|&(name, _)| name);
        for (index, family) in FAMILIES.iter().enumerate() {
            if let Some(name) = find(family.lookalikes) {
                return Self::OtherGenerator(name);
            } else if family.signs.iter().any(has) {
                return Self::Denoiser(index);
            }
        }
        let has_vae_norm = has(&"decoder.conv_norm_out.weight") || has(&"decoder.norm_out.weight");
        match (find(OTHER_GENERATORS), find(OTHER_UPSCALERS)) {
            (Some(name), _) => Self::OtherGenerator(name),
            (_, Some(name)) => Self::OtherUpscaler(name),
            _ if rrdb::SIGNS.iter().any(has) => Self::Upscaler,
            _ if has(&"decoder.conv_in.weight") && has_vae_norm => Self::Vae,
            _ if EMBEDDING_TABLES.iter().any(has) => Self::Decoder,
            _ => Self::Unknown,
        }
    }

    pub fn kind(self) -> Option<Kind> {
        match self {
            Self::Denoiser(_) | Self::OtherGenerator(_) => Some(Kind::Generator),
            Self::Upscaler | Self::OtherUpscaler(_) => Some(Kind::Upscaler),
            Self::Vae | Self::Decoder | Self::Unknown => None,
        }
    }

    /// Why `file`, which holds this, is no model of the kind `wanted` that can run.
    pub(super) fn refusal(self, file: &str, wanted: Kind) -> Error {
        let instead = match wanted {
            Kind::Generator => &supported(),
            Kind::Upscaler => "Real-ESRGAN (RRDBNet), such as RealESRGAN_x4plus",
        };
        match (self, self.kind()) {
            (_, Some(kind)) if kind != wanted => kind.misused(file.as_ref()),
            (Self::OtherGenerator(name) | Self::OtherUpscaler(name), _) => {
                Error::Unsupported(format!("{file} is {name}, which is not supported; use {instead}"))
            }
            (Self::Decoder, _) => Error::Invalid(format!(
                "{file} is a language model; run it with `pewter generate` or `pewter chat`, or name a model \
                 of {instead}"
            )),
            (Self::Vae, _) => Error::Invalid(format!(
                "{file} is only a VAE, which `pewter image` takes with --vae; name a model of {instead}"
            )),
            _ => Error::Unsupported(format!("{file} holds no model of {instead}; name one")),
        }
    }
}

impl Kind {
    /// The error for a model of this kind where another is needed.
    pub(crate) fn misused(self, path: &Path) -> Error {
        let (work, command) = match self {
            Self::Generator => ("makes", "image"),
            Self::Upscaler => ("enlarges", "upscale"),
        };
        let path = path.display();
        Error::Invalid(format!("{path} is a model that {work} images; run it with `pewter {command}`"))
    }
}

/// What the model at `path` does with images, supported or not, from headers alone. `None` for models of
/// language and speech.
pub fn kind_of(path: &Path) -> Result<Option<Kind>> {
    if !path.metadata().map_err(Error::io(path))?.is_dir() {
        let files = holds_tensors(path).then(|| Component::open(path)).transpose()?;
        return Ok(files.and_then(|files| Content::of(&files.tensors).kind()));
    }
    if path.join(INDEX).exists() {
        return Ok(Some(Kind::Generator));
    }
    if Component::is_folder(path) && read_json(&path.join(CONFIG))?["model_type"].is_string() {
        return Ok(None);
    }
    // A damaged file is left for the reader of its own kind to report.
    let files = weight_files(path)?.into_iter().filter_map(|file| Component::open(&file).ok());
    let contents = Vec::from_iter(files.map(|file| Content::of(&file.tensors)));
    let holds = |kind: &Kind| contents.iter().any(|content| content.kind() == Some(*kind));
    let upscaler = Some(Kind::Upscaler).filter(|_| !contents.contains(&Content::Decoder));
    Ok([Kind::Generator].into_iter().chain(upscaler).find(holds))
}

/// What can be said of a model of images even if it cannot run.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outline {
    pub kind: Kind,
    /// A family's name, `rrdbnet`, or the name of one that is not supported.
    pub architecture: String,
    /// It counts the denoiser or the upscaler alone, and is empty for a diffusers folder that has no transformer.
    pub summary: Summary,
}

impl Outline {
    /// `None` for models of language and speech.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        let Some(kind) = kind_of(path)? else { return Ok(None) };
        let index = path.join(INDEX);
        let has_files = !index.exists() || path.join("transformer").exists();
        let files = has_files.then(|| only_model(path, kind)).transpose()?;
        let content = files.as_ref().map_or(Content::Unknown, |files| Content::of(&files.tensors));
        let architecture = match content {
            Content::Denoiser(index) => FAMILIES[index].name.into(),
            Content::Upscaler => "rrdbnet".into(),
            Content::OtherGenerator(name) | Content::OtherUpscaler(name) => name.into(),
            Content::Vae | Content::Decoder | Content::Unknown => {
                JsonFile::read(&index)?.fields()?.require("_class_name")?
            }
        };
        Ok(Some(Self { kind, architecture, summary: files.map(|files| files.summary).unwrap_or_default() }))
    }
}

/// The file at `path`, or a diffusers folder's transformer. In another folder it is the file of this kind, or else one
/// that shows what the folder is.
pub(super) fn only_model(path: &Path, kind: Kind) -> Result<Component> {
    let path = &if path.join(INDEX).exists() { path.join("transformer") } else { path.to_owned() };
    if !path.is_dir() || Component::is_folder(path) {
        return Component::open(path);
    }
    let (mut found, mut failure) = (Vec::new(), None);
    for file in weight_files(path)? {
        match Component::open(&file) {
            Ok(files) => found.push(files),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    let rank = |files: &Component| match Content::of(&files.tensors) {
        content @ (Content::Denoiser(_) | Content::Upscaler) if content.kind() == Some(kind) => 0,
        content if content.kind() == Some(kind) => 1,
        content if content.kind().is_some() => 2,
        _ => 3,
    };
    found.sort_by_key(rank);
    let usable = Vec::from_iter(found.iter().filter(|files| rank(files) == 0).map(|files| &files.path));
    match (usable.len(), failure) {
        (2.., _) => Err(Error::Invalid(format!(
            "{} holds several models; name one of them: {}",
            path.display(),
            listed(usable.into_iter())
        ))),
        (0, Some(failure)) => Err(failure),
        _ if found.is_empty() => Err(Content::Unknown.refusal(&path.display().to_string(), kind)),
        _ => Ok(found.swap_remove(0)),
    }
}

pub(super) fn listed<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> String {
    Vec::from_iter(paths.map(|path| path.display().to_string())).join(", ")
}
