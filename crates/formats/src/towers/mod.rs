//! The files of the networks that take pictures and sound: a model's own folder or GGUF file, or an mmproj file.

mod audio;
mod beside;
mod ollama;
mod vision;
mod vision_weights;

use std::path::Path;
use std::sync::Arc;

pub use audio::AudioConfig;
use serde_json::Value;
pub use vision::{VisionConfig, VisionFamily};

use crate::gguf::{Gguf, Metadata};
use crate::weights::unused_tensors;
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
        let file = Checkpoint::open(path)?;
        let files = Self::inside(&file)?.unwrap_or_else(|| Self(file.into()));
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

    /// The model's own towers, those of its Ollama projector, or its mmproj file nearby. `width` is the model's.
    pub fn find(model: &Arc<Checkpoint>, width: usize) -> Result<Option<Self>> {
        let Some(gguf) = model.gguf() else { return Ok(Some(Self(model.clone()))) };
        let projectors = gguf.modelfile().map(|modelfile| &modelfile.projectors);
        let found = match (projectors.and_then(|all| all.first()), Self::inside(model)?) {
            (Some(projector), _) => Some(projector.clone()),
            (None, None) if projectors.is_none() => beside::mmproj(model, gguf, width)?,
            (None, own) => return Ok(own),
        };
        found.map(|path| Self::open_mmproj(&path, width)).transpose()
    }

    /// The towers in a language model's own GGUF file.
    fn inside(model: &Checkpoint) -> Result<Option<Self>> {
        let towers = model.gguf().map(ollama::towers).transpose()?.flatten();
        Ok(towers.map(|gguf| Self(Checkpoint::from_gguf(model.path(), gguf).into())))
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

    /// Refuses an mmproj file with a tensor of the tower `v` or `a` that is not among those of its `layers`.
    fn refuse_unknown(&self, tower: &str, layers: usize, in_layer: &Starts, outside: &Starts) -> Result<()> {
        let is_among = |table: &Starts, name: &str| table.iter().any(|(_, start)| name.starts_with(start));
        let is_unknown = |name: &&str| match Vec::from_iter(name.splitn(4, '.'))[..] {
            [own, "blk", layer, rest] if own == tower => {
                !(layer.parse().is_ok_and(|layer: usize| layer < layers) && is_among(in_layer, rest))
            }
            ["mm", "a", ..] => tower == "a" && !is_among(outside, name),
            ["mm", ..] => tower == "v" && !is_among(outside, name),
            // Ollama's converter may add a table of the bounds that each layer also has.
            ["v", "clamp_data"] => !self.0.tensors().contains("v.blk.0.attn_q.input_min"),
            [own, ..] => own == tower && !is_among(outside, name),
            [] => false,
        };
        let names = self.0.tensors().entries().map(|entry| entry.name.as_str());
        unused_tensors(&self.0.path().display().to_string(), names.filter(is_unknown))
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
