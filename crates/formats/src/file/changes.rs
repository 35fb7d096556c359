//! Notices when a model's files change while it is in use.
//!
//! Weights are mapped, so `cp` over their file changes them under the running model, and reading past the end of
//! a file that has shrunk raises SIGBUS.

use std::cell::RefCell;
use std::fs::{File, Metadata};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::SystemTime;

use memmap2::Mmap;

use crate::{Error, Result};

/// Every mapping of the process.
static MAPPINGS: Mutex<Vec<Weak<MappedFile>>> = Mutex::new(Vec::new());
/// The error of the first that was dropped after its file had changed.
static SPOILED: OnceLock<String> = OnceLock::new();

thread_local! {
    static RECORDING: RefCell<Option<ModelFiles>> = const { RefCell::new(None) };
}

/// The files that a model was loaded from, as they were then.
#[derive(Debug, Clone, Default)]
pub struct ModelFiles(Arc<Mutex<Opened>>);

#[derive(Debug, Default)]
struct Opened {
    paths: Vec<(PathBuf, Stamp)>,
    mappings: Vec<Weak<MappedFile>>,
    /// As [`SPOILED`], for these mappings.
    spoiled: Arc<OnceLock<String>>,
}

impl ModelFiles {
    /// Runs `load`, and notes each file that it opens on this thread. Within another call, it adds to that one's.
    pub fn record<T>(load: impl FnOnce() -> T) -> (T, Self) {
        let files = RECORDING.with_borrow(Clone::clone).unwrap_or_default();
        (recording_in(Some(files.clone()), load), files)
    }

    /// Lets `work` go to another thread and still be recorded.
    pub fn carry<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
        let files = RECORDING.with_borrow(Clone::clone);
        move || recording_in(files, work)
    }

    /// Whether loading the model again would give the same one. A file that is gone does not count, since the model
    /// runs on without it.
    pub fn are_current(&self) -> bool {
        let differs =
            |(path, then): &(PathBuf, Stamp)| path.metadata().is_ok_and(|now| Stamp::of(&now) != *then);
        self.check().is_ok() && !lock(&self.0).paths.iter().any(differs)
    }

    /// Fails if weights were written over. What was computed before a check that passes is sound, so call this
    /// after the work and before its result is used.
    pub fn check(&self) -> Result<()> {
        let opened = lock(&self.0);
        check(&opened.spoiled, &opened.mappings)
    }

    /// The same for all models of the process.
    pub fn check_all() -> Result<()> {
        check(&SPOILED, &lock(&MAPPINGS))
    }

    /// For a handler of SIGBUS: the addresses of the file that holds `address`, which fails every check from now on.
    /// It allocates nothing, and its lock is never held while weights are read.
    pub fn report_fault(address: usize) -> Option<Range<usize>> {
        let mapping = alive(&lock(&MAPPINGS)).find(|mapping| mapping.addresses().contains(&address))?;
        mapping.has_faulted.store(true, SeqCst);
        Some(mapping.addresses())
    }
}

fn recording_in<T>(files: Option<ModelFiles>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<ModelFiles>);
    impl Drop for Restore {
        fn drop(&mut self) {
            RECORDING.set(self.0.take());
        }
    }
    let _outer = Restore(RECORDING.replace(files));
    work()
}

fn record<T>(note: impl FnOnce(&mut Opened) -> T) -> Option<T> {
    RECORDING.with_borrow(|files| files.as_ref().map(|files| note(&mut lock(&files.0))))
}

/// A pipe has no contents to compare, and is left out.
pub(super) fn note_opened(path: &Path, file: &File) {
    record(|opened| {
        let metadata = file.metadata().ok().filter(Metadata::is_file);
        opened.paths.extend(metadata.map(|metadata| (path.to_owned(), Stamp::of(&metadata))));
    });
}

#[derive(Debug, PartialEq, Eq)]
struct Stamp {
    /// The length and the time of the last write. Renaming or removing a file changes neither.
    contents: (u64, Option<SystemTime>),
    /// The inode and the time of its last change, which `cp -p` cannot put back.
    #[cfg(unix)]
    identity: (u64, i64, i64),
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self {
            contents: (metadata.len(), metadata.modified().ok()),
            #[cfg(unix)]
            identity: (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// A file of weights, mapped read-only.
#[derive(Debug)]
pub struct MappedFile {
    pub path: PathBuf,
    pub(super) file: File,
    pub(super) map: Mmap,
    stamp: Stamp,
    has_faulted: AtomicBool,
    /// [`Opened::spoiled`] of the model that it was recorded for.
    model: Option<Arc<OnceLock<String>>>,
}

impl MappedFile {
    pub(super) fn new(path: &Path, file: File) -> std::io::Result<Arc<Self>> {
        let stamp = Stamp::of(&file.metadata()?);
        // SAFETY: the mapping is read-only and every access is checked against its length. Another process can
        // still write to the file, which `check` tells afterwards.
        let map = unsafe { Mmap::map(&file) }?;
        let model = record(|opened| opened.spoiled.clone());
        let mapping =
            Arc::new(Self { path: path.to_owned(), file, map, stamp, has_faulted: false.into(), model });
        record(|opened| opened.mappings.push(Arc::downgrade(&mapping)));
        let mut all = lock(&MAPPINGS);
        all.retain(|mapping| mapping.strong_count() > 0);
        all.push(Arc::downgrade(&mapping));
        Ok(mapping)
    }

    fn addresses(&self) -> Range<usize> {
        let Range { start, end } = self.map.as_ptr_range();
        start.addr()..end.addr()
    }

    pub fn check(&self) -> Result<()> {
        let fault = match self.file.metadata() {
            Ok(now) if Stamp::of(&now).contents != self.stamp.contents => "was written over",
            Ok(_) if !self.has_faulted.load(SeqCst) => return Ok(()),
            _ => "could no longer be read",
        };
        Err(Error::Invalid(format!(
            "{} {fault} while the model was in use; try again once the file is whole",
            self.path.display()
        )))
    }
}

impl Drop for MappedFile {
    /// Weights may have been copied from it, or an error be on its way up that this explains.
    fn drop(&mut self) {
        if let Err(error) = self.check() {
            let error = error.to_string();
            self.model.iter().for_each(|spoiled| drop(spoiled.set(error.clone())));
            drop(SPOILED.set(error));
        }
    }
}

fn check(spoiled: &OnceLock<String>, mappings: &[Weak<MappedFile>]) -> Result<()> {
    alive(mappings).try_for_each(|mapping| mapping.check())?;
    spoiled.get().map_or(Ok(()), |error| Err(Error::Invalid(error.clone())))
}

fn alive(mappings: &[Weak<MappedFile>]) -> impl Iterator<Item = Arc<MappedFile>> {
    mappings.iter().filter_map(Weak::upgrade)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
