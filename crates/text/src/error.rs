/// Why text could not be turned into tokens.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    File(#[from] pewter_formats::Error),
    /// A tokenizer's file is missing or wrong.
    #[error("{0}")]
    Invalid(String),
    /// A sound tokenizer of a kind that Pewter lacks.
    #[error("{0}")]
    Unsupported(String),
    /// The model has no chat template; it is probably a base model. The caller knows the remedy.
    #[error("{0} has no chat template")]
    NoChatTemplate(String),
    /// A chat template does not compile, or failed while it ran.
    #[error("{0}")]
    Template(String),
    /// The conversation is malformed, or the template rejects it.
    #[error("{0}")]
    Chat(String),
    /// A JSON Schema is wrong, or cannot be enforced.
    #[error("{0}")]
    Grammar(String),
    /// The system lacks something for now. Neither the model nor the request is at fault.
    #[error("{0}")]
    Unavailable(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn damaged(file: &str, cause: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("the tokenizer in {file} is damaged: {cause}; download or convert it again"))
    }
}
