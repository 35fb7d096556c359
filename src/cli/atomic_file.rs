//! Outputs that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use pewter_engine::ModelFiles;

use super::failure::{Failure, Result};
use super::interrupt::{self, unfinished_files};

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

    /// One that needs only to be finished.
    pub fn holding(path: &Path, bytes: &[u8]) -> Result<Self> {
        let mut file = Self::create(path)?;
        file.write(bytes).map(|()| file)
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
        let (path, Some(partial)) = self.close()? else { return Ok(()) };
        fs::rename(&partial.0, &path).map_err(|error| failure(&path, &error))
    }

    /// As [`Self::finish`], unless something has taken the path meanwhile. Returns whether it was free.
    pub fn finish_if_free(self) -> Result<bool> {
        let (path, Some(partial)) = self.close()? else { return Ok(false) };
        // An empty file claims the name on any file system. Ctrl-C must not find it there.
        let uninterrupted = unfinished_files();
        let rename = |()| fs::rename(&partial.0, &path).inspect_err(|_| drop(fs::remove_file(&path)));
        let placed = File::create_new(&path).map(drop).and_then(rename);
        drop(uninterrupted);
        match placed {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(failure(&path, &error)),
        }
    }

    fn close(self) -> Result<(PathBuf, Option<Partial>)> {
        ModelFiles::check_all()?;
        // Otherwise a power cut could leave an empty file in place of the old one.
        if self.partial.is_some() {
            self.file.sync_data().map_err(|error| failure(&self.path, &error))?;
        }
        Ok((self.path, self.partial))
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

/// Files that appear in a folder all together or not at all. Others in that folder stay.
pub struct AtomicFolder {
    path: PathBuf,
    partial: Partial,
}

impl AtomicFolder {
    pub fn create(path: &Path) -> Result<Self> {
        // The nearest that exists is on the same file system, which renaming needs.
        let parent = path.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new(""));
        let (partial, ()) = Partial::create(parent, |path| fs::create_dir(path))
            .map_err(|error| folder_failure(path, &error))?;
        Ok(Self { path: path.into(), partial })
    }

    /// Where the files are to be written.
    pub fn staging(&self) -> &Path {
        &self.partial.0
    }

    pub fn finish(self) -> Result {
        let move_files = || {
            let _uninterrupted = unfinished_files();
            fs::create_dir_all(&self.path)?;
            let files = fs::read_dir(self.staging())?.collect::<io::Result<Vec<_>>>()?;
            files.iter().try_for_each(|file| fs::rename(file.path(), self.path.join(file.file_name())))
        };
        move_files().map_err(|error| folder_failure(&self.path, &error))
    }
}

fn folder_failure(path: &Path, error: &io::Error) -> Failure {
    Failure::Failed(format!(
        "cannot write to {}: {error}; name a folder that is writable and has room",
        path.display()
    ))
}

/// A file or folder that is removed on failure and on Ctrl-C.
struct Partial(PathBuf);

impl Partial {
    /// Has `make` create it in `folder`, under a name that is free.
    fn create<T>(folder: &Path, make: impl Fn(&Path) -> io::Result<T>) -> io::Result<(Self, T)> {
        interrupt::clean_up_on_termination();
        let mut unfinished = unfinished_files();
        // In a container each run has the same id, and one that was killed may have left its file.
        let path = |number: u32| folder.join(format!("pewter-{}-{number}.partial", std::process::id()));
        let mut attempts = (0..).map(path).map(|path| make(&path).map(|made| (path, made)));
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AlreadyExists;
        let (path, made) =
            attempts.find(|it| !it.as_ref().is_err_and(is_taken)).expect("the numbers do not end")?;
        unfinished.push(path.clone());
        Ok((Self(path), made))
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let mut unfinished = unfinished_files();
        interrupt::remove(&self.0);
        unfinished.retain(|path| *path != self.0);
    }
}
