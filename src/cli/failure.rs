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

/// Refuses the command line if it `is_wrong`.
pub fn refuse_if(is_wrong: bool, message: &str) -> Result {
    if is_wrong { Err(Failure::Usage(message.into())) } else { Ok(()) }
}

impl Failure {
    /// For the check of a request that the command line made.
    pub fn of_request(error: pewter_engine::Error) -> Self {
        match error {
            pewter_engine::Error::Invalid(message) => Self::Usage(message),
            error => error.into(),
        }
    }

    /// Gives the exit status.
    pub fn report(self) -> u8 {
        let (message, status) = match self {
            Self::ClosedPipe => return 0,
            // Weights that were written over fail in many ways, none of which names the cause.
            Self::Failed(message) => {
                (ModelFiles::check_all().map_or_else(|cause| cause.to_string(), |()| message), 1)
            }
            Self::Usage(message) => (message, 2),
        };
        terminal::error(&message);
        status
    }
}

impl<E: Into<pewter_engine::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Failed(error.into().to_string())
    }
}
