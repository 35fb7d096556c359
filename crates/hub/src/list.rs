//! What is on this machine.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::cache::{CachedRepo, Snapshot, children, files_on_disk};
use crate::error::broken_link;
use crate::listing::Listing;
use crate::plan::{Form, Plan, read_from, safetensors_entry};
use crate::{Config, ModelName, Parts, RepoId, diffusers, gguf, loose, ollama};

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

pub(crate) fn all(config: &Config) -> Vec<Entry> {
    match (broken_link(&config.cache), config.cache.read_dir()) {
        (Some(problem), _) => tracing::warn!("{problem}"),
        (None, Err(cause)) if cause.kind() != std::io::ErrorKind::NotFound => {
            tracing::warn!("cannot list the downloads in {}: {cause}; check HF_HOME", config.cache.display());
        }
        _ => {}
    }
    let repos = children(&config.cache).into_iter().filter_map(|(name, _)| RepoId::from_folder_name(&name));
    let mut entries: Vec<_> =
        repos.flat_map(|repo| cached(&CachedRepo::new(&config.cache, &repo), &repo)).collect();
    entries.extend(ollama::list(&config.ollama));
    let publishers = config.lm_studio.iter().flat_map(|root| children(root));
    entries.extend(publishers.flat_map(|(_, path)| children(&path)).flat_map(|(_, path)| lm_studio(&path)));
    entries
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
        for (tag, plan, complete) in models(&listing, folder) {
            let partial = |name: &str| Some(cache.partial_blob(listing.files.get(name)?.checksum()?));
            let size_of = |name: &str| size(&folder.join(name)).or_else(|| size(&partial(name)?));
            // An mmproj file is shared, and is no sign of this model.
            if plan.text.iter().chain(&plan.weights).all(|name| size_of(name).is_none()) {
                continue;
            }
            let size = plan.files().filter_map(size_of).sum();
            let name =
                ModelName::Hub { repo: repo.clone(), revision: revision.clone(), quant: tag }.to_string();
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
    let entry = |(_, plan, complete): (_, Plan, _)| {
        let path = plan.path(folder);
        let size = plan.files().filter_map(|name| size(&folder.join(name))).sum();
        Entry { name: path.display().to_string(), path, size, source: Source::LmStudio, complete }
    };
    models(&files_on_disk(folder), folder).into_iter().map(entry).collect()
}

/// Each model that a listing offers: its tag, its files, and whether `folder` has them all.
pub(crate) fn models(listing: &Listing, folder: &Path) -> Vec<(Option<String>, Plan, bool)> {
    let mut models = Vec::new();
    if diffusers::is_repository(listing) {
        let plan = diffusers::plan(listing, Parts::All);
        let complete = plan.is_complete(listing, folder);
        models.push((None, plan, complete));
    } else if safetensors_entry(listing).is_some() {
        // Without its index, only a model's small files can be counted.
        let with_weights = Plan::folder(listing, Parts::All, read_from(folder));
        if let Ok(plan) = with_weights.or_else(|_| Plan::folder(listing, Parts::NoWeights, read_from(folder)))
        {
            let complete = !plan.weights.is_empty() && plan.is_complete(listing, folder);
            models.push((None, plan, complete));
        }
    }
    let variants = gguf::variants(listing);
    for variant in &variants {
        let plan = Plan::gguf(listing, variant);
        let complete = plan.is_complete(listing, folder);
        models.push((Some(variant.tag(&variants)), plan, complete));
    }
    let files = loose::files(listing);
    for &name in &files {
        let plan = Plan::of(Form::Loose, vec![name.to_owned()]);
        let complete = plan.is_complete(listing, folder);
        models.push((loose::tag(listing, &files, name), plan, complete));
    }
    models
}

fn size(path: &Path) -> Option<u64> {
    Some(std::fs::metadata(path).ok()?.len())
}
