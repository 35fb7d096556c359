//! Deletes Pewter's own downloads from the Hugging Face cache, and nothing else.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use crate::cache::{CachedRepo, Snapshot, children, files_on_disk, walk};
use crate::error::at;
use crate::ledger::Ledger;
use crate::listing::Listing;
use crate::name::{MAIN, is_default_tag};
use crate::plan::{Loose, safetensors_entry};
use crate::{Config, Error, Hub, HubName, ModelName, RepoId, Result, gguf, list};

/// More than this many files are counted and not named.
const MAX_NAMED: usize = 8;
/// What describes a repository's snapshots, and has no use without them.
const NOTES: [&str; 4] = ["refs", "pewter", "trees", ".no_exist"];

/// What [`Hub::remove`] did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Removal {
    /// In bytes.
    pub freed: u64,
    /// A sentence that names the model's files that stay, because another tool fetched them or links to them.
    pub left: Option<String>,
}

impl Hub {
    /// Deletes what Pewter downloaded of a repository, or of one model in it. What other tools fetched stays.
    pub fn remove(&self, name: &ModelName) -> Result<Removal> {
        let refusal = match name {
            ModelName::Hub(name) => return remove(&self.config, name),
            ModelName::Ollama(own) => format!("belongs to Ollama; remove it with `ollama rm {own}`"),
            ModelName::Path(path) if self.config.lm_studio.iter().any(|root| path.starts_with(root)) => {
                "belongs to LM Studio; remove it there".into()
            }
            ModelName::Path(_) => {
                "is a path, and only downloads (org/name or org/name:Q8_0) are removed; delete it yourself"
                    .into()
            }
        };
        Err(Error::Name(format!("{name} {refusal}")))
    }
}

fn remove(config: &Config, name: &HubName) -> Result<Removal> {
    let (repo, revision, quant) = (&name.repo, name.revision.as_deref(), name.quant.as_deref());
    let cache = CachedRepo::new(&config.cache, repo);
    let _locks = lock_all(&cache, repo)?;
    let mut ledger = Ledger::read(&cache);
    let snapshots = if revision.is_some() { cache.snapshots_of(revision) } else { cache.snapshots() };
    let mut named = BTreeSet::new();
    for snapshot in &snapshots {
        named.extend(files_of(snapshot, repo, quant)?);
    }
    if revision.is_none() && quant.is_none() {
        named.extend(children(&cache.folder.join("blobs")).into_iter().map(|(_, path)| path));
    }
    named.retain(|path| path.symlink_metadata().is_ok());

    let mut doomed = BTreeSet::from_iter(named.iter().filter(|path| ledger.owns(&cache, path)).cloned());
    let links = walk(&cache.folder.join("snapshots")).into_iter().filter(|(_, path)| !doomed.contains(path));
    let links = Vec::from_iter(links.filter_map(|(name, path)| Some((name, cache.blob_behind(&path)?))));
    doomed.retain(|path| links.iter().all(|(_, blob)| blob != path));
    // A blob that Pewter's other models keep is nothing to report.
    let is_foreign = |name: &str| !ledger.owns(&cache, &cache.folder.join("snapshots").join(name));
    let kept_links = links.iter().filter(|(name, blob)| named.contains(blob) && is_foreign(name));
    let mut left = BTreeSet::from_iter(kept_links.map(|(name, _)| cache.folder.join("snapshots").join(name)));
    let is_linked = |path: &PathBuf| links.iter().any(|(_, blob)| blob == path);
    left.extend(named.difference(&doomed).filter(|path| !is_linked(path)).cloned());
    let left = describe(&cache, &left);

    if doomed.is_empty() {
        return Err(match left {
            Some(left) => {
                Error::Name(format!("{name} is no download of Pewter's, so nothing was removed. {left}"))
            }
            None => absent(config, &cache, name),
        });
    }
    let mut freed = 0;
    for path in &doomed {
        freed += path.symlink_metadata().ok().filter(|found| found.is_file()).map_or(0, |found| found.len());
        fs::remove_file(path).map_err(at(path))?;
    }
    tidy(&cache, &snapshots, &mut ledger)?;
    Ok(Removal { freed, left })
}

/// The links, blobs and partial blobs of all that a snapshot holds, or of the model that `tag` names.
fn files_of(snapshot: &Snapshot, repo: &RepoId, tag: Option<&str>) -> Result<Vec<PathBuf>> {
    let listing = snapshot.listing().unwrap_or_else(|| files_on_disk(&snapshot.folder));
    let tagged = tag.map(|tag| tagged_files(snapshot, &listing, repo, tag)).transpose()?.flatten();
    let on_disk = || walk(&snapshot.folder).into_iter().map(|(name, _)| name);
    let names = tagged.unwrap_or_else(|| on_disk().chain(listing.files.keys().cloned()).collect());
    let places = |name: &String| {
        let (path, checksum) = (snapshot.path(name), listing.checksum(name));
        [snapshot.repo.blob_behind(&path), checksum.map(|sum| snapshot.repo.partial_blob(sum)), Some(path)]
    };
    Ok(names.iter().flat_map(places).flatten().collect())
}

