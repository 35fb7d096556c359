use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Partial;
use crate::cli::failure::{Failure, Result};
use crate::cli::interrupt::unfinished_files;

/// Files that appear in a folder all together or not at all. Others in that folder stay.
pub struct AtomicFolder {
    path: PathBuf,
    partial: Partial,
}

impl AtomicFolder {
    pub fn create(path: &Path) -> Result<Self> {
        // The nearest that exists is on the same file system, which renaming needs.
        let parent = path.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new(""));
        let (partial, ()) =
            Partial::create(parent, |path| fs::create_dir(path)).map_err(|error| failure(path, &error))?;
        Ok(Self { path: path.into(), partial })
    }

    /// Where the files are to be written.
    pub fn staging(&self) -> &Path {
        self.partial.path()
    }

    pub fn finish(self) -> Result {
        let move_files = || {
            let _uninterrupted = unfinished_files();
            fs::create_dir_all(&self.path)?;
            let files = fs::read_dir(self.staging())?.collect::<io::Result<Vec<_>>>()?;
            files.iter().try_for_each(|file| fs::rename(file.path(), self.path.join(file.file_name())))
        };
        move_files().map_err(|error| failure(&self.path, &error))
    }
}

fn failure(path: &Path, error: &io::Error) -> Failure {
    Failure::Failed(format!(
        "cannot write to {}: {error}; name a folder that is writable and has room",
        path.display()
    ))
}
