//! From a model's name to its files, and the models that are on disk.

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::path::PathBuf;

use pewter_formats::gguf::{Header, Prefix};
use pewter_formats::{ADAPTER_FILES, CONFIG, parse_json};
use pewter_hub::{Config, FileHead, Hub, ModelName, Observer, Preview, Refusal};
pub use pewter_hub::{Entry, Parts, Progress, Removal};
use pewter_models::image::preflight;
use pewter_models::{ModelKind, registry};
use pewter_text::Tokenizer;

use crate::Result;

/// Hears how far a download has come. A break cancels it.
pub type Watch<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

/// The model's folder or file. One that is not on disk is downloaded if it can run, and if `download` allows.
pub fn resolve_with(name: &OsStr, parts: Parts, download: bool, progress: Watch) -> Result<PathBuf> {
    let mut config = Config::from_env();
    config.download = download;
    let preflight = &mut Preflight { parts, wanted: None, progress };
    Ok(Hub::new(config).resolve(&ModelName::parse(name)?, parts, preflight)?)
}

/// The same for a whole model, which is not downloaded if it is of another kind.
pub fn resolve_for(name: &OsStr, kind: ModelKind, progress: Watch) -> Result<PathBuf> {
    let (name, parts) = (ModelName::parse(name)?, Parts::All);
    Ok(hub().resolve(&name, parts, &mut Preflight { parts, wanted: Some((&name, kind)), progress })?)
}

/// Downloads the newest revision of a model that can run.
pub fn pull(name: &OsStr, progress: Watch) -> Result<PathBuf> {
    Ok(hub().pull(&ModelName::parse(name)?, &mut Preflight { parts: Parts::All, wanted: None, progress })?)
}

/// Deletes what Pewter downloaded of a model.
pub fn remove(name: &OsStr) -> Result<Removal> {
    Ok(hub().remove(&ModelName::parse(name)?)?)
}

pub fn list() -> Vec<Entry> {
    hub().list()
}

fn hub() -> Hub {
    Hub::new(Config::from_env())
}

/// Refuses to download weights that could not run.
struct Preflight<'a> {
    parts: Parts,
    wanted: Option<(&'a ModelName, ModelKind)>,
    progress: Watch<'a>,
}

impl Observer for Preflight<'_> {
    fn check(&mut self, preview: Preview<'_>) -> Result<(), Refusal> {
        // A tokenizer is of use whatever the architecture.
        if self.parts == Parts::NoWeights {
            return Ok(());
        }
        let kinds = kinds_of(preview, self.parts)?;
        let Some((name, _)) = self.wanted.filter(|(_, kind)| !kinds.contains(kind)) else { return Ok(()) };
        let (what, commands) = match kinds {
            [ModelKind::Text] => ("a language model", "`pewter generate` or `pewter chat`"),
            [ModelKind::Speech] => ("a Whisper model", "`pewter transcribe`"),
            [ModelKind::Generator] => ("a model that makes images", "`pewter image`"),
            _ => ("a model of images, or a part of one", "`pewter image` or `pewter upscale`"),
        };
        Err(format!("{name} is {what}, so it was not downloaded; run it with {commands}").into())
    }

    fn progress(&mut self, progress: Progress<'_>) -> ControlFlow<()> {
        (self.progress)(progress)
    }
}

/// What a model may be for, or why it cannot run.
fn kinds_of(preview: Preview, parts: Parts) -> Result<&'static [ModelKind], Refusal> {
    Ok(match preview {
        Preview::Folder { config, files, weights } => {
            if let Some(name) = ADAPTER_FILES.iter().find(|name| files.contains(name)) {
                let refusal = format!("the model holds a LoRA adapter ({name}), which is not supported");
                return Err(format!("{refusal}; use a model that has it merged in").into());
            }
            match registry::identify_config(CONFIG, &parse_json(CONFIG, config)?)? {
                Some(kinds) => kinds,
                // An upscaler's config, if it has one, follows no convention.
                None => check_by_tensors(weights).map(|()| ModelKind::IMAGES)?,
            }
        }
        Preview::Gguf(head) => {
            let header = remote_header(head)?;
            let kinds = registry::identify_gguf(&header)?;
            if kinds == [ModelKind::Text] {
                Tokenizer::check_gguf(&header.metadata)?;
            }
            kinds
        }
        Preview::Safetensors(head) => check_by_tensors(head).map(|()| ModelKind::IMAGES)?,
        Preview::Pickle(mut head) => {
            let name = head.name().to_owned();
            preflight::pickle(&name, head.leading(preflight::PICKLE_BYTES)?).map(|()| ModelKind::IMAGES)?
        }
        Preview::Diffusers { configs } => {
            preflight::folder(configs, parts == Parts::All).map(|()| &[ModelKind::Generator])?
        }
    })
}

fn check_by_tensors(mut head: FileHead) -> Result<(), Refusal> {
    let (name, size) = (head.name().to_owned(), head.size());
    let len = preflight::safetensors_header_len(&name, head.leading(size_of::<u64>())?, size)?;
    Ok(preflight::safetensors(&name, head.leading(len)?, size)?)
}

fn remote_header(mut head: FileHead) -> Result<Header, Refusal> {
    let (name, size) = (head.name().to_owned(), head.size());
    let mut len = 1 << 20;
    loop {
        match Header::parse_prefix(&name, head.leading(len)?, size)? {
            Prefix::Complete(header) => return Ok(header),
            Prefix::NeedMore { .. } => len = len.saturating_mul(2),
        }
    }
}
