//! The towers that a model's files have. Only their settings are read here.

use std::path::Path;
use std::sync::Arc;

use pewter_formats::Checkpoint;
use pewter_models::TextGraph;
use pewter_models::tower::{Modality, Tower, TowerSource};

use crate::{Error, MediaKind, Result};

/// A tower, or why there is none. That matters only once something is attached.
type Found = Result<Box<dyn Tower>, String>;

pub(crate) struct Towers {
    /// In the order of [`MediaKind::ALL`].
    found: [Found; 2],
    /// Of a row.
    pub width: usize,
    /// As [`pewter_models::MediaInputs::two_way`].
    pub two_way: bool,
}

impl Towers {
    /// A fault in an `mmproj` file that the user has named is an error at once.
    pub fn find(model: &Arc<Checkpoint>, mmproj: Option<&Path>, text: &TextGraph) -> Result<Self> {
        let (width, inputs) = (text.config.width, text.media_embeddings);
        let files = match mmproj {
            Some(path) => Ok(Some(TowerSource::in_mmproj(path, model, width)?)),
            None => TowerSource::find(model, width),
        };
        let find = |kind: MediaKind| -> Result<Found> {
            let none = |remedy: &str| Err(format!("this model takes no {}; {remedy}", kind.plural()));
            let broken =
                |cause: &dyn std::fmt::Display| Err(format!("cannot take {}: {cause}", kind.plural()));
            let tower = match (&files, kind) {
                (Ok(Some(files)), MediaKind::Picture) => files.open(Modality::Vision),
                (Ok(Some(files)), MediaKind::Sound) => files.open(Modality::Audio),
                (Ok(None), _) => {
                    return Ok(none("if it has an mmproj file, put that beside it or name it with --mmproj"));
                }
                (Err(error), _) => return Ok(broken(error)),
            };
            Ok(match tower {
                Ok(Some(tower)) => Ok(tower),
                Ok(None) => {
                    none("its files have no tower for them, so use a model that has one, such as Gemma 4")
                }
                Err(error) if mmproj.is_some() => return Err(error.into()),
                Err(error) => broken(&error),
            })
        };
        let (width, two_way) = inputs.map_or((width, false), |inputs| (inputs.width, inputs.two_way));
        Ok(Self { found: [find(MediaKind::Picture)?, find(MediaKind::Sound)?], width, two_way })
    }

    pub fn get(&self, kind: MediaKind) -> Result<&dyn Tower> {
        self.found[kind as usize].as_deref().map_err(|problem| Error::Invalid(problem.clone()))
    }

    pub fn all(&self) -> impl Iterator<Item = &dyn Tower> {
        self.found.iter().filter_map(|found| found.as_deref().ok())
    }
}
