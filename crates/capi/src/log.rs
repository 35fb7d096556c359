//! Hands Pewter's `tracing` events to the program.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::{Mutex, Once};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::arguments::c_string;
use crate::status::{call, lock, pewter_status, require};

/// A PEWTER_LOG_*. Each level includes those before it.
pub type pewter_log_level = i32;

/// pewter_log_level: nothing.
pub const PEWTER_LOG_OFF: pewter_log_level = 0;
/// Failures that no call can return.
pub const PEWTER_LOG_ERROR: pewter_log_level = 1;
/// What a user should know, such as a fall back from the GPU to the CPU.
pub const PEWTER_LOG_WARNING: pewter_log_level = 2;
/// What Pewter is doing.
pub const PEWTER_LOG_INFO: pewter_log_level = 3;
/// Details for a bug report.
pub const PEWTER_LOG_DEBUG: pewter_log_level = 4;

/// Gets one message, which has no newline at its end and lasts until the callback returns.
pub type pewter_log_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, level: pewter_log_level, message: *const c_char)>;

struct Sink {
    level: pewter_log_level,
    callback: pewter_log_fn,
    user: *mut c_void,
}

// SAFETY: the header says that the callback may get `user` on any thread.
unsafe impl Send for Sink {}

/// Held during the callback.
static SINK: Mutex<Sink> =
    Mutex::new(Sink { level: PEWTER_LOG_WARNING, callback: None, user: std::ptr::null_mut() });

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn is_in_callback() -> bool {
    IN_CALLBACK.get()
}

pub(crate) fn listen() {
    static INSTALL: Once = Once::new();
    // The library has its own copy of `tracing`, so nothing else can have subscribed.
    INSTALL.call_once(|| drop(tracing::subscriber::set_global_default(Listener)));
}

struct Listener;

impl Subscriber for Listener {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && metadata.target().starts_with("pewter") && *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event) {
        let (level, label) = match *event.metadata().level() {
            Level::ERROR => (PEWTER_LOG_ERROR, "error"),
            Level::WARN => (PEWTER_LOG_WARNING, "warning"),
            Level::INFO => (PEWTER_LOG_INFO, "info"),
            _ => (PEWTER_LOG_DEBUG, "debug"),
        };
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        let sink = lock(&SINK);
        match sink.callback {
            _ if level > sink.level => {}
            Some(callback) => {
                IN_CALLBACK.set(true);
                // SAFETY: the program vouched for the callback and `user` until it sets others.
                unsafe { callback(sink.user, level, c_string(&message).as_ptr()) };
                IN_CALLBACK.set(false);
            }
            None => drop(writeln!(std::io::stderr(), "pewter: {label}: {message}")),
        }
    }

    // No span is enabled.
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

/// Sends the whole process's messages up to `level` to `callback`, or to standard error if that is NULL. At
/// first, warnings and errors go to standard error.
///
/// The callback runs on any thread, one message at a time. Once this returns, the previous one is not
/// running and will not run again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_set_log(
    level: pewter_log_level,
    callback: pewter_log_fn,
    user: *mut c_void,
) -> pewter_status {
    call(|| {
        require!(
            (PEWTER_LOG_OFF..=PEWTER_LOG_DEBUG).contains(&level),
            "`level` is {level}; use a PEWTER_LOG_*"
        );
        *lock(&SINK) = Sink { level, callback, user };
        Ok(())
    })
}
