//! What `-m` takes.

use std::ffi::OsStr;
use std::fmt;
use std::io::ErrorKind::PermissionDenied;
use std::path::{Path, PathBuf};

use crate::error::broken_link;
use crate::{Error, Result};

/// A model as a user names it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelName {
    /// A file or folder that exists.
    Path(PathBuf),
    /// `org/name`, or `org/name:Q8_0` for one GGUF of it. The name of a GGUF or safetensors file serves as
    /// `quant` too.
    Hub { repo: RepoId, quant: Option<String> },
    /// What follows `ollama:`.
    Ollama(String),
}

impl ModelName {
    /// A path that exists wins. What looks like a mistyped path is an error, never a hub id;
    /// `hf.co/org/name` always means the hub.
    pub fn parse(name: impl AsRef<OsStr>) -> Result<Self> {
        let path = Path::new(&name);
        let missing =
            |advice: &str| Error::NotFound(format!("no such file or folder: {}; {advice}", path.display()));
        if path.as_os_str().is_empty() {
            return Err(Error::Name(format!("the model's name is empty; {FORMS}")));
        }
        match path.try_exists() {
            Ok(true) => return Ok(Self::Path(path.to_owned())),
            // In a working folder that is closed to us, every name is denied, that of a hub model too.
            Err(cause)
                if cause.kind() == PermissionDenied && (path.is_absolute() || Path::new(".").exists()) =>
            {
                return Err(Error::NotFound(format!(
                    "cannot open {}: {cause}; check the permissions of its folders",
                    path.display()
                )));
            }
            _ => {}
        }
        if let Some(problem) = broken_link(path) {
            return Err(Error::NotFound(problem));
        }
        let text = path.to_str().ok_or_else(|| missing(FORMS))?;
        match text.strip_prefix("ollama:") {
            Some("") => {
                return Err(Error::Name(
                    "no name follows ollama:; `pewter list` shows Ollama's models".into(),
                ));
            }
            Some(name) => return Ok(Self::Ollama(name.to_owned())),
            None => {}
        }
        let address = text.strip_prefix("https://").unwrap_or(text);
        if let Some(id) = address.strip_prefix("hf.co/").or_else(|| address.strip_prefix("huggingface.co/")) {
            return Self::page(id)
                .ok_or_else(|| Error::Name(format!("{text} is not a repository's address; {FORMS}")));
        }
        let Some(Self::Hub { repo, quant }) = Self::hub(text) else { return Err(missing(FORMS)) };
        let (owner, name) = repo.parts();
        let is_file_name =
            [".gguf", ".safetensors", ".bin", ".json"].iter().any(|end| name.to_lowercase().ends_with(end));
        if is_file_name || Path::new(owner).is_dir() {
            return Err(missing(&format!(
                "check the path, or write hf.co/{text} if you mean a model on the hub"
            )));
        }
        Ok(Self::Hub { repo, quant })
    }

    /// What follows the host in a browser's address for a repository, or for a file on its main branch.
    fn page(path: &str) -> Option<Self> {
        let path = path.split('?').next()?.trim_end_matches('/');
        match Vec::from_iter(path.splitn(5, '/'))[..] {
            [owner, name, "tree", "main"] => Self::hub(&format!("{owner}/{name}")),
            [owner, name, "blob" | "resolve", "main", file] => Self::hub(&format!("{owner}/{name}:{file}")),
            _ => Self::hub(path),
        }
    }

    fn hub(text: &str) -> Option<Self> {
        let (repo, quant) = match text.split_once(':') {
            Some((_, "")) => return None,
            Some((repo, quant)) => (repo, Some(quant.to_owned())),
            None => (text, None),
        };
        Some(Self::Hub { repo: RepoId::new(repo)?, quant })
    }
}

const FORMS: &str = "a model is a folder, a GGUF file, org/name, org/name:Q8_0 or ollama:name";

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Hub { repo, quant: None } => repo.fmt(f),
            Self::Hub { repo, quant: Some(quant) } => write!(f, "{repo}:{quant}"),
            Self::Ollama(name) => write!(f, "ollama:{name}"),
        }
    }
}

/// `org/name`, in the characters that the hub allows: safe in a URL and in a folder's name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RepoId(String);

impl RepoId {
    pub(crate) fn new(text: &str) -> Option<Self> {
        let valid = |part: &str| {
            (1..=96).contains(&part.len())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
                && !part.starts_with(['-', '.'])
                && !part.ends_with(['-', '.'])
                && !part.contains("--")
                && !part.contains("..")
        };
        let (owner, name) = text.split_once('/')?;
        (valid(owner) && valid(name)).then(|| Self(text.to_owned()))
    }

    pub(crate) fn from_folder_name(folder: &str) -> Option<Self> {
        Self::new(&folder.strip_prefix("models--")?.replacen("--", "/", 1))
    }

    pub(crate) fn folder_name(&self) -> String {
        format!("models--{}", self.0.replace('/', "--"))
    }

    fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether a name from outside stays inside the folder that it is joined to, on every system.
pub(crate) fn stays_inside(relative: &str) -> bool {
    relative.split('/').all(|part| {
        // Windows drops trailing dots and spaces, and this rules out `.` and `..` too.
        !part.is_empty()
            && !part.ends_with(['.', ' '])
            && !part.contains(|c: char| c == '\\' || c == ':' || c.is_control())
    })
}
