//! The Hugging Face cache layout.
//!
//! ```text
//! models--org--name/blobs/CHECKSUM[.incomplete]
//!                  /snapshots/COMMIT/FILE -> ../../blobs/CHECKSUM
//!                  /refs/BRANCH_OR_TAG
//!                  /pewter/COMMIT.json         which files the commit has
//!                  /pewter/downloads-v1.json   which files Pewter fetched
//! .locks/models--org--name/CHECKSUM.lock
//! ```

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{at, broken_link};
use crate::ledger::{self, Ledger};
use crate::listing::{Listing, RemoteFile, is_hex};
use crate::name::MAIN;
use crate::{Error, RepoId, Result};

/// Deeper than any repository, and an end to links that loop.
const MAX_DEPTH: usize = 8;

/// One repository's place in the cache. It need not exist.
pub(crate) struct CachedRepo {
    pub folder: PathBuf,
    pub locks: PathBuf,
}

impl CachedRepo {
    pub fn new(cache: &Path, repo: &RepoId) -> Self {
        let name = repo.folder_name();
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn blob(&self, checksum: &str) -> PathBuf {
        self.folder.join("blobs").join(checksum)
    }

    pub fn partial_blob(&self, checksum: &str) -> PathBuf {
        self.blob(&format!("{checksum}.incomplete"))
    }

    pub fn snapshot(&self, commit: String) -> Snapshot<'_> {
        Snapshot { repo: self, folder: self.folder.join("snapshots").join(&commit), commit }
    }

    /// The repository's blob of the name that a link points to, wherever the link really leads.
    pub fn blob_behind(&self, link: &Path) -> Option<PathBuf> {
        Some(self.blob(fs::read_link(link).ok()?.file_name()?.to_str()?))
    }

    /// What a revision stood for when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let is_commit = is_hex(revision, 40);
        is_commit.then(|| revision.to_owned()).or_else(|| read_ref(&self.folder.join("refs").join(revision)))
    }

    pub fn refs_to(&self, commit: &str) -> Vec<String> {
        let refs = walk(&self.folder.join("refs")).into_iter();
        refs.filter(|(_, path)| read_ref(path).as_deref() == Some(commit)).map(|(name, _)| name).collect()
    }

    pub fn set_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        self.write_atomically(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    /// Every snapshot: `main` first, then the others from new to old.
    pub fn snapshots(&self) -> Vec<Snapshot<'_>> {
        let main = self.commit_of(MAIN);
        let commits =
            children(&self.folder.join("snapshots")).into_iter().filter(|(name, _)| is_hex(name, 40));
        let mut snapshots: Vec<_> = commits.map(|(commit, _)| self.snapshot(commit)).collect();
        snapshots.sort_by_cached_key(|snapshot| {
            let changed = fs::metadata(&snapshot.folder).and_then(|found| found.modified()).ok();
            std::cmp::Reverse((main.as_ref() == Some(&snapshot.commit), changed))
        });
        snapshots
    }

    /// The snapshots that may serve a revision. For `main` those that it is known to have named before count too,
    /// since fetching one model of a repository moves it for all. A commit that was fetched by its hash does not.
    pub fn snapshots_of(&self, revision: Option<&str>) -> Vec<Snapshot<'_>> {
        let earlier = if revision.is_none() { Ledger::read(self).main } else { Vec::new() };
        let mut commits = Vec::from_iter(self.commit_of(revision.unwrap_or(MAIN)));
        commits.extend(Vec::from_iter(earlier.into_iter().rev().filter(|commit| !commits.contains(commit))));
        let commits = commits.into_iter().filter(|commit| is_hex(commit, 40));
        commits.map(|commit| self.snapshot(commit)).filter(|snapshot| snapshot.folder.is_dir()).collect()
    }

    /// Waits for a lock, such as the one that `huggingface_hub` also takes on a blob. Dropping the file releases it.
    pub fn lock(&self, name: &str) -> Result<File> {
        create_folder(&self.locks)?;
        let path = self.locks.join(format!("{name}.lock"));
        let file = File::options().write(true).create(true).truncate(false).open(&path).map_err(at(&path))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                // The ledger's is held only for a moment.
                if name != ledger::LOCK {
                    tracing::warn!("waiting for another process that is downloading the same file");
                }
                file.lock().map_err(at(&path))?;
            }
            // Some network file systems have no locks. Two writers put the same bytes at the same offsets.
            Err(TryLockError::Error(cause)) => tracing::debug!("cannot lock {}: {cause}", path.display()),
        }
        Ok(file)
    }

    pub fn write_atomically(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        create_parent(path)?;
        // Not beside `path`: other tools take every file under `refs` for a branch.
        let (process, count) = (std::process::id(), WRITES.fetch_add(1, Ordering::Relaxed));
        let temporary = self.folder.join(format!(".{process}-{count}.tmp"));
        let written = fs::write(&temporary, bytes).and_then(|()| fs::rename(&temporary, path));
        written.inspect_err(|_| _ = fs::remove_file(&temporary)).map_err(at(path))
    }
}

