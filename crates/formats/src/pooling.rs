//! How an embedding model makes one vector of its tokens' states.

use std::path::Path;

use serde::Deserialize;

use crate::gguf::Metadata;
use crate::safetensors::stays_inside;
use crate::settings::unsupported;
use crate::{CONFIG, Error, Fields, JsonFile, Result};

/// sentence-transformers' list of the stages that a text goes through.
const MODULES: &str = "modules.json";
const USUAL_FOLDER: &str = "1_Pooling";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    LastToken,
    Mean,
    /// Only on request: files that state it are an encoder's, whose first token sees the whole text.
    FirstToken,
}

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    path: Option<String>,
}

impl Pooling {
    pub(crate) fn from_folder(folder: &Path) -> Result<Option<Self>> {
        let Some(stage) = pooling_folder(folder)? else { return Ok(None) };
        let path = folder.join(stage).join(CONFIG);
        let missing = || Error::missing(&path, "it says how the model pools its tokens");
        let config = JsonFile::find(&path)?.ok_or_else(missing)?;
        match &modes(config.fields()?)?[..] {
            ["lasttoken"] => Ok(Some(Self::LastToken)),
            ["mean" | "mean_tokens"] => Ok(Some(Self::Mean)),
            [] => Err(Error::damaged(&config.name, "it names no pooling")),
            modes => Err(other_pooling(&config.name, &modes.join(" and "))),
        }
    }

    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Option<Self>> {
        let architecture: &str = metadata.require("general.architecture")?;
        let refuse = |name: &str| Err(other_pooling(metadata.file(), name));
        match metadata.get::<i64>(&format!("{architecture}.pooling_type"))? {
            // "Unspecified", in either signedness, and "none".
            None | Some(-1 | 0xffff_ffff | 0) => Ok(None),
            Some(1) => Ok(Some(Self::Mean)),
            Some(2) => refuse("cls"),
            Some(3) => Ok(Some(Self::LastToken)),
            Some(4) => refuse("rank"),
            Some(other) => refuse(&format!("type {other}")),
        }
    }
}

/// Where the pooling's settings are, within `folder`.
fn pooling_folder(folder: &Path) -> Result<Option<String>> {
    let Some(JsonFile { name: file, value }) = JsonFile::find(&folder.join(MODULES))? else {
        return Ok(folder.join(USUAL_FOLDER).exists().then(|| USUAL_FOLDER.into()));
    };
    let modules: Vec<Module> = serde_json::from_value(value).map_err(|error| Error::damaged(&file, error))?;
    let mut found = None;
    for Module { class, path } in modules {
        let path = path.unwrap_or_default();
        match class.rsplit('.').next() {
            // Every embedding is normalised, whether or not the model asks.
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") if stays_inside(&path) => found = Some(path),
            Some("Pooling") => {
                return Err(Error::damaged(&file, format!("{path:?} is not a folder within the model's")));
            }
            _ => {
                let instead = "that only pools and normalises";
                return Err(unsupported(&file, format!("the module {class}"), instead));
            }
        }
    }
    Ok(found)
}

/// Newer files name the pooling, and older ones have a flag for each kind.
fn modes<'a>(config: Fields<'a>) -> Result<Vec<&'a str>> {
    if config.value("pooling_mode").is_some() {
        return config.list("pooling_mode", "a text");
    }
    let mut modes = Vec::new();
    for (key, mode) in config.keys().filter_map(|key| Some((key, key.strip_prefix("pooling_mode_")?))) {
        modes.extend(config.flag(key)?.then_some(mode));
    }
    Ok(modes)
}

fn other_pooling(file: &str, pooling: &str) -> Error {
    unsupported(file, format!("{pooling} pooling"), "with last-token or mean pooling")
}
