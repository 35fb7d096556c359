use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const ENDPOINT: &str = "https://huggingface.co";

/// Where models are kept and how the hub is reached.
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
    /// Honour `ALL_PROXY`, `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.
    pub system_proxy: bool,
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
            system_proxy: false,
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
            let path = PathBuf::from(lookup(name).filter(|value| !value.is_empty())?);
            Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home.join(rest)))
        };
        let hf_home = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or_else(|| home.join(".cache")).join("huggingface")
        });
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let mut config = Self::new(cache.unwrap_or_else(|| hf_home.join("hub")));
        config.endpoint = text("HF_ENDPOINT").unwrap_or(config.endpoint);
        config.token = text("HF_TOKEN")
            .or_else(|| text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| saved_token(&path("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token"))));
        config.offline = text("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
        config.system_proxy = true;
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
        config.lm_studio = vec![home.join(".lmstudio/models"), home.join(".cache/lm-studio/models")];
        config
    }
}

fn saved_token(file: &Path) -> Option<String> {
    let text = String::from_utf8(std::fs::read(file).ok()?);
    trimmed(
        &text
            .inspect_err(|_| tracing::warn!("ignoring the token in {}: save it as UTF-8", file.display()))
            .ok()?,
    )
}

fn trimmed(text: &str) -> Option<String> {
    let text = text.trim_start_matches('\u{feff}').trim();
    (!text.is_empty()).then(|| text.to_owned())
}

/// Leaves the token out.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("cache", &self.cache)
            .field("endpoint", &self.endpoint)
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}
