//! From a hub name to files on disk: the cache first, then the hub.

use std::path::PathBuf;
use std::time::Duration;

use crate::cache::{CachedRepo, Snapshot, files_on_disk, is_present};
use crate::client::Client;
use crate::download::Downloader;
use crate::error::broken_link;
use crate::listing::{Listing, commit_of};
use crate::name::{MAIN, is_default_tag};
use crate::plan::{CONFIG, DIFFUSERS_TOKENIZER, Form, Plan, is_diffusers_config, is_pickle, read_from};
use crate::{
    Config, Entry, Error, FileHead, HubName, Observer, Parts, Preview, Progress, Result, gguf, list,
};

/// How long a model that can run waits for the hub to say whether it has more.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Fetch<'a> {
    config: &'a Config,
    name: HubName,
    parts: Parts,
    cache: CachedRepo,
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
    pub fn new(config: &'a Config, name: &HubName, parts: Parts) -> Self {
        let name = HubName { quant: name.quant.clone().filter(|tag| !is_default_tag(tag)), ..name.clone() };
        Self { config, cache: CachedRepo::new(&config.cache, &name.repo), name, parts }
    }

    pub fn resolve(&self, observer: &mut dyn Observer) -> Result<PathBuf> {
        let Some((snapshot, path, state)) = self.cached() else { return self.pull(observer) };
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
                let (name, names, path) = (&self.name, names.join(" or "), path.display());
                let refusal = |cause: String| {
                    format!(
                        "the cached {name} has no {names}, and only the hub can tell whether it should: {cause}. To run \
                         it as it is, name its folder, {path}"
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
        let (client, revision) =
            (Client::new(self.config, &self.name.repo)?, self.name.revision.as_deref().unwrap_or(MAIN));
        let snapshot = self.cache.snapshot(commit_of(&client, revision)?);
        let listing = match Listing::fetch(&client, &snapshot.commit) {
            // Some mirrors list only branches. Files still come by commit, and are checked against the list.
            Err(Error::NotFound(_)) => Listing::fetch(&client, revision)?,
            listing => listing?,
        };
        let path = self.complete(&client, &snapshot, &listing, self.name.revision.is_none(), observer)?;
        // Last, so that an interrupted update leaves the older revision in use.
        self.cache.set_ref(revision, &snapshot.commit)?;
        Ok(path)
    }

    /// Fetches what a snapshot lacks of its own commit. The list of files is asked for with `patience`.
    fn top_up(&self, snapshot: &Snapshot, patience: &Config, observer: &mut dyn Observer) -> Result<PathBuf> {
        let listing = Listing::fetch(&Client::new(patience, &self.name.repo)?, &snapshot.commit)?;
        self.complete(&Client::new(self.config, &self.name.repo)?, snapshot, &listing, false, observer)
    }

    /// The snapshot that holds the model, and the model's path.
    fn cached(&self) -> Option<(Snapshot<'_>, PathBuf, State)> {
        self.cache.snapshots_of(self.name.revision.as_deref()).into_iter().find_map(|snapshot| {
            let noted = snapshot.listing();
            let is_noted = noted.is_some();
            let listing = noted.unwrap_or_else(|| files_on_disk(&snapshot.folder));
            let plan = Plan::new(&listing, &self.name, self.parts, &read_from(&snapshot.folder)).ok()?;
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
            let path = plan.path(&snapshot.folder);
            is_usable.then_some((snapshot, path, state))
        })
    }

    /// What the files on disk tell, with no list of those on the hub.
    fn state_on_disk(&self, snapshot: &Snapshot, on_disk: &Listing, plan: &Plan) -> State {
        let is_whole = match plan.form {
            Form::Gguf => gguf::has_exactly(on_disk, self.name.quant.as_deref()),
            Form::Loose => self.name.quant.is_some(),
            Form::Diffusers => self.parts == Parts::Vae || on_disk.has(DIFFUSERS_TOKENIZER),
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
        let downloader = Downloader { client, snapshot };
        let read = |name: &str| downloader.text(name, &listing.files[name]);
        let plan = Plan::new(listing, &self.name, self.parts, &read)?;
        let is_missing = |name: &str| !is_present(&snapshot.path(name), listing.files[name].size);

        if plan.lacking.is_some() || plan.weights.iter().any(|name| is_missing(name)) {
            let head = || {
                let name = &plan.weights[0];
                FileHead { downloader: &downloader, name, file: &listing.files[name], bytes: Vec::new() }
            };
            let files: Vec<_> = plan.text.iter().map(String::as_str).collect();
            let verdict = match plan.form {
                Form::Gguf => observer.check(Preview::Gguf(head())),
                Form::Loose if is_pickle(&plan.weights[0]) => observer.check(Preview::Pickle(head())),
                Form::Loose => observer.check(Preview::Safetensors(head())),
                Form::Folder => {
                    observer.check(Preview::Folder { config: &read(CONFIG)?, files: &files, weights: head() })
                }
                Form::Diffusers => {
                    let names = files.into_iter().filter(|name| is_diffusers_config(name));
                    let configs = names.map(|name| Ok((name, read(name)?))).collect::<Result<Vec<_>>>()?;
                    observer.check(Preview::Diffusers { configs: &configs })
                }
            };
            // A failure to fetch the head is not the caller's refusal.
            verdict
                .map_err(|refusal| refusal.downcast::<Error>().map_or_else(Error::Refused, |error| *error))?;
        }
        if let Some(name) = &plan.lacking {
            return Err(Error::NotFound(format!("{} lacks {name}; use another upload", self.name.repo)));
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
        let describe = |entry: Entry| entry.name + if entry.complete { "" } else { " (incomplete)" };
        let held = Vec::from_iter(list::cached(&self.cache, &self.name.repo).into_iter().map(describe));
        let held = if held.is_empty() { "nothing of it".into() } else { held.join(", ") };
        let (name, cache, (reason, remedy)) = (&self.name, self.config.cache.display(), self.why_offline());
        Error::Offline(format!(
            "cannot download {name} while {reason}, and the cache at {cache} holds {held}; {remedy}"
        ))
    }

    /// The reason, and its remedy.
    fn why_offline(&self) -> (&'static str, String) {
        if self.config.download {
            ("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set", "unset it to download".into())
        } else {
            (
                "downloads are off",
                format!("turn on the option `download`, or run `pewter pull {}`", self.name),
            )
        }
    }
}
