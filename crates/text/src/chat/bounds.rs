//! What a template may cost, since it comes from a stranger.
//!
//! minijinja's fuel pays for steps and for new strings. It does not see that a list which holds another twice
//! is twice as large to print or compare, nor that deep nesting takes stack.

use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

/// Most have a few KB, and one that holds a dictionary has 156.
pub(super) const MAX_SOURCE_BYTES: usize = 1 << 20;
pub(super) const MAX_OUTPUT_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 200;
const MAX_ITEMS: usize = 1 << 21;
/// A unit of fuel is one step, or pays for this many bytes.
const BYTES_PER_FUEL: usize = 64;
const LEAST_FUEL: usize = 4_000_000;
const MOST_FUEL: usize = 20_000_000;
/// Some templates go through the messages once for each message.
const FUEL_PER_ITEM: usize = 5_000;
const FUEL_PER_BYTE: usize = 100;
/// Fuel ends a template far sooner. This is for whatever slips through.
const MOST_TIME: Duration = Duration::from_secs(10);
/// Only the part of a stack that is touched takes memory.
pub(super) const STACK_BYTES: usize = 32 << 20;
/// The compiler recurses for each operator in a chain.
pub(super) const STACK_PER_SOURCE_BYTE: usize = 2048;

/// The name of [`is_small`] as a test.
pub(super) const IS_SMALL: &str = "pewter_small";

/// Of a value with all that it holds, each part as often as it occurs.
#[derive(Default)]
struct Size {
    items: usize,
    bytes: usize,
}

impl Size {
    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.items += 1;
        self.bytes += value.as_bytes().map_or(0, <[u8]>::len);
        if depth > MAX_DEPTH || self.items > MAX_ITEMS || self.bytes > MAX_OUTPUT_BYTES {
            return Err(invalid(format!(
                "it made a value of over {MAX_DEPTH} levels, {MAX_ITEMS} items or {} MiB",
                MAX_OUTPUT_BYTES >> 20
            )));
        }
        for item in value.as_object().and_then(|object| object.try_iter()).into_iter().flatten() {
            self.add(&item, depth + 1)?;
            if value.kind() == ValueKind::Map {
                self.add(&value.get_item(&item)?, depth + 1)?;
            }
        }
        Ok(())
    }
}

/// The fuel for a conversation.
pub(super) fn fuel(context: &Value) -> u64 {
    let mut size = Size::default();
    // One that is too large to measure has earned the most by then.
    let _ = size.add(context, 0);
    MOST_FUEL.min(LEAST_FUEL + FUEL_PER_ITEM * size.items + FUEL_PER_BYTE * size.bytes) as u64
}

/// True, or else an error.
pub(super) fn is_small(state: &State, value: &Value) -> Result<bool, Error> {
    let mut size = Size::default();
    size.add(value, 0)?;
    state.consume_fuel(size.items as u64 / 4).map(|()| true)
}

/// Pays for memory before it is taken.
pub(super) fn pay(state: &State, count: usize, bytes_each: usize) -> Result<(), Error> {
    state.consume_fuel((count.saturating_mul(bytes_each) / BYTES_PER_FUEL) as u64)
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Does a template's work on a thread of its own, whose stack is large enough and whose panic is an error.
#[derive(Debug, Default)]
pub(super) struct Watch {
    /// A thread cannot be stopped. While one is late no other starts, so that they do not pile up.
    late: Mutex<Option<JoinHandle<()>>>,
}

impl Watch {
    pub fn run<T: Send + 'static>(
        &self,
        stack_bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let late = || self.late.lock().unwrap_or_else(PoisonError::into_inner);
        let too_slow = || invalid(format!("it did not finish in {MOST_TIME:?}"));
        if late().as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Err(too_slow());
        }
        let (sender, outcome) = mpsc::channel();
        let thread = thread::Builder::new().name("template".into()).stack_size(stack_bytes);
        let thread = thread.spawn(move || drop(sender.send(work())));
        let thread = thread.map_err(|cause| invalid(format!("no thread can be started for it ({cause})")))?;
        outcome.recv_timeout(MOST_TIME).map_err(|cause| match cause {
            mpsc::RecvTimeoutError::Disconnected => invalid("it broke the template engine"),
            mpsc::RecvTimeoutError::Timeout => {
                *late() = Some(thread);
                too_slow()
            }
        })?
    }
}
