//! A diffusers folder's `model_index.json`.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::settings::expect;
use super::transformer::Family;
use super::variant::Name;
use super::{Schedule, Transformer, Variant};
use pewter_formats::{Error, Fields, Result, read_json};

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
    /// Only Flux.2 klein's index says, and that of the base model leaves it out.
    is_distilled: Option<bool>,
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
        let is_distilled = Fields::new(&name, &json)?.get("is_distilled")?;
        Ok(Some(Self { folder: path.to_owned(), family, is_distilled }))
    }

    pub fn schedule(&self, transformer: &Transformer) -> Result<Schedule> {
        if transformer.family() != self.family {
            return Err(Error::Invalid(format!(
                "the transformer in {} is not of the pipeline that its {INDEX} names; download the model again",
                self.folder.display()
            )));
        }
        let file = self.folder.join(SCHEDULER);
        Schedule::from_json(&file.display().to_string(), &read_json(&file)?)
    }

    /// What the configs say. Z-Image's have no key for it, but each of its models has its own shift. A fine-tune
    /// may keep the other's, so that counts only if the name does not speak against it.
    pub fn variant(&self, schedule: &Schedule, name: &Name) -> Option<Variant> {
        let is_turbo = name.has("turbo") && !name.has("de");
        let is_base = name.has("base") || name.has("deturbo") || name.has("turbo") && !is_turbo;
        match (self.family, schedule.shift) {
            (Family::Flux2, _) => match self.is_distilled {
                Some(true) => Some(Variant::Distilled),
                Some(false) => Some(Variant::Base),
                None => name.published(Family::Flux2).or(Some(Variant::Base)),
            },
            (Family::ZImage, Schedule::Z_IMAGE_BASE_SHIFT) if !is_turbo => Some(Variant::Base),
            (Family::ZImage, Schedule::Z_IMAGE_TURBO_SHIFT) if !is_base => Some(Variant::Distilled),
            (Family::ZImage, _) => None,
        }
    }
}

/// The family of the pipeline that an index names, or why it cannot run.
pub(super) fn family(file: &str, json: &Value) -> Result<Family> {
    let index = Fields::new(file, json)?;
    let class: &str = index.require("_class_name")?;
    let known = CLASSES.iter().find(|(known, _)| *known == class);
    let family = known.map(|&(_, family)| family).ok_or_else(|| {
        let title = OTHERS.iter().find(|(other, _)| *other == class);
        let title = title.map_or(String::new(), |(_, title)| format!(" ({title})"));
        Error::Unsupported(format!(
            "{file} names the pipeline {class:?}{title}, which is not supported; use Flux.2 klein or Z-Image"
        ))
    })?;
    // diffusers builds each part from the class that is named here, whatever the part's own config says.
    let scheduler = json!(["diffusers", "FlowMatchEulerDiscreteScheduler"]);
    expect(index, &[("scheduler", scheduler), ("transformer", json!(["diffusers", family.class()]))])?;
    Ok(family)
}
