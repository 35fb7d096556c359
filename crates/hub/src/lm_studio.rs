//! Where LM Studio keeps its models.

use std::fs;
use std::path::{Path, PathBuf};

/// Its home folder may have been moved, and so may the models, in its settings.
pub(crate) fn folders(home: &Path) -> Vec<PathBuf> {
    let read =
        |file: PathBuf| Some(fs::read_to_string(file).ok()?.trim_start_matches('\u{feff}').trim().to_owned());
    let moved = read(home.join(".lmstudio-home-pointer")).map(PathBuf::from);
    let mut folders: Vec<PathBuf> = Vec::new();
    for root in moved.into_iter().chain([home.join(".lmstudio"), home.join(".cache/lm-studio")]) {
        let chosen = read(root.join("settings.json")).and_then(|text| {
            let settings: serde_json::Value = serde_json::from_str(&text).ok()?;
            settings["downloadsFolder"].as_str().map(PathBuf::from)
        });
        for folder in chosen.into_iter().chain([root.join("models")]) {
            let Ok(real) = folder.canonicalize() else { continue };
            if folder.is_absolute()
                && !folders.iter().any(|known| known.canonicalize().is_ok_and(|known| known == real))
            {
                folders.push(folder);
            }
        }
    }
    folders
}
