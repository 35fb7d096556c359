mod cache;
mod choice;
mod faults;
mod images;
mod local;
mod proxies;
mod removal;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pewter_testing::hub::MockHub;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::cache::walk;
use crate::{Config, Hub, ModelName, Parts, Result};

const REPO: &str = "acme/tiny";
const WEIGHTS: &str = "model.safetensors";
const CONFIG: &[u8] = br#"{"model_type": "llama"}"#;

/// A mock hub and an empty cache.
struct Setup {
    mock: MockHub,
    config: Config,
    home: TempDir,
}

impl Setup {
    fn new() -> Self {
        let (mock, home) = (MockHub::start(), TempDir::new().unwrap());
        let mut config = Config::new(home.path().join("caché dir"));
        config.endpoint = mock.endpoint();
        config.retry_delay = Duration::from_millis(1);
        Self { mock, config, home }
    }

    /// With a plain safetensors model published as [`REPO`].
    fn with_model() -> Self {
        let setup = Self::new();
        setup.publish_model(&weights(0));
        setup
    }

    fn publish_model(&self, weights: &[u8]) -> String {
        let files = [
            ("config.json", CONFIG),
            ("generation_config.json", b"{}"),
            ("tokenizer.json", b"[1]"),
            (WEIGHTS, weights),
        ];
        self.mock.publish(REPO, &files)
    }

    /// Publishes files that each hold their own name.
    fn publish_names(&self, names: &[&str]) -> String {
        self.mock.publish(REPO, &names.iter().map(|name| (*name, name.as_bytes())).collect::<Vec<_>>())
    }

    /// Puts files of a commit into the cache as `huggingface_hub` does, with a ref unless it was asked for by its hash.
    fn fetch_as_another_tool(&self, commit: &str, branch: Option<&str>, files: &[(&str, &[u8])]) -> PathBuf {
        let folder = self.repo_folder().join("snapshots").join(commit);
        for (name, bytes) in files {
            let checksum = String::from_iter(Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")));
            let blob = self.repo_folder().join("blobs").join(checksum);
            fs::create_dir_all(&folder).unwrap();
            if !blob.exists() {
                write(&blob, bytes);
            }
            #[cfg(unix)]
            std::os::unix::fs::symlink(&blob, folder.join(name)).unwrap();
            #[cfg(not(unix))]
            fs::rename(&blob, folder.join(name)).unwrap();
        }
        branch.iter().for_each(|branch| write(&self.repo_folder().join("refs").join(branch), commit));
        folder
    }

    /// The settings of a user whose home this is.
    fn config_from(&self, variables: &[(&str, &str)]) -> Config {
        Config::from_variables(self.home.path().into(), |name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
        })
    }

    /// Takes those settings, but for where the hub and the cache are.
    fn set_variables(&mut self, variables: &[(&str, &str)]) {
        let Config { cache, endpoint, retry_delay, .. } = self.config.clone();
        self.config = Config { cache, endpoint, retry_delay, ..self.config_from(variables) };
    }

    fn hub(&self) -> Hub {
        Hub::new(self.config.clone())
    }

    fn resolve(&self, model: &str) -> Result<PathBuf> {
        self.hub().resolve(&name(model), Parts::All, &mut ())
    }

    fn repo_folder(&self) -> PathBuf {
        self.config.cache.join("models--acme--tiny")
    }

    /// Name, size and completeness of what `list` shows.
    fn listed(&self) -> Vec<(String, u64, bool)> {
        self.hub().list().into_iter().map(|entry| (entry.name, entry.size, entry.complete)).collect()
    }

    /// The ranges asked of the storage host since the last look.
    fn storage_ranges(&self) -> Vec<String> {
        self.mock
            .take_requests()
            .into_iter()
            .filter(|request| request.is_storage)
            .filter_map(|request| request.range)
            .collect()
    }
}

fn name(text: &str) -> ModelName {
    ModelName::parse(text).unwrap()
}

fn weights(seed: u32) -> Vec<u8> {
    (0..600_000u32).map(|index| ((index + seed).wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

fn names_in(folder: &Path) -> Vec<String> {
    walk(folder).into_iter().map(|(name, _)| name).collect()
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} should mention {parts:?}");
}
