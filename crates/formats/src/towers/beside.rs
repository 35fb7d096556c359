//! Finds a GGUF model's mmproj file in its folder.

use std::path::PathBuf;

use crate::checkpoint::file_names;
use crate::gguf::{Gguf, Metadata};
use crate::{Checkpoint, Error, Result};

/// The architecture of a language model, and the projector of pictures that goes with it.
const PROJECTORS: [(&str, &str); 3] =
    [("qwen35", "qwen3vl_merger"), ("gemma4", "gemma4v"), ("llama", "idefics3")];

/// The width of the language model that an mmproj file is for, or `None` for any other GGUF.
pub(super) fn projected_width(metadata: &Metadata) -> Result<Option<usize>> {
    Ok(metadata.get("clip.vision.projection_dim")?.or(metadata.get("clip.audio.projection_dim")?))
}

pub(super) fn vision_projector(metadata: &Metadata) -> Result<Option<&str>> {
    if metadata.get("clip.has_vision_encoder")? != Some(true) {
        return Ok(None);
    }
    Ok(metadata.get("clip.vision.projector_type")?.or(metadata.get("clip.projector_type")?))
}

/// The one file that fits `model`. Copies of one tower in several types count as one, and the largest is taken.
pub(super) fn mmproj(model: &Checkpoint, width: usize) -> Result<Option<PathBuf>> {
    let architecture = model.architecture()?;
    let Some(&(_, projector)) = PROJECTORS.iter().find(|(known, _)| *known == architecture) else {
        return Ok(None);
    };
    let folder = model.path().parent().filter(|folder| !folder.as_os_str().is_empty());
    let folder = folder.unwrap_or(".".as_ref());
    let mut fitting = Vec::new();
    for name in file_names(folder)? {
        let lower = name.to_lowercase();
        if !lower.contains("mmproj") || !lower.ends_with(".gguf") {
            continue;
        }
        let file = Gguf::open(&folder.join(&name))?;
        if projected_width(file.metadata())? == Some(width)
            && vision_projector(file.metadata())? == Some(projector)
        {
            fitting.push((name, file));
        }
    }
    // Models of one family and size differ only in the name that the converter gave them and their towers.
    let title = |file: &Gguf| file.metadata().get::<&str>("general.name").ok().flatten().map(str::to_owned);
    let own = model.gguf().and_then(title);
    if fitting.iter().any(|(_, file)| title(file) == own) {
        fitting.retain(|(_, file)| title(file) == own);
    }
    if fitting.iter().any(|(_, file)| title(file) != title(&fitting[0].1)) {
        return Err(Error::Invalid(format!(
            "several mmproj files in {} fit the model ({}); choose one with --mmproj",
            folder.display(),
            Vec::from_iter(fitting.into_iter().map(|(name, _)| name)).join(", ")
        )));
    }
    let bytes = |file: &Gguf| file.tensors().map(|tensor| tensor.bytes).sum::<u64>();
    Ok(fitting.into_iter().max_by_key(|(_, file)| bytes(file)).map(|(name, _)| folder.join(name)))
}
