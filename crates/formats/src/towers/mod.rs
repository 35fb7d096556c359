//! The files of the networks that take pictures and sound: a model's own folder, or an mmproj file.

mod audio;
mod beside;
mod vision;
mod vision_weights;

use std::path::Path;
use std::sync::Arc;

pub use audio::AudioConfig;
use serde_json::Value;
pub use vision::{VisionConfig, VisionFamily};

use crate::gguf::{Gguf, Metadata};
use crate::{Checkpoint, Error, Fields, Result, Weights, read_json};

const PROCESSOR: &str = "processor_config.json";
const PREPROCESSOR: &str = "preprocessor_config.json";
/// No size or count of a real tower comes near this, and with it no product of a few can overflow.
const LARGEST: usize = 1 << 16;

/// How names start in a published model, and in an mmproj file.
type Starts = [(&'static str, &'static str)];

/// A tower names its tensors as the published model does, without the leading `model.`.
#[derive(Debug, Clone)]
pub struct TowerFiles(Arc<Checkpoint>);

impl TowerFiles {
    /// The mmproj file at `path`, which must be for a language model of `width`.
    pub fn open_mmproj(path: &Path, width: usize) -> Result<Self> {
        let files = Self(Checkpoint::open(path)?.into());
        let name = path.display();
        match files.metadata().map(beside::projected_width).transpose()?.flatten() {
            Some(projected) if projected == width => Ok(files),
            Some(projected) => Err(Error::Invalid(format!(
                "{name} is for a model of width {projected}, and this one has {width}; use the mmproj file that \
                 came with the model"
            ))),
            None => Err(Error::Invalid(format!(
                "{name} is not an mmproj file; name the GGUF file that holds the model's towers"
            ))),
        }
    }

    /// A folder's own towers, or the mmproj file that lies beside a GGUF model of `width`.
    pub fn find(model: &Arc<Checkpoint>, width: usize) -> Result<Option<Self>> {
        if model.gguf().is_none() {
            return Ok(Some(Self(model.clone())));
        }
        let found = beside::mmproj(model, width)?;
        found.map(|path| Self::open_mmproj(&path, width)).transpose()
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.0
    }

    /// That of an mmproj file. `None` for a folder.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.0.gguf().map(Gguf::metadata)
    }

    /// Whether a folder has tensors under `root`, such as `audio_tower`. A converter for text alone drops
    /// them and keeps their config.
    pub fn holds(&self, root: &str) -> bool {
        let start = self.folder_naming()(&format!("{root}."));
        self.0.tensors().entries().any(|entry| entry.name.starts_with(&start))
    }

    /// The root scope. `in_mmproj` gives the name that a tensor has in an mmproj file.
    pub fn weights(&self, in_mmproj: fn(&str) -> String) -> Weights<'_> {
        let rename = if self.metadata().is_some() { in_mmproj } else { self.folder_naming() };
        self.0.weights_as_named().renamed(rename)
    }

    /// The settings of a part of the processor, such as `image_processor`, after the name of their file. For an
    /// mmproj file, which records few of them, they are looked for beside it.
    pub fn processor(&self, part: &str) -> Result<Option<(String, Value)>> {
        let read = |name: &str| {
            let path = match self.metadata() {
                Some(_) => self.0.path().with_file_name(name),
                None => self.0.path().join(name),
            };
            path.exists().then(|| read_json(&path).map(|json| (path.display().to_string(), json))).transpose()
        };
        if let Some((file, json)) = read(PROCESSOR)?
            && let Some(settings) = Fields::new(&file, &json)?.value(part).cloned()
        {
            return Ok(Some((file, settings)));
        }
        read(PREPROCESSOR)
    }

    fn folder_naming(&self) -> fn(&str) -> String {
        let has = |start: &str| self.0.tensors().entries().any(|entry| entry.name.starts_with(start));
        if has("model.") {
            |name| format!("model.{name}")
        } else if has("visual.") {
            str::to_owned
        } else {
            // As MLX's converter names them.
            |name| name.strip_prefix("visual.").map_or(name.into(), |rest| format!("vision_tower.{rest}"))
        }
    }
}

fn are_sane(sizes: &[usize]) -> bool {
    sizes.iter().all(|size| (1..=LARGEST).contains(size))
}

fn is_positive(number: f32) -> bool {
    number.is_normal() && number > 0.0
}

/// A tensor's name in an mmproj file, where the layers that are published under one of `lists` are `TOWER.blk`.
fn mmproj_name(name: &str, tower: &str, lists: &[&str], in_layer: &Starts, outside: &Starts) -> String {
    let translate = |table: &Starts, name: &str| {
        table.iter().find_map(|(published, short)| Some(format!("{short}{}", name.strip_prefix(published)?)))
    };
    let translated = match lists.iter().find_map(|list| name.strip_prefix(list)?.split_once('.')) {
        Some((layer, rest)) => translate(in_layer, &rest.replace(".linear.", "."))
            .map(|rest| format!("{tower}.blk.{layer}.{rest}")),
        None => translate(outside, name),
    };
    translated.unwrap_or_else(|| name.into())
}
