//! What is kept on disk about a device, a driver and a model's shapes.

use std::fs;
use std::path::{Path, PathBuf};

use pewter_gpu::{CACHE_FILES, Gpu};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A JSON file. One that cannot be read only costs finding out again.
pub(crate) struct Kept {
    path: PathBuf,
}

impl Kept {
    /// The name of `folder` is its format's version, and `identity` stands for the graph's kernels.
    pub fn new(cache: &Path, folder: &str, gpu: &Gpu, identity: u64) -> Self {
        Self { path: cache.join(folder).join(format!("{:016x}-{identity:016x}.json", gpu.fingerprint())) }
    }

    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&fs::read(&self.path).ok()?).ok()
    }

    /// A failure is the start of a sentence.
    pub fn write(&self, value: &impl Serialize) -> Result<(), String> {
        let write = || CACHE_FILES.replace(&self.path, &serde_json::to_vec_pretty(value)?);
        write().map_err(|error| format!("cannot write {} ({error})", self.path.display()))
    }
}
