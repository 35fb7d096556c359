//! From a hub name to files on disk: the cache first, then the hub.

use std::path::PathBuf;
use std::time::Duration;

use crate::cache::{CachedRepo, Snapshot, files_on_disk, is_present};
use crate::client::Client;
use crate::download::Downloader;
use crate::error::broken_link;
use crate::listing::{Listing, commit_of};
use crate::name::{MAIN, is_default_tag};
use crate::plan::{CONFIG, Form, Plan, read_from};
use crate::{
    Config, Error, FileHead, ModelName, Observer, Parts, Preview, Progress, RepoId, Result, diffusers, gguf,
    list, loose,
};

/// How long a model that can run waits for the hub to say whether it has more.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Fetch<'a> {
    config: &'a Config,
    repo: &'a RepoId,
    /// `None` for `main`.
    revision: Option<&'a str>,
    quant: Option<&'a str>,
    parts: Parts,
    cache: CachedRepo,
}

/// A model whose files are in the cache.
struct Cached {
    path: PathBuf,
    commit: String,
    state: State,
}

/// Another tool may have fetched only some of a model's files, and left no list of them all.
enum State {
    Whole,
    /// Its answers are right, but the hub may have files for pictures and sound, or a better match for the name.
    Usable,
    /// The hub may have these files, which would change its answers.
    MayLack(Vec<&'static str>),
}

impl<'a> Fetch<'a> {
    pub fn new(
        config: &'a Config,
        repo: &'a RepoId,
        revision: Option<&'a str>,
        quant: Option<&'a str>,
        parts: Parts,
    ) -> Self {
        let quant = quant.filter(|tag| !is_default_tag(tag));
        Self { config, repo, revision, quant, parts, cache: CachedRepo::new(&config.cache, repo) }
    }

    pub fn resolve(&self, observer: &mut dyn Observer) -> Result<PathBuf> {
        let Some(Cached { path, commit, state }) = self.cached() else { return self.pull(observer) };
        let snapshot = self.cache.snapshot(commit);
        match state {
            State::Whole => Ok(path),
            State::Usable if !self.config.may_connect() => Ok(path),
            State::Usable => {
                let timeout = self.config.timeout.min(CONFIRM_TIMEOUT);
                let hasty = Config { attempts: 1, timeout, ..self.config.clone() };
                self.top_up(&snapshot, &hasty, observer).or_else(|error| match error {
                    Error::Cancelled | Error::Refused(_) => Err(error),
                    _ => {
                        tracing::warn!("using {} from the cache: {error}", path.display());
                        Ok(path)
                    }
                })
            }
            State::MayLack(names) => {
                let refusal = |cause: String| {
                    format!(
                        "the cached {} has no {}, and only the hub can tell whether it should: {cause}. To run it \
                         as it is, name its folder, {}",
                        self.name(),
                        names.join(" or "),
                        path.display()
                    )
                };
                if !self.config.may_connect() {
                    let (reason, remedy) = self.why_offline();
                    return Err(Error::Offline(refusal(format!("{reason}; {remedy}"))));
                }
                let completed = match self.top_up(&snapshot, self.config, observer) {
                    // The commit is gone, or a mirror lists only branches.
                    Err(Error::NotFound(_)) => self.pull(observer),
                    completed => completed,
                };
                completed.map_err(|error| match error {
                    Error::Denied(cause) => Error::Denied(refusal(cause)),
                    Error::Network(cause) => Error::Network(refusal(cause)),
                    Error::NotFound(cause) => Error::NotFound(refusal(cause)),
                    other => other,
                })
            }
        }
    }

    pub fn pull(&self, observer: &mut dyn Observer) -> Result<PathBuf> {
        if !self.config.may_connect() {
            return Err(self.offline());
        }
        let (client, revision) = (Client::new(self.config, self.repo)?, self.revision.unwrap_or(MAIN));
        let snapshot = self.cache.snapshot(commit_of(&client, self.repo, revision)?);
        let listing = match Listing::fetch(&client, self.repo, &snapshot.commit) {
            // Some mirrors list only branches. Files still come by commit, and are checked against the list.
            Err(Error::NotFound(_)) => Listing::fetch(&client, self.repo, revision)?,
            listing => listing?,
        };
        let path = self.complete(&client, &snapshot, &listing, self.revision.is_none(), observer)?;
        // Last, so that an interrupted update leaves the older revision in use.
        self.cache.set_ref(revision, &snapshot.commit)?;
        Ok(path)
    }

