//! Every architecture that Pewter runs, and which of them a model's files hold.

use std::path::Path;

use pewter_formats::gguf::{Header, Metadata};
use pewter_formats::{CONFIG, Checkpoint, Fields, open_with_head, read_json};
use serde_json::Value;

use crate::audio::whisper;
use crate::image::{self, preflight};
use crate::{Architecture, Error, LanguageModel, Result};

/// Declares each file of `text/` as a module, and lists its `ARCHITECTURE`.
macro_rules! language_models {
    ($($file:ident,)*) => {
        /// One file for each architecture of language model.
        #[path = "text"]
        pub mod text {
            $(pub mod $file;)*
        }

        pub const LANGUAGE_MODELS: &[&Architecture] = &[$(&text::$file::ARCHITECTURE),*];
    };
}

language_models! {
    llama,
    mistral,
    mistral3,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
    qwen3_5,
    qwen3_5_moe,
    qwen3_next,
    qwen3_vl,
    qwen3_vl_moe,
    gemma4,
    gemma3,
    idefics3,
    gpt_oss,
    granite,
    granite_moe,
    granite_hybrid,
    phi3,
    smollm3,
    deepseek,
    glm4_moe,
    lfm2,
    lfm2_moe,
    nemotron_h,
}

/// What a model is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelKind {
    Text,
    Speech,
    /// It makes images.
    Generator,
    Upscaler,
}

impl ModelKind {
    /// What a lone part of an image model may serve for.
    pub const IMAGES: &[Self] = &[Self::Generator, Self::Upscaler];
}

/// The kind of the model at `path`, supported or not, from its config and its headers alone. What is of no other
/// kind counts as a language model, whose reader says what is wrong with it.
pub fn identify(path: &Path) -> Result<ModelKind> {
    // whisper.cpp keeps the format from before GGUF.
    let holds_speech = || match path.is_dir() {
        true => read_json(&path.join(CONFIG)).is_ok_and(|config| is_speech(&config)),
        false => open_with_head(path).is_ok_and(|(_, head)| head.starts_with(b"lmgg")),
    };
    Ok(match image::kind_of(path)? {
        Some(image::Kind::Generator) => ModelKind::Generator,
        Some(image::Kind::Upscaler) => ModelKind::Upscaler,
        None if holds_speech() => ModelKind::Speech,
        None => ModelKind::Text,
    })
}

/// What a model with this `config.json` may be for, or why it cannot run. `None` if the config does not tell.
pub fn identify_config(file: &str, config: &Value) -> Result<Option<&'static [ModelKind]>> {
    Ok(Some(if is_speech(config) {
        whisper::Config::new(Fields::new(file, config)?).map(|_| &[ModelKind::Speech])?
    } else if let Some(verdict) = preflight::config(file, config) {
        verdict.map(|()| ModelKind::IMAGES)?
    } else if config["model_type"].is_null() {
        return Ok(None);
    } else {
        LanguageModel::from_json(file, config).map(|_| &[ModelKind::Text])?
    }))
}

/// The same for the header of a GGUF.
pub fn identify_gguf(header: &Header) -> Result<&'static [ModelKind]> {
    Ok(match preflight::gguf(header) {
        Some(verdict) => verdict.map(|()| ModelKind::IMAGES)?,
        None => LanguageModel::from_gguf_header(header).map(|_| &[ModelKind::Text])?,
    })
}

/// Whether this is the `config.json` of a speech model.
pub fn is_speech(config: &Value) -> bool {
    config["model_type"] == whisper::ARCHITECTURE
}

/// Opens the files of a model of language or speech, supported or not. A model of images is refused.
pub fn open(path: &Path) -> Result<Checkpoint> {
    let opened = Checkpoint::open(path);
    let kind = match &opened {
        Ok(checkpoint) => image::Content::of(checkpoint.tensors()).kind(),
        Err(_) => image::kind_of(path).ok().flatten(),
    };
    let mut checkpoint = kind.map_or(opened, |kind| Err(kind.misused(path)))?;
    if let Ok(Architecture { exceptions, .. }) = architecture_of(&checkpoint) {
        exceptions.mlx_layout.iter().try_for_each(|layout| checkpoint.undo_mlx_layout(layout))?;
        checkpoint.rearrange(exceptions.rearrange)?;
    }
    Ok(checkpoint)
}

/// The architecture of a language model, whether or not its settings are supported.
pub fn architecture_of(checkpoint: &Checkpoint) -> Result<&'static Architecture> {
    match checkpoint.gguf() {
        Some(gguf) => by_gguf(gguf.metadata()),
        None if checkpoint.json().is_some_and(is_speech) => Err(Error::Unsupported(format!(
            "{} is a Whisper model, which only writes down speech; use `pewter transcribe`",
            checkpoint.path().display()
        ))),
        None => by_json(checkpoint.config()?),
    }
}

pub(crate) fn by_json(config: Fields) -> Result<&'static Architecture> {
    let name = config.require("model_type")?;
    let found = LANGUAGE_MODELS.iter().find(|architecture| architecture.model_types.contains(&name));
    found.copied().ok_or_else(|| unknown(config.file(), name))
}

pub(crate) fn by_gguf(metadata: &Metadata) -> Result<&'static Architecture> {
    let (file, name) = (metadata.file(), metadata.require("general.architecture")?);
    if name == "clip" {
        return Err(Error::Invalid(format!(
            "{file} holds only a model's towers; name the model's own file, and this one with --mmproj"
        )));
    }
    let named =
        LANGUAGE_MODELS.iter().copied().filter(|architecture| architecture.gguf_names.contains(&name));
    let fitting = named
        .filter(|architecture| architecture.exceptions.gguf_mark.is_none_or(|has_mark| has_mark(metadata)));
    let found = fitting.max_by_key(|architecture| architecture.exceptions.gguf_mark.is_some());
    found.ok_or_else(|| unknown(file, name))
}

fn unknown(file: &str, name: &str) -> Error {
    // Relatives have names that start alike.
    let likeness = |architecture: &Architecture| {
        let names = architecture.model_types.iter().chain(architecture.gguf_names);
        names.map(|known| known.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count()).max()
    };
    let nearest = LANGUAGE_MODELS.iter().rev().max_by_key(|architecture| likeness(architecture));
    let nearest = nearest.filter(|architecture| likeness(architecture) >= Some(4));
    let nearest = nearest.map(|architecture| format!("the nearest that runs is {}; ", architecture.name()));
    Error::Unsupported(format!(
        "{file} has the architecture {name:?}, which is not supported; {}use a model of one of {}",
        nearest.unwrap_or_default(),
        Vec::from_iter(LANGUAGE_MODELS.iter().map(|architecture| architecture.name())).join(", ")
    ))
}
