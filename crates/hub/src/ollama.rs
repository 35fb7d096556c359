//! Finds models in Ollama's store. A model's path is its manifest, `manifests/HOST/OWNER/NAME/TAG`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pewter_formats::ollama::{MANIFEST_FOLDERS, Manifest};

use crate::cache::{has_size, walk};
use crate::{Entry, Error, Result, Source};

/// The default host, under its older and its newer name, and the default owner.
const DEFAULTS: [&str; 3] = ["registry.ollama.ai", "ollama.com", "library"];

pub(crate) fn resolve(roots: &[PathBuf], name: &str) -> Result<PathBuf> {
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    let wanted = format!("ollama:{}{}", shorten(name), if has_tag { "" } else { ":latest" });
    let entries = list(roots);
    match entries.iter().find(|entry| entry.name.eq_ignore_ascii_case(&wanted)) {
        Some(entry) if entry.complete => Ok(entry.path.clone()),
        Some(entry) => Err(Error::Corrupt(format!(
            "the weights of {wanted}, which {} names, are missing or cut short; run `ollama pull {name}`",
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
    let folders = roots.iter().flat_map(|root| MANIFEST_FOLDERS.map(|folder| root.join(folder)));
    let manifests = folders.flat_map(|folder| walk(&folder));
    // Newer versions of Ollama keep a second manifest of each model for older ones.
    let mut seen = BTreeSet::new();
    let entries = manifests.filter_map(|(name, manifest)| entry(&name, &manifest));
    entries.filter(|entry| seen.insert(entry.name.to_lowercase())).collect()
}

/// `None` for what is not the manifest of weights on this machine, such as a cloud model's.
fn entry(name: &str, manifest: &Path) -> Option<Entry> {
    let files = Manifest::find(manifest).ok()??.weight_files().ok().filter(|files| !files.is_empty())?;
    let (name, tag) = name.rsplit_once('/')?;
    Some(Entry {
        name: format!("ollama:{}:{tag}", shorten(name)),
        size: files.iter().map(|(path, _)| fs::metadata(path).map_or(0, |found| found.len())).sum(),
        complete: files.iter().all(|(path, size)| has_size(path, *size)),
        source: Source::Ollama,
        path: manifest.to_owned(),
    })
}

/// Drops the default host and owner, as `ollama list` does.
fn shorten(name: &str) -> &str {
    DEFAULTS.iter().fold(name, |name, part| {
        name.strip_prefix(part).and_then(|rest| rest.strip_prefix('/')).unwrap_or(name)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{Config, Hub, ModelName};

    fn write(path: &Path, text: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Stores a blob, and returns a layer that gives it a size of 4.
    fn layer(root: &Path, kind: &str, digit: char, text: &str) -> Value {
        let digest = digit.to_string().repeat(64);
        write(&root.join(format!("blobs/sha256-{digest}")), text);
        let kind = format!("application/vnd.ollama.image.{kind}");
        json!({ "mediaType": kind, "digest": format!("sha256:{digest}"), "size": 4 })
    }

    fn listed(root: &Path) -> Vec<String> {
        let line = |entry: Entry| format!("{} {} {}", entry.name, entry.size, entry.complete);
        list(&[root.into()]).into_iter().map(line).collect()
    }

    #[test]
    fn models_are_found_by_their_names() {
        let store = tempfile::tempdir().unwrap();
        let (root, roots) = (store.path(), [store.path().to_owned()]);
        let add = |name: &str, digit: char, bytes: &str| {
            let license =
                json!({ "mediaType": "application/vnd.ollama.image.license", "digest": "sha256:1" });
            let path = root.join("manifests").join(name);
            write(&path, &json!({ "layers": [license, layer(root, "model", digit, bytes)] }).to_string());
            path
        };
        let latest = add("registry.ollama.ai/library/qwen3/latest", 'a', "GGUF");
        let users = add("registry.ollama.ai/ann/tuned/1b", 'b', "GGUF");
        let hosted = add("hf.co/org/repo/Q8_0", 'c', "GGUF");
        add("registry.ollama.ai/library/qwen3/cut", 'd', "GG");
        add("registry.ollama.ai/library/odd/digest", 'Z', "GGUF");
        write(&root.join("manifests/registry.ollama.ai/library/large/cloud"), r#"{"layers": null}"#);

        for (name, manifest) in [
            ("qwen3", &latest),
            ("library/Qwen3:latest", &latest),
            ("ann/tuned:1b", &users),
            ("hf.co/org/repo:q8_0", &hosted),
        ] {
            assert_eq!(&resolve(&roots, name).unwrap(), manifest);
        }
        for (name, cause) in [("qwen3:cut", "cut short"), ("qwen3:8b", "ollama:qwen3:latest")] {
            let message = resolve(&roots, name).unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains(&format!("ollama pull {name}")), "{message}");
        }
        let expected =
            ["hf.co/org/repo:Q8_0 4 true", "ann/tuned:1b 4 true", "qwen3:cut 2 false", "qwen3:latest 4 true"];
        assert_eq!(listed(root), expected.map(|line| format!("ollama:{line}")));

        let mut config = Config::new(root.join("cache"));
        config.ollama = roots.into();
        let (hub, name) = (Hub::new(config), ModelName::Ollama("qwen3".into()));
        assert!(hub.remove(&name).unwrap_err().to_string().contains("ollama rm qwen3"));
        assert!(hub.pull(&name, &mut ()).unwrap_err().to_string().contains("only hub models"));
        assert!(latest.exists());
    }

    #[test]
    fn the_newer_store_comes_first_and_gives_its_gguf_build() {
        let store = tempfile::tempdir().unwrap();
        let root = store.path();
        let build = |digit: char, format: &str, layers: &[Value]| {
            let stored = layer(root, "", digit, &json!({ "layers": layers }).to_string());
            json!({ "digest": stored["digest"], "format": format })
        };
        let gguf = [layer(root, "model", 'a', "GGUF"), layer(root, "projector", 'b', "GGUF")];
        let unpulled = json!({ "digest": format!("sha256:{}", "0".repeat(64)), "format": "gguf" });
        let builds = [
            unpulled,
            build('1', "safetensors", &[layer(root, "tensor", 'c', "T")]),
            build('2', "gguf", &gguf),
        ];
        let newer = root.join("manifests-v2/ollama.com/library/gemma4/e4b");
        write(&newer, &json!({ "manifests": builds }).to_string());
        let older = root.join("manifests/registry.ollama.ai/library/gemma4/e4b");
        write(&older, &json!({ "layers": gguf[..1] }).to_string());

        assert_eq!(resolve(&[root.into()], "gemma4:e4b").unwrap(), newer);
        assert_eq!(listed(root), ["ollama:gemma4:e4b 8 true"]);
    }
}
