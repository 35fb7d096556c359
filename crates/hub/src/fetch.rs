//! From a hub name to files on disk: the cache first, then the hub.

use std::path::PathBuf;
use std::time::Duration;

use crate::cache::{CachedRepo, Snapshot, files_on_disk, has_size};
use crate::client::Client;
use crate::download::Downloader;
use crate::error::broken_link;
use crate::listing::{Listing, newest_commit};
use crate::plan::{CONFIG, Form, Plan, read_from};
use crate::{
    Config, Error, FileHead, Observer, Parts, Preview, Progress, RepoId, Result, diffusers, gguf, list,
};

/// How long a model that can probably run waits for the hub to confirm that it is whole.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Fetch<'a> {
    config: &'a Config,
    repo: &'a RepoId,
    quant: Option<&'a str>,
    parts: Parts,
    cache: CachedRepo,
}

/// A model whose files are in the cache.
struct Cached {
    path: PathBuf,
    commit: String,
    /// False if another tool fetched it, left no listing, and may have skipped something, or if it lacks
    /// the files for pictures and sound.
    is_certain: bool,
}

impl<'a> Fetch<'a> {
    pub fn new(config: &'a Config, repo: &'a RepoId, quant: Option<&'a str>, parts: Parts) -> Self {
        Self { config, repo, quant, parts, cache: CachedRepo::new(&config.cache, repo) }
    }

    pub fn resolve(&self, observer: &mut dyn Observer) -> Result<PathBuf> {
        let Some(cached) = self.cached() else { return self.pull(observer) };
        if cached.is_certain || !self.config.may_connect() {
            return Ok(cached.path);
        }
        let hasty =
            Config { attempts: 1, timeout: self.config.timeout.min(CONFIRM_TIMEOUT), ..self.config.clone() };
        let snapshot = self.cache.snapshot(cached.commit);
        let listing = Client::new(&hasty, self.repo)
            .and_then(|client| Listing::fetch(&client, self.repo, &snapshot.commit));
        match listing.and_then(|listing| snapshot.prepare(&listing).map(|()| listing)) {
            Ok(listing) => {
                self.complete(&Client::new(self.config, self.repo)?, &snapshot, &listing, observer)
            }
            Err(error) => {
                tracing::warn!("using the cached {} as it is, though it may lack files: {error}", self.repo);
                Ok(cached.path)
            }
        }
    }

    pub fn pull(&self, observer: &mut dyn Observer) -> Result<PathBuf> {
        if !self.config.may_connect() {
            return Err(self.offline());
        }
        let client = Client::new(self.config, self.repo)?;
        let snapshot = self.cache.snapshot(newest_commit(&client, self.repo)?);
        let listing = match Listing::fetch(&client, self.repo, &snapshot.commit) {
            // Some mirrors list only branches. Files still come by commit, and are checked against the list.
            Err(Error::NotFound(_)) => Listing::fetch(&client, self.repo, "main")?,
            listing => listing?,
        };
        let path = self.complete(&client, &snapshot, &listing, observer)?;
        // Last, so that an interrupted update leaves the older revision in use.
        self.cache.set_main(&snapshot.commit)?;
        Ok(path)
    }

    /// Older snapshots count too: fetching one part of a repository moves `main` for all of them.
    fn cached(&self) -> Option<Cached> {
        self.cache.snapshots_of_main().into_iter().find_map(|snapshot| {
            let noted = snapshot.listing();
            let is_noted = noted.is_some();
            let listing = noted.unwrap_or_else(|| files_on_disk(&snapshot.folder));
            let plan =
                Plan::new(&listing, self.repo, self.quant, self.parts, read_from(&snapshot.folder)).ok()?;
            let is_usable = plan.is_complete(&listing, &snapshot.folder)
                && (is_noted
                    || plan.form != Form::Folder
                    || listing.has("tokenizer.json")
                    || snapshot.is_known_absent("tokenizer.json"));
            is_usable.then(|| Cached {
                path: plan.path(&snapshot.folder),
                is_certain: plan.has_media_files(&listing, &snapshot.folder)
                    && (is_noted || self.lacks_nothing(&snapshot, &listing, &plan)),
                commit: snapshot.commit,
            })
        })
    }

