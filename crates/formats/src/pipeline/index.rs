//! A diffusers folder's `model_index.json`.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::transformer::Family;
use super::{Schedule, Transformer, variant};
use crate::{Error, Fields, Result, read_json};

pub(super) const INDEX: &str = "model_index.json";
pub(super) const SCHEDULER: &str = "scheduler/scheduler_config.json";

const CLASSES: [(&str, Family); 5] = [
    ("Flux2KleinPipeline", Family::Flux2),
    ("Flux2KleinInpaintPipeline", Family::Flux2),
    ("ZImagePipeline", Family::ZImage),
    ("ZImageImg2ImgPipeline", Family::ZImage),
    ("ZImageInpaintPipeline", Family::ZImage),
];

/// Pipelines whose class is easily taken for a supported one, with their usual names.
const OTHERS: [(&str, &str); 2] = [("Flux2Pipeline", "Flux.2 dev"), ("FluxPipeline", "Flux.1")];

pub(super) struct Index {
    folder: PathBuf,
    family: Family,
    /// Only Flux.2 klein's index says.
    is_distilled: bool,
}

impl Index {
    /// `None` if `path` is no diffusers folder.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let file = path.join(INDEX);
        if !file.exists() {
            return Ok(None);
        }
        let (name, json) = (file.display().to_string(), read_json(&file)?);
        let family = family(&name, &json)?;
        let is_distilled = Fields::new(&name, &json)?.get("is_distilled")?.unwrap_or(false);
        Ok(Some(Self { folder: path.to_owned(), family, is_distilled }))
    }

    /// The schedule, and whether the model is distilled.
    pub fn sampling(&self, transformer: &Transformer) -> Result<(Schedule, bool)> {
        if transformer.family() != self.family {
            return Err(Error::Invalid(format!(
                "the transformer in {} is not of the pipeline that its {INDEX} names; download the model again",
                self.folder.display()
            )));
        }
        let file = self.folder.join(SCHEDULER);
        let schedule = Schedule::from_json(&file.display().to_string(), &read_json(&file)?)?;
        let distilled = match self.family {
            Family::Flux2 => self.is_distilled,
            Family::ZImage => {
                schedule.shift != Schedule::Z_IMAGE_BASE_SHIFT && !variant::is_named_base(&self.folder)
            }
        };
        Ok((schedule, distilled))
    }
}

/// The family of the pipeline that an index names, or why it cannot run.
pub(super) fn family(file: &str, json: &Value) -> Result<Family> {
    let class: &str = Fields::new(file, json)?.require("_class_name")?;
    let known = CLASSES.iter().find(|(known, _)| *known == class);
    known.map(|&(_, family)| family).ok_or_else(|| {
        let title = OTHERS.iter().find(|(other, _)| *other == class);
        let title = title.map_or(String::new(), |(_, title)| format!(" ({title})"));
        Error::Unsupported(format!(
            "{file} names the pipeline {class:?}{title}, which is not supported; use Flux.2 klein or Z-Image"
        ))
    })
}
