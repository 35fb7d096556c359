//! Writes the files of the cache, each whole or not at all.

use std::io::{self, Write};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The one writer of a process.
pub static CACHE_FILES: CacheFiles = CacheFiles::new();

#[derive(Debug)]
pub struct CacheFiles {
    /// Held while a temporary file exists.
    is_closed: Mutex<bool>,
}

impl CacheFiles {
    const fn new() -> Self {
        Self { is_closed: Mutex::new(false) }
    }

    /// Another process that reads `path` meanwhile gets the old bytes or the new.
    pub fn replace(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let is_closed = self.lock();
        if *is_closed {
            return Ok(());
        }
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        partial.write_all(bytes)?;
        Ok(partial.persist(path).map(drop)?)
    }

    /// Waits for a write that has begun and drops all later ones, so that the process can end on the spot.
    pub fn close(&self) {
        *self.lock() = true;
    }

    fn lock(&self) -> MutexGuard<'_, bool> {
        self.is_closed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn closing_leaves_only_whole_files() {
        let (files, folder) = (CacheFiles::new(), tempfile::tempdir().unwrap());
        let (path, bytes) = (folder.path().join("kept"), vec![7; 16 << 20]);
        let names = || Vec::from_iter(folder.path().read_dir().unwrap().map(|it| it.unwrap().file_name()));
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| files.replace(&path, &bytes).unwrap());
            while names().is_empty() && !writer.is_finished() {}
            files.close();
            assert_eq!(names(), ["kept"]);
        });
        files.replace(&path, b"late").unwrap();
        assert!(fs::read(&path).unwrap() == bytes);
    }
}
