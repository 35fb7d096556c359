//! The error of the stable interface, which the `pewter` package exports.

use std::fmt;

/// Why something could not be done. Its message names the cause and the remedy.
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What an [`Error`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A model or a file of weights could not be found, downloaded or read, or is of a kind that Pewter
    /// does not run.
    Model,
    /// The device could not be found or opened, or failed.
    Device,
    /// The device has too little memory for a model, its context or a tensor.
    OutOfMemory,
    /// The device was lost or dropped its work. Loading the model or opening the device again may help.
    DeviceLost,
    /// An option, a request, a shape or a type is wrong, or the model's chat template refused the conversation.
    InvalidInput,
    /// The prompt leaves no room in the context for a reply.
    ContextExceeded,
    /// The device cannot do what was asked, as when the CPU is given a WGSL kernel.
    Unsupported,
    /// A caller's kernel did not compile. The message is the compiler's.
    Compile,
    /// The caller ended a download or a reply.
    Cancelled,
}

/// A result with Pewter's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Not a method, which would be part of the stable interface.
pub fn error(kind: ErrorKind, message: impl fmt::Display) -> Error {
    Error { kind, message: message.to_string() }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
