//! Status codes, the last error, the version, and the wall that panics stop at.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pewter::ErrorKind;

use crate::arguments::c_string;
use crate::log;

/// The version of this header: 1000000 * major + 1000 * minor + patch.
pub const PEWTER_VERSION_NUMBER: i32 = 1000;

/// PEWTER_OK, or a PEWTER_ERROR_*. Later versions may add errors.
pub type pewter_status = i32;

/// pewter_status: success.
pub const PEWTER_OK: pewter_status = 0;
/// An argument, an option, a shape or a type is wrong, or the chat template refused the conversation.
pub const PEWTER_ERROR_INVALID_INPUT: pewter_status = 1;
/// A model or a file of weights could not be found, downloaded or read, or is not one that Pewter runs.
pub const PEWTER_ERROR_MODEL: pewter_status = 2;
/// The device could not be found or opened, or failed.
pub const PEWTER_ERROR_DEVICE: pewter_status = 3;
/// The device has too little memory for a model, its context or a tensor.
pub const PEWTER_ERROR_OUT_OF_MEMORY: pewter_status = 4;
/// The device was lost or dropped its work. Opening it or loading the model again may help.
pub const PEWTER_ERROR_DEVICE_LOST: pewter_status = 5;
/// The prompt leaves no room in the context for a reply.
pub const PEWTER_ERROR_CONTEXT_EXCEEDED: pewter_status = 6;
/// The device cannot do this, as when the CPU is given a WGSL kernel.
pub const PEWTER_ERROR_UNSUPPORTED: pewter_status = 7;
/// Your kernel did not compile. The message is the compiler's.
pub const PEWTER_ERROR_COMPILE: pewter_status = 8;
/// Your pewter_cancel_fn ended the call.
pub const PEWTER_ERROR_CANCELLED: pewter_status = 9;
/// A bug in Pewter. Free the handles that the call was given, and please report it.
pub const PEWTER_ERROR_INTERNAL: pewter_status = 10;

pub(crate) struct Failure {
    pub status: pewter_status,
    pub message: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

pub(crate) fn invalid(message: impl Display) -> Failure {
    Failure { status: PEWTER_ERROR_INVALID_INPUT, message: message.to_string() }
}

/// Returns `PEWTER_ERROR_INVALID_INPUT` with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::status::invalid(format_args!($($message)+)));
        }
    };
}
pub(crate) use require;

impl From<pewter::Error> for Failure {
    fn from(error: pewter::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidInput => PEWTER_ERROR_INVALID_INPUT,
            ErrorKind::Model => PEWTER_ERROR_MODEL,
            ErrorKind::Device => PEWTER_ERROR_DEVICE,
            ErrorKind::OutOfMemory => PEWTER_ERROR_OUT_OF_MEMORY,
            ErrorKind::DeviceLost => PEWTER_ERROR_DEVICE_LOST,
            ErrorKind::ContextExceeded => PEWTER_ERROR_CONTEXT_EXCEEDED,
            ErrorKind::Unsupported => PEWTER_ERROR_UNSUPPORTED,
            ErrorKind::Compile => PEWTER_ERROR_COMPILE,
            ErrorKind::Cancelled => PEWTER_ERROR_CANCELLED,
            _ => PEWTER_ERROR_INTERNAL,
        };
        Self { status, message: error.to_string() }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function.
pub(crate) fn call(body: impl FnOnce() -> Result) -> pewter_status {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        // It may hold a device's lock, so that the call would wait for ever.
        require!(!log::is_in_callback(), "the log's callback called Pewter; do that after it has returned");
        log::listen();
        body()
    }));
    match outcome {
        Ok(Ok(())) => PEWTER_OK,
        Ok(Err(failure)) => record(failure),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let cause = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("unknown");
            let message = format!("a bug in Pewter stopped this call ({cause}); please report it");
            record(Failure { status: PEWTER_ERROR_INTERNAL, message })
        }
    }
}

fn record(Failure { status, message }: Failure) -> pewter_status {
    // A thread that is exiting may have no storage left, and then gets only the status.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// Frees a handle. A panic has been printed by then, and there is no status to put it in.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    drop(catch_unwind(AssertUnwindSafe(|| drop(handle))));
}

/// A panic has become a status, so it poisons nothing for later calls.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The version of the library, such as "0.1.0". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The PEWTER_VERSION_NUMBER that the library was built with.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_version_number() -> i32 {
    PEWTER_VERSION_NUMBER
}

/// The cause and the remedy of the last failure on this thread, or "" if there was none. The text is for
/// people and may change between versions. It lasts until the thread's next failure, or its end.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
