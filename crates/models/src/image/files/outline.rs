//! What can be said of a model of images even if it cannot run.

use std::path::Path;

use super::index::INDEX;
use super::transformer::Family;
use super::{Content, Kind, kind_of, search};
use pewter_formats::{Fields, Result, Summary, read_json};

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outline {
    pub kind: Kind,
    /// `flux2-klein`, `z-image`, `rrdbnet`, or the name of one that is not supported.
    pub architecture: String,
    /// Of the transformer or the upscaler alone. Empty for a diffusers folder that has no transformer.
    pub summary: Summary,
}

impl Outline {
    /// `None` for models of language and speech.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        let Some(kind) = kind_of(path)? else { return Ok(None) };
        let index = path.join(INDEX);
        let (content, summary) = match (kind, index.exists()) {
            (_, true) if !path.join("transformer").exists() => (Content::Unknown, Summary::default()),
            (Kind::Generator, _) => {
                search::transformer(path).map(|files| (Content::in_files(&files), files.summary))?
            }
            (Kind::Upscaler, _) => {
                search::only_model(path, kind).map(|files| (Content::in_files(&files), files.summary))?
            }
        };
        let architecture = match content {
            Content::Transformer(Family::Flux2) => "flux2-klein".into(),
            Content::Transformer(Family::ZImage) => "z-image".into(),
            Content::Upscaler => "rrdbnet".into(),
            Content::OtherGenerator(name) | Content::OtherUpscaler(name) => name.into(),
            Content::Vae | Content::Decoder | Content::Unknown => {
                Fields::new(&index.display().to_string(), &read_json(&index)?)?.require("_class_name")?
            }
        };
        Ok(Some(Self { kind, architecture, summary }))
    }
}