    /// Fetches what a snapshot lacks of its own commit. The list of files is asked for with `patience`.
    fn top_up(&self, snapshot: &Snapshot, patience: &Config, observer: &mut dyn Observer) -> Result<PathBuf> {
        let listing = Listing::fetch(&Client::new(patience, self.repo)?, self.repo, &snapshot.commit)?;
        self.complete(&Client::new(self.config, self.repo)?, snapshot, &listing, false, observer)
    }

    fn cached(&self) -> Option<Cached> {
        self.cache.snapshots_of(self.revision).into_iter().find_map(|snapshot| {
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
            let state = match is_noted {
                false => self.state_on_disk(&snapshot, &listing, &plan),
                true if plan.has_media_files(&listing, &snapshot.folder) => State::Whole,
                true => State::Usable,
            };
            is_usable.then(|| Cached { path: plan.path(&snapshot.folder), state, commit: snapshot.commit })
        })
    }

    /// What the files on disk tell, with no list of those on the hub.
    fn state_on_disk(&self, snapshot: &Snapshot, on_disk: &Listing, plan: &Plan) -> State {
        let is_whole = match plan.form {
            Form::Gguf => gguf::has_exactly(on_disk, self.quant),
            Form::Loose => self.quant.is_some(),
            Form::Diffusers => self.parts == Parts::Vae || on_disk.has(diffusers::TOKENIZER),
            Form::Folder => {
                let has_inline_template = read_from(&snapshot.folder)("tokenizer_config.json")
                    .is_ok_and(|text| text.contains("\"chat_template\""));
                let mut names = vec!["tokenizer_config.json"];
                // A model of sentence-transformers only embeds.
                let generates = self.parts != Parts::NoWeights && !on_disk.has("modules.json");
                names.extend(generates.then_some("generation_config.json"));
                names.extend((!has_inline_template).then_some("chat_template.jinja"));
                names.retain(|name| !on_disk.has(name) && !snapshot.is_known_absent(name));
                return match names[..] {
                    [] => State::Whole,
                    // Without a template, a conversation is refused.
                    ["chat_template.jinja"] => State::Usable,
                    _ => State::MayLack(names),
                };
            }
        };
        if is_whole { State::Whole } else { State::Usable }
    }

    fn complete(
        &self,
        client: &Client,
        snapshot: &Snapshot,
        listing: &Listing,
        is_main: bool,
        observer: &mut dyn Observer,
    ) -> Result<PathBuf> {
        let downloader = Downloader { client, repo: self.repo, snapshot, symlinks: self.config.symlinks };
        let read = |name: &str| downloader.text(name, &listing.files[name]);
        let plan = Plan::new(listing, self.repo, self.quant, self.parts, read)?;
        let is_missing = |name: &str| !is_present(&snapshot.path(name), listing.files[name].size);

        if plan.lacking.is_some() || plan.weights.iter().any(|name| is_missing(name)) {
            let head = || {
                let name = &plan.weights[0];
                FileHead { downloader: &downloader, name, file: &listing.files[name], bytes: Vec::new() }
            };
            let files: Vec<_> = plan.text.iter().map(String::as_str).collect();
            let verdict = match plan.form {
                Form::Gguf => observer.check(Preview::Gguf(head())),
                Form::Loose if loose::is_pickle(&plan.weights[0]) => observer.check(Preview::Pickle(head())),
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

        let missing: Vec<_> =
            plan.files().filter(|name| is_missing(name)).map(|name| (name, &listing.files[name])).collect();
        // A model that turns out to be whole runs from a cache that cannot be written.
        snapshot
            .prepare(listing, is_main)
            .or_else(|error| if missing.is_empty() { Ok(()) } else { Err(error) })?;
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
        let entries = list::cached(&self.cache, self.repo);
        let held: Vec<_> = entries
            .iter()
            .map(|entry| format!("{}{}", entry.name, if entry.complete { "" } else { " (incomplete)" }))
            .collect();
        let held = if held.is_empty() { "nothing of it".into() } else { held.join(", ") };
        let (reason, remedy) = self.why_offline();
        Error::Offline(format!(
            "cannot download {} while {reason}, and the cache at {} holds {held}; {remedy}",
            self.name(),
            self.config.cache.display()
        ))
    }

    /// The reason, and its remedy.
    fn why_offline(&self) -> (&'static str, String) {
        if self.config.download {
            ("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set", "unset it to download".into())
        } else {
            (
                "downloads are off",
                format!("turn on the option `download`, or run `pewter pull {}`", self.name()),
            )
        }
    }

    fn name(&self) -> ModelName {
        let [revision, quant] = [self.revision, self.quant].map(|part| part.map(String::from));
        ModelName::Hub { repo: self.repo.clone(), revision, quant }
    }
}
