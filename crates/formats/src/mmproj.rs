//! Finds a GGUF model's mmproj file. Every fine-tune of a model has towers of the same shapes, so fitting is not
//! enough: the file must be shown to be this model's.

use std::path::{Path, PathBuf};

use crate::checkpoint::file_names;
use crate::gguf::{Gguf, Metadata, SplitName};
use crate::{Error, Result, names_type};

/// The width of the language model that an mmproj file is for, or `None` for any other GGUF.
pub fn projected_width(metadata: &Metadata) -> Result<Option<usize>> {
    Ok(metadata.get("clip.vision.projection_dim")?.or(metadata.get("clip.audio.projection_dim")?))
}

/// The kind of an mmproj file's tower for `modality`, which is `vision` or `audio`, if it has one.
pub fn projector<'a>(metadata: &'a Metadata, modality: &str) -> Result<Option<&'a str>> {
    if metadata.get(&format!("clip.has_{modality}_encoder"))? != Some(true) {
        return Ok(None);
    }
    Ok(metadata.get(&format!("clip.{modality}.projector_type"))?.or(metadata.get("clip.projector_type")?))
}

/// The file of the `gguf` at `model`, whose vision tower is of one of these `kinds`. It is in the model's folder or,
/// as repositories keep each large type in a folder, in the one above. Copies of one tower in several types count as
/// one, and the largest is taken.
pub fn find(model: &Path, gguf: &Gguf, kinds: &[&str], width: usize) -> Result<Option<PathBuf>> {
    let path = std::path::absolute(model).map_err(Error::io(model))?;
    let mut others = Vec::new();
    let folders = path.ancestors().skip(1).enumerate();
    for (level, folder) in folders.take_while(|&(level, folder)| level < 2 || is_in_repository(folder)) {
        let is_above = level > 0;
        let fitting = match fitting(folder, kinds, width) {
            Err(_) if is_above => break,
            fitting => fitting?,
        };
        let (mut own, strangers): (Vec<_>, Vec<_>) =
            fitting.into_iter().partition(|(other, file)| is_same_model((&path, gguf), (other, file)));
        // A publisher who puts one set of towers into a model's repository has said whose they are.
        let is_one_set = strangers.iter().all(|(_, file)| title(file) == title(&strangers[0].1));
        if own.is_empty() && is_one_set && is_in_repository(folder) {
            own = strangers;
        } else if !is_above {
            others = strangers;
        }
        let bytes = |file: &Gguf| file.tensors.entries().map(|tensor| tensor.bytes).sum::<u64>();
        if let Some((found, _)) = own.into_iter().max_by_key(|(_, file)| bytes(file)) {
            return Ok(Some(found));
        }
    }
    if others.is_empty() {
        return Ok(None);
    }
    let named = |path: &Path, file: &Gguf| match title(file) {
        Some(title) => format!("{} ({title:?})", path.display()),
        None => path.display().to_string(),
    };
    Err(Error::Invalid(format!(
        "{} may be for another model than {}; if one is this model's, name it with --mmproj",
        Vec::from_iter(others.iter().map(|(path, file)| named(path, file))).join(" and "),
        named(model, gguf)
    )))
}

fn fitting(folder: &Path, kinds: &[&str], width: usize) -> Result<Vec<(PathBuf, Gguf)>> {
    let mut fitting = Vec::new();
    for name in file_names(folder)? {
        let lower = name.to_lowercase();
        if !lower.contains("mmproj") || !lower.ends_with(".gguf") {
            continue;
        }
        let path = folder.join(name);
        let file = Gguf::open(&path)?;
        if projected_width(file.metadata())? == Some(width)
            && projector(file.metadata(), "vision")?.is_some_and(|kind| kinds.contains(&kind))
        {
            fitting.push((path, file));
        }
    }
    Ok(fitting)
}

/// Whether `folder` is part of a snapshot in the Hugging Face cache.
fn is_in_repository(folder: &Path) -> bool {
    let is_repository = |folder: &Path| {
        folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"))
    };
    folder.ancestors().skip(1).any(|at| at.ends_with("snapshots") && at.parent().is_some_and(is_repository))
}

/// The name that the converter gave a model and its towers.
fn title(file: &Gguf) -> Option<&str> {
    file.metadata().get("general.name").ok().flatten()
}

/// The files' names decide only where the converter gave none, as in ggml-org's Gemma 4.
fn is_same_model(model: (&Path, &Gguf), towers: (&Path, &Gguf)) -> bool {
    let file_name = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        model_name(SplitName::parse(&name).map_or(&name, |split| split.stem))
    };
    match title(model.1).zip(title(towers.1)) {
        Some((own, other)) => model_name(own) == model_name(other),
        None => file_name(model.0) == file_name(towers.0),
    }
}

/// The letters and digits of a name, without the words for the file's kind and its type, such as `UD-Q4_K_XL`.
fn model_name(name: &str) -> String {
    let (mut kept, mut in_type) = (String::new(), false);
    for word in name.to_lowercase().split(|c: char| !c.is_alphanumeric()) {
        in_type = names_type(word)
            || (in_type && ["0", "1", "k", "s", "m", "l", "xs", "xxs", "xl", "nl"].contains(&word));
        if !in_type && !["mmproj", "gguf", "ud", "i1"].contains(&word) {
            kept.push_str(word);
        }
    }
    kept
}
