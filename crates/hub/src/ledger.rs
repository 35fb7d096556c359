//! Which files of a cached repository Pewter put there. Other tools share the cache, and leave no mark of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Result;
use crate::cache::{CachedRepo, Snapshot, walk};
use crate::plan::Plan;

/// The name has the format's version, so that a later one is never overwritten.
const FILE: &str = "pewter/downloads-v1.json";
pub(crate) const LOCK: &str = "pewter";

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    /// By its path in the repository's folder, when each file or link was written, in Unix seconds. With another
    /// time it has since been replaced. A download that is still growing has none.
    files: BTreeMap<String, Option<u64>>,
    /// The commits that were fetched as `main`, or that `refs/main` named before Pewter moved it. The latest is last.
    pub main: Vec<String>,
}

impl Ledger {
    pub fn read(repo: &CachedRepo) -> Self {
        match fs::read(repo.folder.join(FILE)) {
            // Nothing is deleted on the word of a damaged one.
            Ok(json) => serde_json::from_slice(&json).unwrap_or_default(),
            Err(_) => Self::inferred(repo),
        }
    }

    /// Changes the stored one. Several downloads may be doing so at once.
    pub fn edit(repo: &CachedRepo, change: impl FnOnce(&mut Self)) -> Result<()> {
        let _lock = repo.lock(LOCK)?;
        let mut ledger = Self::read(repo);
        change(&mut ledger);
        ledger.write(repo)
    }

    /// The caller holds the repository's locks.
    pub fn write(&self, repo: &CachedRepo) -> Result<()> {
        repo.write_atomically(&repo.folder.join(FILE), json!(self).to_string().as_bytes())
    }

    /// Records `path` as it is now. One that does not exist yet, or that will grow, is `is_partial`.
    pub fn claim(&mut self, repo: &CachedRepo, path: &Path, is_partial: bool) {
        if let Some(key) = key(repo, path) {
            match written(path).filter(|_| !is_partial) {
                None if !is_partial => self.files.remove(&key),
                time => self.files.insert(key, time.map(seconds)),
            };
        }
    }

    pub fn owns(&self, repo: &CachedRepo, path: &Path) -> bool {
        let claim = key(repo, path).and_then(|key| self.files.get(&key));
        claim.zip(written(path)).is_some_and(|(claimed, time)| claimed.is_none_or(|at| at == seconds(time)))
    }

    pub fn note_main(&mut self, commit: &str) {
        self.main.retain(|other| other != commit);
        self.main.push(commit.to_owned());
    }

    /// Forgets what is no longer there.
    pub fn prune(&mut self, repo: &CachedRepo) {
        self.files.retain(|key, _| written(&repo.folder.join(key)).is_some());
        self.main.retain(|commit| repo.snapshot(commit.clone()).folder.exists());
    }

    /// For downloads from before there was a ledger, which noted only a commit's list of files.
    fn inferred(repo: &CachedRepo) -> Self {
        let mut ledger = Self::default();
        for snapshot in repo.snapshots().iter().rev() {
            let Some(listed) = written(&snapshot.listing_path("pewter")) else { continue };
            // Those releases began a snapshot only for `main`, but completed any that was there.
            if walk(&snapshot.folder).iter().all(|(_, path)| written(path) >= Some(listed)) {
                ledger.note_main(&snapshot.commit);
            }
            for (path, is_partial) in one_download(snapshot, listed).unwrap_or_default() {
                ledger.claim(repo, &path, is_partial);
            }
        }
        ledger
    }
}

/// A snapshot's files and blobs, if it holds just what one download makes: parts of a single model, none older than
/// the list of files, and none of `huggingface_hub`'s notes. Of several models, any could be another tool's.
fn one_download(snapshot: &Snapshot, listed: SystemTime) -> Option<Vec<(PathBuf, bool)>> {
    let (repo, listing, present) = (snapshot.repo, snapshot.listing()?, walk(&snapshot.folder));
    let is_later = |path: &PathBuf| written(path).is_some_and(|time| time >= listed);
    let holds_all = |plan: &Plan| {
        let planned = BTreeSet::from_iter(plan.files());
        present.iter().all(|(name, path)| planned.contains(name.as_str()) && is_later(path))
    };
    let plans = Plan::all(&listing, &snapshot.folder).into_iter().map(|(_, plan)| plan);
    let plans = Vec::from_iter(plans.filter(holds_all));
    if plans.is_empty() || snapshot.has_python_notes() {
        return None;
    }
    let sums = plans.iter().flat_map(|plan| plan.files()).filter_map(|name| listing.checksum(name));
    let partial = sums.map(|sum| repo.partial_blob(sum)).filter(is_later).map(|path| (path, true));
    let blobs = present.iter().filter_map(|(_, path)| repo.blob_behind(path)).filter(is_later);
    let whole = blobs.chain(present.iter().map(|(_, path)| path.clone()));
    Some(whole.map(|path| (path, false)).chain(partial).collect())
}

fn key(repo: &CachedRepo, path: &Path) -> Option<String> {
    Some(path.strip_prefix(&repo.folder).ok()?.to_str()?.replace('\\', "/"))
}

/// A link gives its own time, and not its target's.
fn written(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|found| found.modified()).ok()
}

/// Archives and other disks keep no finer times.
fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
