//! Reads Ollama's store: `manifests/HOST/OWNER/NAME/TAG` names a GGUF file in `blobs`.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::cache::{has_size, walk};
use crate::listing::is_hex;
use crate::{Entry, Error, Result, Source};

const HOST: &str = "registry.ollama.ai";
const OWNER: &str = "library";
const WEIGHTS: &str = "application/vnd.ollama.image.model";

pub(crate) fn resolve(roots: &[PathBuf], name: &str) -> Result<PathBuf> {
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    let wanted = format!("ollama:{}{}", shorten(name), if has_tag { "" } else { ":latest" });
    let entries = list(roots);
    match entries.iter().find(|entry| entry.name.eq_ignore_ascii_case(&wanted)) {
        Some(entry) if entry.complete => Ok(entry.path.clone()),
        Some(entry) => Err(Error::Corrupt(format!(
            "the weights of {wanted}, {}, are missing or cut short; run `ollama pull {name}`",
            entry.path.display()
        ))),
        None => {
            let names: Vec<_> = entries.iter().map(|entry| entry.name.as_str()).collect();
            let roots: Vec<_> = roots.iter().map(|root| root.display().to_string()).collect();
            Err(Error::NotFound(format!(
                "{wanted} is not in {} (found: {}); run `ollama pull {name}`, or set OLLAMA_MODELS to Ollama's folder",
                roots.join(" or "),
                if names.is_empty() { "no models".into() } else { names.join(", ") }
            )))
        }
    }
}

pub(crate) fn list(roots: &[PathBuf]) -> Vec<Entry> {
    let in_root = |root: &PathBuf| -> Vec<Entry> {
        walk(&root.join("manifests"))
            .iter()
            .filter_map(|(name, manifest)| entry(root, name, manifest))
            .collect()
    };
    roots.iter().flat_map(in_root).collect()
}

/// `None` for what is not the manifest of a GGUF on this machine, such as a cloud model.
fn entry(root: &Path, name: &str, manifest: &Path) -> Option<Entry> {
    #[derive(Deserialize)]
    struct Manifest {
        layers: Vec<Layer>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Layer {
        media_type: String,
        digest: String,
        size: u64,
    }

    let manifest: Manifest = serde_json::from_slice(&fs::read(manifest).ok()?).ok()?;
    let layer = manifest.layers.into_iter().find(|layer| layer.media_type == WEIGHTS)?;
    let digest = layer.digest.strip_prefix("sha256:").filter(|digest| is_hex(digest, 64))?;
    let path = root.join("blobs").join(format!("sha256-{digest}"));
    let (name, tag) = name.rsplit_once('/')?;
    Some(Entry {
        name: format!("ollama:{}:{tag}", shorten(name)),
        size: fs::metadata(&path).map_or(0, |found| found.len()),
        complete: has_size(&path, layer.size),
        source: Source::Ollama,
        path,
    })
}

/// Drops the default host and owner, as `ollama list` does.
fn shorten(name: &str) -> &str {
    [HOST, OWNER].iter().fold(name, |name, part| {
        name.strip_prefix(part).and_then(|rest| rest.strip_prefix('/')).unwrap_or(name)
    })
}
