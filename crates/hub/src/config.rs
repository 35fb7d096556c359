//! The settings, and the variables and files that they are read from.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use crate::proxy::Proxies;

const ENDPOINT: &str = "https://huggingface.co";
const NO_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

/// Where models are kept and how the hub is reached. It holds the token, so it is not `Debug`.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The Hugging Face cache: the folder that holds `models--org--name`.
    pub cache: PathBuf,
    pub endpoint: String,
    /// Sent to `endpoint` and nowhere else.
    pub token: Option<String>,
    /// Never use the network.
    pub offline: bool,
    /// False when the calling program, rather than its user, has ruled the network out.
    pub download: bool,
    /// The variable that rules out the user's token, if one does.
    pub(crate) token_withheld_by: Option<&'static str>,
    pub(crate) proxies: Proxies,
    /// False to put files themselves in a snapshot, and not links to blobs.
    pub symlinks: bool,
    /// How long a connection may stay silent.
    pub timeout: Duration,
    /// How many tries in a row may fail without a new byte.
    pub attempts: u32,
    /// The wait after the first failure. It doubles each time.
    pub retry_delay: Duration,
    /// Ollama's model folders.
    pub ollama: Vec<PathBuf>,
    /// LM Studio's model folders.
    pub lm_studio: Vec<PathBuf>,
}

impl Config {
    /// The public hub and the given cache, with nothing taken from the environment.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            cache: cache.into(),
            endpoint: ENDPOINT.into(),
            token: None,
            offline: false,
            download: true,
            token_withheld_by: None,
            proxies: Proxies::default(),
            symlinks: true,
            timeout: Duration::from_secs(30),
            attempts: 4,
            retry_delay: Duration::from_millis(500),
            ollama: Vec::new(),
            lm_studio: Vec::new(),
        }
    }

    /// Reads the variables and the token file that Python's `huggingface_hub` reads, and `OLLAMA_MODELS`.
    pub fn from_env() -> Self {
        Self::from_variables(std::env::home_dir().unwrap_or_default(), |name| std::env::var_os(name))
    }

    pub(crate) fn may_connect(&self) -> bool {
        self.download && !self.offline
    }

    pub(crate) fn from_variables(home: PathBuf, lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let text = |name| trimmed(&lookup(name)?.to_string_lossy());
        let path = |name| {
            let path = lookup(name).filter(|value| !value.is_empty())?;
            let path = PathBuf::from(path.to_str().map_or(path.clone(), |path| expanded(path, &lookup)));
            Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home.join(rest)))
        };
        let hf_home = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or_else(|| home.join(".cache")).join("huggingface")
        });
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let mut config = Self::new(cache.unwrap_or_else(|| hf_home.join("hub")));
        config.endpoint = text("HF_ENDPOINT").unwrap_or(config.endpoint);
        let is_true = |value: Option<String>| {
            value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
        };
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token"));
        (config.token, config.token_withheld_by) = match text("HF_PROFILE") {
            _ if is_true(text(NO_TOKEN)) => (None, Some(NO_TOKEN)),
            Some(profile) => (profile_token(&token_file, &profile), Some("HF_PROFILE")),
            None => {
                let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
                (given.or_else(|| read_setting(&token_file)), None)
            }
        };
        config.offline = is_true(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE")));
        config.symlinks = !is_true(text("HF_HUB_DISABLE_SYMLINKS"));
        config.proxies = Proxies::from_variables(text);
        if let Some(value) = text("HF_HUB_DOWNLOAD_TIMEOUT") {
            match value.parse::<u32>() {
                Ok(seconds @ 1..) => config.timeout = Duration::from_secs(seconds.into()),
                _ => {
                    tracing::warn!("ignoring HF_HUB_DOWNLOAD_TIMEOUT={value}: it is not a number of seconds")
                }
            }
        }
        config.ollama = match path("OLLAMA_MODELS") {
            Some(folder) => vec![folder],
            // The second is where the Linux service keeps them.
            None => vec![home.join(".ollama/models"), "/usr/share/ollama/.ollama/models".into()],
        };
        config.lm_studio = lm_studio_folders(&home);
        config
    }
}

/// Replaces `$NAME` and `${NAME}` where that variable is set, as Python does. A Dockerfile or a service's
/// settings may leave them in a path.
fn expanded(path: &str, lookup: impl Fn(&str) -> Option<OsString>) -> OsString {
    let mut parts = path.split('$');
    let mut whole = OsString::from(parts.next().unwrap_or_default());
    for part in parts {
        let end = part.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, rest) = braced.unwrap_or_else(|| part.split_at(end.unwrap_or(part.len())));
        match lookup(name) {
            Some(value) => whole.extend([value, rest.into()]),
            None => whole.push(format!("${part}")),
        }
    }
    whole
}

/// `hf auth login` keeps each profile's token in a section of an INI file, beside the usual token's.
fn profile_token(token_file: &Path, profile: &str) -> Option<String> {
    let stored = read_setting(&token_file.with_file_name("stored_tokens"))?;
    let heading = format!("[oauth-{profile}]");
    let section = stored.lines().map(str::trim).skip_while(|line| *line != heading).skip(1);
    let mut settings =
        section.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    trimmed(settings.find(|(key, _)| key.trim() == "hf_token")?.1)
}

/// A small file's text, unless it is missing or empty.
fn read_setting(file: &Path) -> Option<String> {
    let text = String::from_utf8(std::fs::read(file).ok()?);
    trimmed(&text.inspect_err(|_| tracing::warn!("ignoring {}: save it as UTF-8", file.display())).ok()?)
}

fn trimmed(text: &str) -> Option<String> {
    let text = text.trim_start_matches('\u{feff}').trim();
    (!text.is_empty()).then(|| text.to_owned())
}

/// LM Studio's home folder may have been moved, and so may the models, in its settings.
fn lm_studio_folders(home: &Path) -> Vec<PathBuf> {
    let moved = read_setting(&home.join(".lmstudio-home-pointer")).map(PathBuf::from);
    let (mut folders, mut seen) = (Vec::new(), HashSet::new());
    for root in moved.into_iter().chain([home.join(".lmstudio"), home.join(".cache/lm-studio")]) {
        let settings = read_setting(&root.join("settings.json")).and_then(|text| text.parse::<Value>().ok());
        folders.extend(settings.unwrap_or_default()["downloadsFolder"].as_str().map(PathBuf::from));
        folders.push(root.join("models"));
    }
    folders
        .retain(|folder| folder.is_absolute() && folder.canonicalize().is_ok_and(|real| seen.insert(real)));
    folders
}
