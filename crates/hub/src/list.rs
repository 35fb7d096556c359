//! What is on this machine.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::cache::{CachedRepo, Snapshot, children, files_on_disk};
use crate::error::broken_link;
use crate::plan::Plan;
use crate::{Hub, HubName, RepoId, ollama};

/// A model on disk.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// What to pass to `-m`.
    pub name: String,
    /// The folder, or the (first) file.
    pub path: PathBuf,
    /// Bytes on disk, with those of an unfinished download.
    pub size: u64,
    pub source: Source,
    /// Whether every file is there.
    pub complete: bool,
}

/// Whose folder a model is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    HuggingFace,
    Ollama,
    LmStudio,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::HuggingFace => "huggingface",
            Self::Ollama => "ollama",
            Self::LmStudio => "lmstudio",
        })
    }
}

impl Hub {
    /// The models in the Hugging Face cache and in Ollama's and LM Studio's folders.
    pub fn list(&self) -> Vec<Entry> {
        let config = &self.config;
        match (broken_link(&config.cache), config.cache.read_dir()) {
            (Some(problem), _) => tracing::warn!("{problem}"),
            (None, Err(cause)) if cause.kind() != std::io::ErrorKind::NotFound => {
                tracing::warn!(
                    "cannot list the downloads in {}: {cause}; check HF_HOME",
                    config.cache.display()
                );
            }
            _ => {}
        }
        let repos =
            children(&config.cache).into_iter().filter_map(|(name, _)| RepoId::from_folder_name(&name));
        let mut entries: Vec<_> =
            repos.flat_map(|repo| cached(&CachedRepo::new(&config.cache, &repo), &repo)).collect();
        entries.extend(ollama::list(&config.ollama));
        let publishers = config.lm_studio.iter().flat_map(|root| children(root));
        entries
            .extend(publishers.flat_map(|(_, path)| children(&path)).flat_map(|(_, path)| lm_studio(&path)));
        entries
    }
}

/// The models of one cached repository, each from the snapshot that would be used.
pub(crate) fn cached(cache: &CachedRepo, repo: &RepoId) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    let of_main = cache.snapshots_of(None);
    let mut others = cache.snapshots();
    others.retain(|other| of_main.iter().all(|snapshot| snapshot.commit != other.commit));
    let revision_of =
        |snapshot: &Snapshot| cache.refs_to(&snapshot.commit).pop().unwrap_or(snapshot.commit.clone());
    let others = others.iter().map(|snapshot| (snapshot, Some(revision_of(snapshot))));
    for (snapshot, revision) in of_main.iter().map(|snapshot| (snapshot, None)).chain(others) {
        let folder = &snapshot.folder;
        let listing = snapshot.listing().unwrap_or_else(|| files_on_disk(folder));
        for (quant, plan) in Plan::all(&listing, folder) {
            let partial = |name: &str| Some(cache.partial_blob(listing.checksum(name)?));
            let size_of = |name: &str| size(&folder.join(name)).or_else(|| size(&partial(name)?));
            // An mmproj file is shared, and is no sign of this model.
            if plan.text.iter().chain(&plan.weights).all(|name| size_of(name).is_none()) {
                continue;
            }
            let name = HubName { repo: repo.clone(), revision: revision.clone(), quant }.to_string();
            let size = plan.files().filter_map(size_of).sum();
            let complete = !plan.weights.is_empty() && plan.is_complete(&listing, folder);
            let entry = Entry { name, path: plan.path(folder), size, source: Source::HuggingFace, complete };
            match entries.iter_mut().find(|newer| newer.name == entry.name) {
                Some(newer) if complete && !newer.complete => *newer = entry,
                Some(_) => {}
                None => entries.push(entry),
            }
        }
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    entries
}

/// LM Studio keeps plain files under `PUBLISHER/MODEL`, so a model's name is its path.
fn lm_studio(folder: &Path) -> Vec<Entry> {
    let listing = files_on_disk(folder);
    let entry = |(_, plan): (_, Plan)| {
        let (path, complete) =
            (plan.path(folder), !plan.weights.is_empty() && plan.is_complete(&listing, folder));
        let size = plan.files().filter_map(|name| size(&folder.join(name))).sum();
        Entry { name: path.display().to_string(), path, size, source: Source::LmStudio, complete }
    };
    Plan::all(&listing, folder).into_iter().map(entry).collect()
}

fn size(path: &Path) -> Option<u64> {
    Some(std::fs::metadata(path).ok()?.len())
}
