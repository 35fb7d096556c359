use std::io;
use std::path::{Path, PathBuf};

use crate::cli::interrupt::{self, unfinished_files};

/// A file or folder that is removed on failure and on Ctrl-C.
pub struct Partial(PathBuf);

impl Partial {
    /// Has `make` create it in `folder`, under a name that is free.
    pub fn create<T>(folder: &Path, make: impl Fn(&Path) -> io::Result<T>) -> io::Result<(Self, T)> {
        interrupt::clean_up_on_termination();
        let mut unfinished = unfinished_files();
        // In a container each run has the same id, and one that was killed may have left its file.
        for number in 0u32.. {
            let path = folder.join(format!("pewter-{}-{number}.partial", std::process::id()));
            match make(&path) {
                Ok(made) => {
                    unfinished.push(path.clone());
                    return Ok((Self(path), made));
                }
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        unreachable!("no folder holds that many files")
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let mut unfinished = unfinished_files();
        interrupt::remove(&self.0);
        unfinished.retain(|path| *path != self.0);
    }
}
