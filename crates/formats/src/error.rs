use std::path::{Path, PathBuf};

/// Why a model's files could not be read. Each message names the file, the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("cannot read {}: {cause}; check the path and its permissions", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
    /// A file is missing, incomplete or not what it should be.
    #[error("{0}")]
    Invalid(String),
    /// A sound model that Pewter cannot run.
    #[error("{0}")]
    Unsupported(String),
    #[error(transparent)]
    Graph(#[from] pewter_graph::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn io(path: &Path) -> impl Fn(std::io::Error) -> Self + '_ {
        |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub fn damaged(file: &str, cause: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{file} is damaged: {cause}; download or convert it again"))
    }

    pub fn lacks_tensor(model: &str, name: &str) -> Self {
        Self::Invalid(format!("{model} lacks the tensor {name}; download or convert the model again"))
    }

    /// `role` says why the file is needed.
    pub(crate) fn missing(path: &Path, role: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{} is missing: {role}; download it too", path.display()))
    }

    pub fn truncated(file: &str, expected: impl std::fmt::Display, actual: u64) -> Self {
        Self::Invalid(format!(
            "{file} is truncated: it should have {expected} bytes but has {actual}; download it again"
        ))
    }
}
