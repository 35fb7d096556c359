//! What `-m` takes.

use std::ffi::OsStr;
use std::fmt;
use std::io::ErrorKind::PermissionDenied;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use crate::error::broken_link;
use crate::{Error, Result};

pub(crate) const MAIN: &str = "main";
const EXTENSIONS: [&str; 5] = [".gguf", ".safetensors", ".pth", ".bin", ".json"];

/// A model as a user names it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelName {
    /// A file or folder that exists.
    Path(PathBuf),
    Hub(HubName),
    /// What follows `ollama:`.
    Ollama(String),
}

/// `org/name`, or `org/name:Q8_0` for one GGUF of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HubName {
    pub repo: RepoId,
    /// A branch, tag or commit other than `main`, written as `org/name@REVISION`.
    pub revision: Option<String>,
    /// A quantisation, or the name of a GGUF or safetensors file.
    pub quant: Option<String>,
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
                let remedy = "check the permissions of its folders";
                return Err(Error::NotFound(format!("cannot open {}: {cause}; {remedy}", path.display())));
            }
            _ => {}
        }
        if let Some(problem) = broken_link(path) {
            return Err(Error::NotFound(problem));
        }
        let text = path.to_str().ok_or_else(|| missing(FORMS))?;
        if let Some(name) = text.strip_prefix("ollama:") {
            let unnamed =
                || Error::Name("no name follows ollama:; `pewter list` shows Ollama's models".into());
            return (!name.is_empty()).then(|| Self::Ollama(name.into())).ok_or_else(unnamed);
        }
        let address = text.strip_prefix("https://").unwrap_or(text);
        if let Some(id) = address.strip_prefix("hf.co/").or_else(|| address.strip_prefix("huggingface.co/")) {
            let wrong = || Error::Name(format!("{text} is not a repository's address; {FORMS}"));
            return HubName::page(id).map(Self::Hub).ok_or_else(wrong);
        }
        let hub = HubName::parse(text).ok_or_else(|| missing(FORMS))?;
        let (owner, name) = hub.repo.0.split_once('/').unwrap_or_default();
        if is_file_name(name) || Path::new(owner).is_dir() {
            let advice = format!("check the path, or write hf.co/{text} if you mean a model on the hub");
            return Err(missing(&advice));
        }
        Ok(Self::Hub(hub))
    }
}

impl HubName {
    /// What follows the host in a browser's address for a repository, a revision or a file.
    fn page(path: &str) -> Option<Self> {
        let path = path.split('?').next()?.trim_end_matches('/');
        let (owner, name, revision, file) = match Vec::from_iter(path.splitn(5, '/'))[..] {
            [owner, name, "tree" | "commit", revision] => (owner, name, revision, None),
            [owner, name, "blob" | "resolve", revision, file] => (owner, name, revision, Some(file)),
            _ => return Self::parse(path),
        };
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
        Self::checked(&format!("{owner}/{name}"), Some(&decoded(revision)), file.map(decoded).as_deref())
    }

    /// The revision may come before the tag or after it.
    fn parse(text: &str) -> Option<Self> {
        let (id, quant) = text.split_once(':').map_or((text, None), |(id, quant)| (id, Some(quant)));
        let after_tag = quant.filter(|quant| !is_file_name(quant)).and_then(|quant| quant.rsplit_once('@'));
        match (id.split_once('@'), after_tag) {
            (Some((repo, revision)), _) => Self::checked(repo, Some(revision), quant),
            (None, Some((quant, revision))) => Self::checked(id, Some(revision), Some(quant)),
            (None, None) => Self::checked(id, None, quant),
        }
    }

    fn checked(repo: &str, revision: Option<&str>, quant: Option<&str>) -> Option<Self> {
        // A revision becomes a path under `refs`.
        (quant != Some("") && revision.is_none_or(stays_inside)).then_some(Self {
            repo: RepoId::new(repo)?,
            revision: revision.filter(|&revision| revision != MAIN).map(String::from),
            quant: quant.map(String::from),
        })
    }
}

fn is_file_name(name: &str) -> bool {
    EXTENSIONS.iter().any(|end| name.to_lowercase().ends_with(end))
}

/// As in llama.cpp and Ollama, `:latest` is the model that no tag gives.
pub(crate) fn is_default_tag(tag: &str) -> bool {
    tag.eq_ignore_ascii_case("latest")
}

const FORMS: &str = "a model is a folder, a GGUF file, org/name, org/name:Q8_0 or ollama:name";

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Hub(name) => name.fmt(f),
            Self::Ollama(name) => write!(f, "ollama:{name}"),
        }
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.repo.fmt(f)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))?;
        self.quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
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
