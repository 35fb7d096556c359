use crate::Length;

/// Returns [`Error::Invalid`] with this message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}

/// Why a model could not be loaded or run. Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Hub(#[from] pewter_hub::Error),
    #[error(transparent)]
    Files(#[from] pewter_formats::Error),
    #[error(transparent)]
    Text(#[from] pewter_text::Error),
    /// The model's own chat template is missing or broken.
    #[error("{0}")]
    Template(String),
    /// A device could not be found or opened, or could not take the model.
    #[error(transparent)]
    Device(#[from] pewter_graph::Error),
    /// A setting or an input that makes no sense.
    #[error("{0}")]
    Invalid(String),
    #[error(
        "the prompt has {length}, but the context of {context} has room for {room}; \
         shorten the prompt or ask for a larger context (the model's own is {trained})"
    )]
    ContextExceeded { length: Length, room: usize, context: usize, trained: usize },
    #[error("{stage} failed on {device}: {cause}")]
    Step { stage: String, device: String, cause: pewter_graph::Error },
    #[error(
        "{stage} on {device} gave {what} that are not finite; try another device, \
         and if that fails too, download the model again"
    )]
    NotFinite { stage: String, device: String, what: &'static str },
    /// The system lacks something for now, and the same request may work later.
    #[error("{0}")]
    Unavailable(String),
    #[error("another thread panicked while it ran this model; load the model again")]
    Poisoned,
    #[error("the work was cancelled")]
    Cancelled,
}

impl Error {
    pub(crate) fn out_of_memory(message: String) -> Self {
        Self::Device(pewter_graph::Error::OutOfMemory(message))
    }

    /// Tells a fault in a request from one in the model's files.
    pub(crate) fn from_text(error: pewter_text::Error) -> Self {
        match error {
            pewter_text::Error::Chat(message) | pewter_text::Error::Grammar(message) => {
                Self::Invalid(message)
            }
            pewter_text::Error::Unavailable(message) => Self::Unavailable(message),
            error => error.into(),
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<pewter_media::Error> for Error {
    fn from(error: pewter_media::Error) -> Self {
        Self::Invalid(error.0)
    }
}
