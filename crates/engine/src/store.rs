//! From a model's name to its files, and the models that are on disk.

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::path::PathBuf;

use pewter_formats::gguf::{Header, Prefix};
use pewter_formats::pipeline::check;
use pewter_formats::{DecoderConfig, parse_json};
use pewter_hub::{Config, FileHead, Hub, ModelName, Observer, Preview, Refusal};
pub use pewter_hub::{Entry, Parts, Progress};
use pewter_text::Tokenizer;

use crate::Result;

const CONFIG: &str = "config.json";

/// The model's folder or file, downloaded if it is not on disk and can run.
pub fn resolve(name: &OsStr, parts: Parts, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    resolve_with(name, parts, true, &mut to_the_end(progress))
}

/// As [`resolve`], but the network is used only if `download` says so, and `progress` can cancel.
pub fn resolve_with(
    name: &OsStr,
    parts: Parts,
    download: bool,
    progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
) -> Result<PathBuf> {
    let mut config = Config::from_env();
    config.download = download;
    Ok(Hub::new(config).resolve(&ModelName::parse(name)?, parts, &mut Vetting { parts, progress })?)
}

/// Downloads the newest revision of a model that can run.
pub fn pull(name: &OsStr, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    let progress = &mut to_the_end(progress);
    Ok(hub().pull(&ModelName::parse(name)?, &mut Vetting { parts: Parts::All, progress })?)
}

/// Deletes a download and returns the bytes freed.
pub fn remove(name: &OsStr) -> Result<u64> {
    Ok(hub().remove(&ModelName::parse(name)?)?)
}

pub fn list() -> Vec<Entry> {
    hub().list()
}

fn hub() -> Hub {
    Hub::new(Config::from_env())
}

fn to_the_end(show: &mut dyn FnMut(Progress)) -> impl FnMut(Progress) -> ControlFlow<()> {
    move |progress| {
        show(progress);
        ControlFlow::Continue(())
    }
}

/// Refuses to download weights that could not run.
struct Vetting<'a> {
    parts: Parts,
    progress: &'a mut dyn FnMut(Progress) -> ControlFlow<()>,
}

impl Observer for Vetting<'_> {
    fn check(&mut self, preview: Preview<'_>) -> std::result::Result<(), Refusal> {
        match preview {
            // A tokenizer is of use whatever the architecture.
            _ if self.parts == Parts::NoWeights => {}
            Preview::Folder { config, weights, .. } => {
                let config = parse_json(CONFIG, config)?;
                match crate::speech::check_config(CONFIG, &config).or_else(|| check::config(CONFIG, &config))
                {
                    Some(verdict) => verdict?,
                    // An upscaler's config, if it has one, follows no convention.
                    None if config["model_type"].is_null() => check_by_tensors(weights)?,
                    None => DecoderConfig::from_json(CONFIG, &config).map(drop)?,
                }
            }
            Preview::Gguf(head) => {
                let header = remote_header(head)?;
                if let Some(verdict) = check::gguf(&header) {
                    return Ok(verdict?);
                }
                DecoderConfig::from_gguf_header(&header)?;
                Tokenizer::check_gguf(&header.metadata)?;
            }
            Preview::Safetensors(head) => check_by_tensors(head)?,
            Preview::Diffusers { configs } => check::folder(configs, self.parts == Parts::All)?,
        }
        Ok(())
    }

    fn progress(&mut self, progress: Progress<'_>) -> ControlFlow<()> {
        (self.progress)(progress)
    }
}

fn check_by_tensors(mut head: FileHead) -> std::result::Result<(), Refusal> {
    let (name, size) = (head.name().to_owned(), head.size());
    let len = check::safetensors_header_len(&name, head.leading(size_of::<u64>())?, size)?;
    Ok(check::safetensors(&name, head.leading(len)?, size)?)
}

fn remote_header(mut head: FileHead) -> std::result::Result<Header, Refusal> {
    let (name, size) = (head.name().to_owned(), head.size());
    let mut len = 1 << 20;
    loop {
        match Header::parse_prefix(&name, head.leading(len)?, size)? {
            Prefix::Complete(header) => return Ok(header),
            Prefix::NeedMore { .. } => len = len.saturating_mul(2),
        }
    }
}
