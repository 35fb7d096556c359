use std::fmt;

/// Why a model could not be loaded or run. Its message names the cause and the remedy.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What an [`Error`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model could not be found, downloaded or read, or is of a kind that Pewter does not run.
    Model,
    /// The device could not be found or opened, or failed.
    Device,
    /// The device has too little memory for the model or its context.
    OutOfMemory,
    /// The device was lost or dropped its work. Loading the model again may help.
    DeviceLost,
    /// An option or a request is wrong, or the model's chat template refused the conversation.
    InvalidInput,
    /// The prompt leaves no room in the context for a reply.
    ContextExceeded,
}

/// A result with Pewter's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::InvalidInput, message: message.to_string() }
    }

    /// Not a `From`, which would make the engine's type part of this crate's interface.
    pub(crate) fn from_engine(error: pewter_engine::Error) -> Self {
        use pewter_engine::DeviceError;
        use pewter_engine::Error::*;
        let kind = match error {
            Hub(_) | Files(_) | Text(_) | Template(_) => ErrorKind::Model,
            Device(DeviceError::OutOfMemory(_)) | Step { cause: DeviceError::OutOfMemory(_), .. } => {
                ErrorKind::OutOfMemory
            }
            Device(DeviceError::DeviceLost(_)) | Step { cause: DeviceError::DeviceLost(_), .. } => {
                ErrorKind::DeviceLost
            }
            Device(_) | Step { .. } | NotFinite { .. } | Poisoned => ErrorKind::Device,
            Invalid(_) => ErrorKind::InvalidInput,
            ContextExceeded { .. } => ErrorKind::ContextExceeded,
        };
        Self { kind, message: error.to_string() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