/// A file that stands alone, or a GGUF with its mmproj file if no other needs that. `None` for the whole snapshot.
fn tagged_files(
    snapshot: &Snapshot,
    listing: &Listing,
    repo: &RepoId,
    tag: &str,
) -> Result<Option<Vec<String>>> {
    let (files, variants) = (Loose::of(listing), gguf::variants(listing));
    if !files.named(tag).is_empty() {
        return Ok(Some(vec![files.choose(repo, Some(tag))?.to_owned()]));
    }
    let tag = Some(tag).filter(|tag| !is_default_tag(tag));
    if tag.is_none() && (variants.is_empty() || safetensors_entry(listing).is_some()) {
        return Ok(None);
    }
    let chosen = match gguf::choose(&variants, repo, tag) {
        Err(Error::NotFound(_)) => return Ok(Some(Vec::new())),
        chosen => chosen?,
    };
    let is_needed = |mmproj: &&str| {
        let mut others = variants.iter().filter(|other| other.files != chosen.files);
        others.any(|other| other.mmproj(listing) == Some(mmproj) && snapshot.path(&other.files[0]).exists())
    };
    let mmproj = chosen.mmproj(listing).filter(|mmproj| !is_needed(mmproj));
    Ok(Some(chosen.files.iter().cloned().chain(mmproj.map(String::from)).collect()))
}

/// Drops the snapshots that are now empty with their notes and refs, and then the repository if that was all.
fn tidy(cache: &CachedRepo, snapshots: &[Snapshot], ledger: &mut Ledger) -> Result<()> {
    let main = cache.commit_of(MAIN);
    for snapshot in snapshots {
        let is_awaited = |listing: Listing| {
            listing
                .names()
                .filter_map(|name| listing.checksum(name))
                .any(|sum| cache.partial_blob(sum).exists())
        };
        if !snapshot.listing().is_some_and(is_awaited) && remove_empty(&snapshot.folder) {
            let _ = fs::remove_file(snapshot.listing_path("pewter"));
            for name in cache.refs_to(&snapshot.commit) {
                let path = cache.folder.join("refs").join(name);
                fs::remove_file(&path).map_err(at(&path))?;
            }
        }
    }
    ledger.prune(cache);
    if ["snapshots", "blobs"].iter().all(|folder| walk(&cache.folder.join(folder)).is_empty()) {
        for notes in NOTES {
            let _ = fs::remove_dir_all(cache.folder.join(notes));
        }
        remove_empty(&cache.folder);
        return Ok(());
    }
    // Without a network, other tools find their snapshot only through this ref.
    if let (Some(_), None, Some(earlier)) = (main, cache.commit_of(MAIN), ledger.main.last()) {
        cache.set_ref(MAIN, earlier)?;
    }
    ledger.write(cache)
}

/// Removes the folders at and below `folder` that hold no file, and says whether `folder` went. Links stay.
fn remove_empty(folder: &Path) -> bool {
    for (_, child) in children(folder).iter().filter(|(_, child)| !child.is_symlink()) {
        remove_empty(child);
    }
    fs::remove_dir(folder).is_ok()
}

fn describe(cache: &CachedRepo, left: &BTreeSet<PathBuf>) -> Option<String> {
    let names = left.iter().filter_map(|path| Some(path.file_name()?.to_string_lossy()));
    let names = BTreeSet::from_iter(names);
    let mut shown = Vec::from_iter(names.iter().take(MAX_NAMED).map(|name| name.to_string()));
    shown.extend((names.len() > MAX_NAMED).then(|| format!("and {} more", names.len() - MAX_NAMED)));
    (!shown.is_empty()).then(|| {
        format!(
            "These files stay, as another tool may have fetched them: {}. To remove the whole repository, delete {}",
            shown.join(", "),
            cache.folder.display()
        )
    })
}

fn absent(config: &Config, cache: &CachedRepo, name: &HubName) -> Error {
    let held = Vec::from_iter(list::cached(cache, &name.repo).into_iter().map(|entry| entry.name)).join(", ");
    let advice = if held.is_empty() { "`pewter list` shows what is" } else { &format!("it holds {held}") };
    Error::NotFound(format!("{name} is not in the cache at {}; {advice}", config.cache.display()))
}

fn lock_all(cache: &CachedRepo, repo: &RepoId) -> Result<Vec<File>> {
    let files = children(&cache.locks).into_iter().filter_map(|(_, path)| File::open(path).ok());
    let lock = |file: File| match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::Busy(format!(
            "{repo} is being downloaded; let that finish or stop it, then remove it"
        ))),
        _ => Ok(file),
    };
    files.map(lock).collect()
}
