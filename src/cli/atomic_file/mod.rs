//! Outputs that appear whole or not at all.

mod folder;
mod partial;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use self::folder::AtomicFolder;
use self::partial::Partial;
use super::failure::{Failure, Result};
use super::interrupt::unfinished_files;

pub struct AtomicFile {
    file: File,
    path: PathBuf,
    /// Where it grows. A device or a pipe is written in place, as renaming would replace it.
    partial: Option<Partial>,
}

impl AtomicFile {
    pub fn create(path: &Path) -> Result<Self> {
        Self::open(path).map_err(|error| failure(path, &error))
    }

    /// Whether `path` could be created now. A pipe is left alone, as its reader would take this for the end.
    pub fn check(path: &Path) -> Result {
        if is_device(path) { Ok(()) } else { Self::create(path).map(drop) }
    }

    fn open(path: &Path) -> io::Result<Self> {
        let replaced = match path.metadata() {
            Ok(metadata) if !metadata.is_file() => {
                return Ok(Self { file: File::create(path)?, path: path.into(), partial: None });
            }
            // Renaming would replace a file that its owner has protected.
            Ok(metadata) => File::options().write(true).open(path).map(|_| Some(metadata))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound && names_a_file(path) => None,
            Err(error) => return Err(error),
        };
        // Writes through a symbolic link, not over it. `metadata` has failed for links that loop.
        let mut path = path.to_owned();
        while let Ok(target) = path.read_link() {
            path.pop();
            path.push(target);
        }
        let (partial, file) = Partial::create(path.parent().unwrap_or(&path), |path| File::create_new(path))?;
        // A private file stays private. Some file systems have no permissions to set.
        let _ = replaced.map(|replaced| file.set_permissions(replaced.permissions()));
        Ok(Self { file, path, partial: Some(partial) })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result {
        self.file.write_all(bytes).map_err(|error| failure(&self.path, &error))
    }

    pub fn finish(self) -> Result {
        super::failure::check_model_files()?;
        let Self { file, path, partial } = self;
        // Otherwise a power cut could leave an empty file in place of the old one.
        if partial.is_some() {
            file.sync_data().map_err(|error| failure(&path, &error))?;
        }
        drop(file);
        partial
            .map_or(Ok(()), |partial| fs::rename(partial.path(), &path))
            .map_err(|error| failure(&path, &error))
    }

    /// As [`Self::finish`], unless something has taken the path meanwhile. Returns whether it was free.
    pub fn finish_if_free(self) -> Result<bool> {
        super::failure::check_model_files()?;
        let Self { file, path, partial } = self;
        let Some(partial) = partial else { return Ok(false) };
        file.sync_data().map_err(|error| failure(&path, &error))?;
        drop(file);
        // An empty file claims the name on any file system. Ctrl-C must not find it there.
        let uninterrupted = unfinished_files();
        let placed = File::create_new(&path)
            .map(drop)
            .and_then(|()| fs::rename(partial.path(), &path).inspect_err(|_| drop(fs::remove_file(&path))));
        drop(uninterrupted);
        match placed {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(failure(&path, &error)),
        }
    }
}

/// Whether it exists and is neither a file nor a folder.
pub fn is_device(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

fn names_a_file(path: &Path) -> bool {
    path.file_name().is_some() && !path.to_string_lossy().ends_with(std::path::is_separator)
}

fn failure(path: &Path, error: &io::Error) -> Failure {
    if error.kind() == io::ErrorKind::BrokenPipe {
        return Failure::ClosedPipe;
    }
    Failure::Failed(format!(
        "cannot write {}: {error}; name a file that is not read-only, in a folder that exists, is writable and has room",
        path.display()
    ))
}
