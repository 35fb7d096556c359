use std::process::ExitCode;

use pewter_engine::ModelFiles;

use super::terminal;

/// Why a command did not finish.
#[derive(Debug)]
pub enum Failure {
    /// The command line was wrong.
    Usage(String),
    Failed(String),
    /// Whoever read the results has had enough.
    ClosedPipe,
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// Call it before a model's result leaves the program.
pub fn check_model_files() -> Result {
    ModelFiles::check_all().map_err(|cause| Failure::Failed(cause.to_string()))
}

impl Failure {
    /// For the check of a request that the command line made.
    pub fn of_request(error: pewter_engine::Error) -> Self {
        match error {
            pewter_engine::Error::Invalid(message) => Self::Usage(message),
            error => error.into(),
        }
    }

    pub fn report(self) -> ExitCode {
        let (message, status) = match self {
            Self::ClosedPipe => return ExitCode::SUCCESS,
            // Weights that were written over fail in many ways, none of which names the cause.
            Self::Failed(message) => {
                (ModelFiles::check_all().map_or_else(|cause| cause.to_string(), |()| message), 1)
            }
            Self::Usage(message) => (message, 2),
        };
        terminal::error(&message);
        ExitCode::from(status)
    }
}

impl From<pewter_engine::Error> for Failure {
    fn from(error: pewter_engine::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<pewter_media::Error> for Failure {
    fn from(error: pewter_media::Error) -> Self {
        Self::Failed(error.0)
    }
}