    /// Whether the files on disk are enough to tell that the hub has nothing to add.
    fn lacks_nothing(&self, snapshot: &Snapshot, on_disk: &Listing, plan: &Plan) -> bool {
        match plan.form {
            Form::Gguf => {
                return self.quant.is_some() || gguf::variants(on_disk).iter().any(gguf::Variant::is_default);
            }
            Form::Loose => return self.quant.is_some(),
            Form::Diffusers => return self.parts == Parts::Vae || on_disk.has(diffusers::TOKENIZER),
            Form::Folder => {}
        }
        let is_settled = |name| on_disk.has(name) || snapshot.is_known_absent(name);
        let has_inline_template = || {
            read_from(&snapshot.folder)("tokenizer_config.json")
                .is_ok_and(|text| text.contains("\"chat_template\""))
        };
        is_settled("generation_config.json")
            && is_settled("tokenizer_config.json")
            && (is_settled("chat_template.jinja") || has_inline_template())
    }

    fn complete(
        &self,
        client: &Client,
        snapshot: &Snapshot,
        listing: &Listing,
        observer: &mut dyn Observer,
    ) -> Result<PathBuf> {
        let downloader = Downloader { client, repo: self.repo, snapshot };
        let read = |name: &str| downloader.text(name, &listing.files[name]);
        let plan = Plan::new(listing, self.repo, self.quant, self.parts, read)?;
        let is_missing = |name: &str| !has_size(&snapshot.path(name), listing.files[name].size);

        if plan.lacking.is_some() || plan.weights.iter().any(|name| is_missing(name)) {
            let head = || {
                let name = &plan.weights[0];
                FileHead { downloader: &downloader, name, file: &listing.files[name], bytes: Vec::new() }
            };
            let files: Vec<_> = plan.text.iter().map(String::as_str).collect();
            let verdict = match plan.form {
                Form::Gguf => observer.check(Preview::Gguf(head())),
                Form::Loose => observer.check(Preview::Safetensors(head())),
                Form::Folder => {
                    observer.check(Preview::Folder { config: &read(CONFIG)?, files: &files, weights: head() })
                }
                Form::Diffusers => {
                    let names = files.into_iter().filter(|name| diffusers::is_config(name));
                    let configs = names.map(|name| Ok((name, read(name)?))).collect::<Result<Vec<_>>>()?;
                    observer.check(Preview::Diffusers { configs: &configs })
                }
            };
            // A failure to fetch the head is not the caller's refusal.
            verdict
                .map_err(|refusal| refusal.downcast::<Error>().map_or_else(Error::Refused, |error| *error))?;
        }
        if let Some(name) = &plan.lacking {
            return Err(Error::NotFound(format!("{} lacks {name}; use another upload", self.repo)));
        }

        snapshot.prepare(listing)?;
        let missing: Vec<_> =
            plan.files().filter(|name| is_missing(name)).map(|name| (name, &listing.files[name])).collect();
        let total = missing.iter().fold(0, |sum: u64, (_, file)| sum.saturating_add(file.size));
        let mut finished = 0;
        for (name, file) in missing {
            downloader.store(name, file, &mut |done| {
                let flow = observer.progress(Progress { file: name, done: finished + done, total });
                flow.continue_value().ok_or(Error::Cancelled)
            })?;
            finished += file.size;
        }
        Ok(plan.path(&snapshot.folder))
    }

    fn offline(&self) -> Error {
        if let Some(problem) = broken_link(&self.cache.folder) {
            return Error::NotFound(problem);
        }
        let name = crate::ModelName::Hub { repo: self.repo.clone(), quant: self.quant.map(String::from) };
        let entries = list::cached(&self.cache, self.repo);
        let held: Vec<_> = entries
            .iter()
            .map(|entry| format!("{}{}", entry.name, if entry.complete { "" } else { " (incomplete)" }))
            .collect();
        let held = if held.is_empty() { "nothing of it".into() } else { held.join(", ") };
        let (reason, remedy) = if self.config.download {
            ("HF_HUB_OFFLINE is set", "unset HF_HUB_OFFLINE to download it".into())
        } else {
            ("downloads are off", format!("turn on the option `download`, or run `pewter pull {name}`"))
        };
        Error::Offline(format!(
            "cannot download {name} while {reason}, and the cache at {} holds {held}; {remedy}",
            self.config.cache.display()
        ))
    }
}
