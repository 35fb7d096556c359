//! The driver's pipeline cache, kept on disk. No failure here is worth more than a debug message.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{fs, io};

use super::{checksum, read};
use crate::CACHE_FILES;
use crate::device::Reporter;

/// Starts the file's first line, which ends with the checksum of all that follows it.
const SIGNATURE: &str = "pewter-pipeline-cache 1";
/// A driver never drops an entry, so a cache that outgrows this starts afresh.
const MAX_BYTES: usize = 64 << 20;

pub struct Cache {
    pub raw: wgpu::PipelineCache,
    file: CacheFile,
}

impl Cache {
    /// `None` if the API has no cache.
    pub fn open(device: &wgpu::Device, reporter: &Reporter, folder: &Path) -> Option<Self> {
        let info =
            device.features().contains(wgpu::Features::PIPELINE_CACHE).then(|| device.adapter_info())?;
        let (file, data) =
            CacheFile::open(folder.join(format!("pipelines-{:04x}-{:04x}.bin", info.vendor, info.device)));
        let create = |data: Option<&[u8]>| {
            let descriptor = wgpu::PipelineCacheDescriptor { label: None, data, fallback: true };
            // SAFETY: the checksum shows that these are bytes that `get_data` gave, and wgpu checks
            // that they came from this driver.
            reporter.guarded("opening its cache", || Ok(unsafe { device.create_pipeline_cache(&descriptor) }))
        };
        let raw = create(data.as_deref()).or_else(|_| create(None)).ok()?;
        Some(Self { raw, file })
    }

    pub fn save(&self) {
        if let Some(Err(error)) = self.raw.get_data().map(|data| self.file.save(&data)) {
            tracing::debug!("cannot write {}: {error}", self.file.path.display());
        }
    }
}

struct CacheFile {
    path: PathBuf,
    /// The first line as it was last read or written.
    header: Mutex<String>,
}

fn header(data: &[u8]) -> String {
    format!("{SIGNATURE} {}\n", checksum(data))
}

impl CacheFile {
    /// Also gives the driver's data, if the file is sound.
    fn open(path: PathBuf) -> (Self, Option<Vec<u8>>) {
        let bytes = read(&path, MAX_BYTES).unwrap_or_default();
        let parts = bytes.split_at_checked(header(&[]).len());
        let sound = parts.filter(|(first, data)| *first == header(data).as_bytes());
        let first = sound.map(|(first, _)| String::from_utf8_lossy(first).into_owned());
        (Self { path, header: Mutex::new(first.unwrap_or_default()) }, sound.map(|(_, data)| data.to_vec()))
    }

    fn save(&self, data: &[u8]) -> io::Result<()> {
        let (new, mut old) = (header(data), self.header.lock().unwrap_or_else(PoisonError::into_inner));
        if new == *old {
            return Ok(());
        }
        if new.len() + data.len() > MAX_BYTES {
            return fs::remove_file(&self.path);
        }
        CACHE_FILES.replace(&self.path, &[new.as_bytes(), data].concat())?;
        *old = new;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bytes_that_were_saved_come_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/cache.bin");
        CacheFile::open(path.clone()).0.save(b"pipelines").unwrap();
        assert_eq!(CacheFile::open(path.clone()).1.unwrap(), b"pipelines");
        let sound = fs::read(&path).unwrap();
        for at in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &sound[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(CacheFile::open(path.clone()).1, None, "at byte {at}");
            }
        }
    }

    #[test]
    fn a_cache_that_grows_too_large_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let (file, _) = CacheFile::open(folder.path().join("cache.bin"));
        file.save(b"small").unwrap();
        file.save(&vec![0; MAX_BYTES]).unwrap();
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