/// The files of one commit that are in the cache.
pub(crate) struct Snapshot<'a> {
    pub repo: &'a CachedRepo,
    pub commit: String,
    pub folder: PathBuf,
}

impl Snapshot<'_> {
    pub fn path(&self, name: &str) -> PathBuf {
        name.split('/').fold(self.folder.clone(), |path, part| path.join(part))
    }

    /// Where the tool whose notes are in `folder` keeps the list of files.
    pub fn listing_path(&self, folder: &str) -> PathBuf {
        self.repo.folder.join(folder).join(format!("{}.json", self.commit))
    }

    /// Whether `huggingface_hub` has left what it notes of a commit.
    pub fn has_python_notes(&self) -> bool {
        self.listing_path("trees").exists() || self.repo.folder.join(".no_exist").join(&self.commit).exists()
    }

    /// What the hub has at this commit, if Pewter or `huggingface_hub` noted it.
    pub fn listing(&self) -> Option<Listing> {
        ["pewter", "trees"]
            .iter()
            .find_map(|folder| Listing::from_json(&fs::read(self.listing_path(folder)).ok()?))
    }

    /// Makes the folders and notes the listing. It is kept out of `trees`, where it would make
    /// `huggingface_hub` reject the snapshot offline for lack of files that Pewter has no use for.
    pub fn prepare(&self, listing: &Listing, is_main: bool) -> Result<()> {
        create_folder(&self.folder)?;
        create_folder(&self.repo.folder.join("blobs"))?;
        // First, or the files that another tool fetches from now on could pass for an earlier release's.
        Ledger::edit(self.repo, |ledger| {
            let commits = self.repo.commit_of(MAIN).into_iter().chain([self.commit.clone()]);
            commits.filter(|_| is_main).for_each(|commit| ledger.note_main(&commit));
        })?;
        let path = self.listing_path("pewter");
        let json = listing.to_json();
        if fs::read(&path).is_ok_and(|old| old == json) {
            return Ok(());
        }
        self.repo.write_atomically(&path, &json)
    }

    /// Whether `huggingface_hub` asked for this file and was told that there is none.
    pub fn is_known_absent(&self, name: &str) -> bool {
        self.repo.folder.join(".no_exist").join(&self.commit).join(name).exists()
    }

    /// Makes a blob appear under `name`. Where links are not allowed, the file itself goes there.
    /// The caller holds the blob's lock.
    pub fn link(&self, name: &str, checksum: &str, is_new: bool, symlinks: bool) -> Result<()> {
        let (path, blob) = (self.path(name), self.repo.blob(checksum));
        create_parent(&path)?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).map_err(at(&path))?;
        }
        let up = std::iter::repeat_n("..", name.split('/').count() + 1);
        let target: PathBuf = up.chain(["blobs", checksum]).collect();
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;
        // The link leads nowhere if the snapshots are themselves behind one.
        if symlinks && symlink(target, &path).is_ok() && path.exists() {
            return Ok(());
        }
        // A copy can have its full size before it is whole.
        let whole = if is_new { blob.clone() } else { self.repo.partial_blob(checksum) };
        if !is_new {
            fs::copy(blob, &whole).map_err(at(&whole))?;
        }
        fs::rename(whole, &path).map_err(at(&path))
    }
}

/// The files under a folder, as a listing without checksums.
pub(crate) fn files_on_disk(folder: &Path) -> Listing {
    let sized = |(name, path)| {
        Some((name, RemoteFile { size: fs::metadata(path).ok()?.len(), ..Default::default() }))
    };
    Listing { files: walk(folder).into_iter().filter_map(sized).collect() }
}

/// Whether a snapshot's file needs no fetching. People edit configs and templates in place, and those edits stay.
pub(crate) fn is_present(path: &Path, size: u64) -> bool {
    let is_edited = || match path.extension().and_then(|extension| extension.to_str()) {
        // One that was cut short lacks its end.
        Some("json") => fs::read(path).is_ok_and(|text| text.trim_ascii_end().ends_with(b"}")),
        Some("jinja") => fs::metadata(path).is_ok_and(|found| found.len() > 0),
        _ => false,
    };
    has_size(path, size) || is_edited()
}

pub(crate) fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() == size)
}

/// A folder's entries, sorted by name. One that cannot be read has none.
pub(crate) fn children(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path()))).collect();
    found.sort();
    found
}

/// Everything but folders under `folder`, each with its relative name in forward slashes.
pub(crate) fn walk(folder: &Path) -> Vec<(String, PathBuf)> {
    fn visit(folder: &Path, prefix: &str, depth: usize, found: &mut Vec<(String, PathBuf)>) {
        for (name, path) in children(folder) {
            if !path.is_dir() {
                found.push((format!("{prefix}{name}"), path));
            } else if depth < MAX_DEPTH {
                visit(&path, &format!("{prefix}{name}/"), depth + 1, found);
            }
        }
    }
    let mut found = Vec::new();
    visit(folder, "", 0, &mut found);
    found
}

fn read_ref(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|commit| is_hex(commit, 40))
}

fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)
        .map_err(|cause| broken_link(folder).map_or_else(|| at(folder)(cause), Error::NotFound))
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), create_folder)
}
