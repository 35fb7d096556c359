//! Deletes downloads from the Hugging Face cache, and nothing outside it.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use crate::cache::{CachedRepo, Snapshot, children, files_on_disk, walk};
use crate::error::at;
use crate::listing::Listing;
use crate::{Config, Error, ModelName, RepoId, Result, gguf, list, loose};

pub(crate) fn remove(config: &Config, name: &ModelName) -> Result<u64> {
    let (repo, quant) = match name {
        ModelName::Hub { repo, quant } => (repo, quant),
        ModelName::Ollama(name) => {
            return Err(Error::Name(format!(
                "ollama:{name} belongs to Ollama; remove it with `ollama rm {name}`"
            )));
        }
        ModelName::Path(path) if config.lm_studio.iter().any(|root| path.starts_with(root)) => {
            return Err(Error::Name(format!("{name} belongs to LM Studio; remove it there")));
        }
        ModelName::Path(_) => {
            return Err(Error::Name(format!(
                "{name} is a path, and only downloads (org/name or org/name:Q8_0) are removed; delete it yourself"
            )));
        }
    };
    let cache = CachedRepo::new(&config.cache, repo);
    let absent = || {
        let held: Vec<_> = list::cached(&cache, repo).into_iter().map(|entry| entry.name).collect();
        let advice = if held.is_empty() {
            "`pewter list` shows what is".into()
        } else {
            format!("it holds {}", held.join(", "))
        };
        Error::NotFound(format!("{name} is not in the cache at {}; {advice}", config.cache.display()))
    };
    if !cache.folder.is_dir() {
        return Err(absent());
    }
    let _locks = lock_all(&cache, repo)?;
    let shared = targets(&cache.folder.join("blobs"));
    let mut freed = 0;
    if let Some(quant) = quant {
        freed += remove_tagged(&cache, repo, quant)?.ok_or_else(absent)?;
    }
    let is_empty = |folder| walk(&cache.folder.join(folder)).is_empty();
    if quant.is_none() || is_empty("snapshots") && is_empty("blobs") {
        if let Ok(target) = cache.folder.read_link() {
            tracing::warn!(
                "{repo} is a link to {}, whose files stay; delete them yourself",
                target.display()
            );
        }
        freed += bytes_under(&cache.folder);
        fs::remove_dir_all(&cache.folder).map_err(at(&cache.folder))?;
    }
    Ok(freed + sweep_shared_blobs(&config.cache, shared)?)
}

/// Removes the model that `tag` names from every snapshot. `None` if there was nothing of it.
fn remove_tagged(cache: &CachedRepo, repo: &RepoId, tag: &str) -> Result<Option<u64>> {
    let (mut doomed, mut blobs) = (BTreeSet::new(), BTreeSet::new());
    for snapshot in cache.snapshots() {
        let listing = snapshot.listing().unwrap_or_else(|| files_on_disk(&snapshot.folder));
        for name in &tagged_files(&snapshot, &listing, repo, tag)? {
            let path = snapshot.path(name);
            blobs.extend(blob_behind(cache, &path));
            doomed.insert(path);
            doomed.extend(
                listing.files.get(name).and_then(|file| file.checksum()).map(|sum| cache.partial_blob(sum)),
            );
        }
    }
    for (_, path) in walk(&cache.folder.join("snapshots")) {
        if let Some(blob) = blob_behind(cache, &path).filter(|_| !doomed.contains(&path)) {
            blobs.remove(&blob);
        }
    }
    let mut freed = None;
    for path in doomed.iter().chain(&blobs).filter(|path| path.symlink_metadata().is_ok()) {
        *freed.get_or_insert(0) += remove_file(path)?;
    }
    Ok(freed)
}

/// A safetensors file, or a GGUF with its mmproj file if no other needs that.
fn tagged_files(snapshot: &Snapshot, listing: &Listing, repo: &RepoId, tag: &str) -> Result<Vec<String>> {
    let (files, variants) = (loose::files(listing), gguf::variants(listing));
    if !loose::named(&files, tag).is_empty() {
        return Ok(vec![loose::choose(&files, repo, Some(tag))?.to_owned()]);
    }
    if !variants.iter().any(|variant| variant.is_named(tag)) {
        return Ok(Vec::new());
    }
    let chosen = gguf::choose(&variants, repo, Some(tag))?;
    let is_needed = |mmproj: &&str| {
        let mut others = variants.iter().filter(|other| other.files != chosen.files);
        others.any(|other| other.mmproj(listing) == Some(mmproj) && snapshot.path(&other.files[0]).exists())
    };
    let mmproj = chosen.mmproj(listing).filter(|mmproj| !is_needed(mmproj));
    Ok(chosen.files.iter().cloned().chain(mmproj.map(String::from)).collect())
}

/// The repository's blob of the name that a link points to, wherever the link really leads.
fn blob_behind(cache: &CachedRepo, link: &Path) -> Option<PathBuf> {
    Some(cache.blob(fs::read_link(link).ok()?.file_name()?.to_str()?))
}

/// `huggingface_hub` may keep a blob in a store that all repositories link to. Removes those of
/// `candidates` that are in that store and have no link left.
fn sweep_shared_blobs(cache: &Path, mut candidates: BTreeSet<PathBuf>) -> Result<u64> {
    let Ok(store) = cache.join("blobs").canonicalize() else { return Ok(0) };
    candidates.retain(|path| path.starts_with(&store));
    for (_, repo) in children(cache) {
        candidates = &candidates - &targets(&repo.join("blobs"));
    }
    candidates.iter().map(|path| remove_file(path)).sum()
}

/// Where the links in a folder lead.
fn targets(folder: &Path) -> BTreeSet<PathBuf> {
    children(folder)
        .into_iter()
        .filter(|(_, path)| path.is_symlink())
        .filter_map(|(_, path)| path.canonicalize().ok())
        .collect()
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

fn remove_file(path: &Path) -> Result<u64> {
    let size = bytes_under(path);
    fs::remove_file(path).map_err(at(path))?;
    Ok(size)
}

/// The size of a file or of a folder's files. Links are not followed and count for nothing.
fn bytes_under(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(found) if found.is_file() => found.len(),
        Ok(found) if found.is_dir() => children(path).iter().map(|(_, child)| bytes_under(child)).sum(),
        _ => 0,
    }
}
