//! Pictures and sound as people have them, made into what models take.

pub mod picture;

pub mod sound;

/// Why a picture or a recording cannot be used. The message names it, the cause and the remedy.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;
