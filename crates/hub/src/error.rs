use std::io;
use std::path::{Path, PathBuf};

use crate::Refusal;

/// Why a model could not be found, downloaded or removed. Each message names the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Not a model's name, or the wrong kind of name for the request.
    #[error("{0}")]
    Name(String),
    /// No such path, repository, quantisation or download.
    #[error("{0}")]
    NotFound(String),
    /// The hub wants a token, or another one.
    #[error("{0}")]
    Denied(String),
    /// A download is needed and the configuration rules it out.
    #[error("{0}")]
    Offline(String),
    /// The hub could not be reached, or kept failing.
    #[error("{0}")]
    Network(String),
    /// What the hub sent, or what is on disk, is not what it should be.
    #[error("{0}")]
    Corrupt(String),
    /// Another process is downloading the model.
    #[error("{0}")]
    Busy(String),
    /// What [`Observer::check`](crate::Observer::check) returned.
    #[error("{0}")]
    Refused(Refusal),
    /// [`Observer::progress`](crate::Observer::progress) ended the download.
    #[error("the download was cancelled; what has arrived is kept, and the next one resumes from there")]
    Cancelled,
    #[error("cannot use {}: {cause}{}", path.display(), remedy(cause))]
    Io { path: PathBuf, cause: io::Error },
}

pub type Result<T> = std::result::Result<T, Error>;

fn remedy(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        StorageFull | QuotaExceeded => {
            "; the disk is full: free some space and run this again to resume, or set HF_HOME to a larger disk"
        }
        FileTooLarge => "; the disk or `ulimit -f` allows no file of this size: set HF_HOME to another disk",
        PermissionDenied | ReadOnlyFilesystem | NotADirectory => {
            "; set HF_HOME to a folder that you can write to"
        }
        _ => "",
    }
}

/// For `map_err`: names the path that an operation failed on.
pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Error + '_ {
    move |cause| Error::Io { path: path.to_owned(), cause }
}

/// Says so if `path` is, or lies behind, a link to nothing. The system's error would not mention the link.
pub(crate) fn broken_link(path: &Path) -> Option<String> {
    let is_absent = |link: &&Path| matches!(link.try_exists(), Ok(false));
    let (link, target) =
        path.ancestors().take_while(is_absent).find_map(|link| Some((link, link.read_link().ok()?)))?;
    Some(format!(
        "{} is a link to {}, which does not exist; connect its disk, or correct the link",
        link.display(),
        target.display()
    ))
}
