//! Errors as the tensor library's users should read them.

use std::fmt::Display;

use crate::{Error, ErrorKind, error};

pub(super) fn invalid(message: impl Display) -> Error {
    error(ErrorKind::InvalidInput, message)
}

pub(super) fn unsupported(message: impl Display) -> Error {
    error(ErrorKind::Unsupported, message)
}

/// The lower layers end a message with a remedy for the command line, after a semicolon.
fn advise(kind: ErrorKind, message: &str, remedy: &str) -> Error {
    let cause = message.rsplit_once("; ").map_or(message, |(cause, _)| cause);
    error(kind, format_args!("{cause}; {remedy}"))
}

#[doc(hidden)]
impl From<pewter_graph::Error> for Error {
    fn from(cause: pewter_graph::Error) -> Self {
        use pewter_graph::Error::*;
        match &cause {
            Invalid(message) => invalid(message),
            Io(message) => error(ErrorKind::Model, message),
            OutOfMemory(message) => advise(
                ErrorKind::OutOfMemory,
                message,
                "drop tensors, clear weights or work in smaller pieces",
            ),
            DeviceLost(message) => {
                advise(ErrorKind::DeviceLost, message, "its tensors are gone, so open the device again")
            }
            Unsupported(message) => {
                advise(ErrorKind::Unsupported, message, "open another device, such as cpu")
            }
            _ => advise(ErrorKind::Device, &cause.to_string(), "open another device, such as cpu"),
        }
    }
}
