//! What a template may cost, since it comes from a stranger.
//!
//! minijinja's fuel pays for steps and for new strings. It does not see that a list which holds another twice
//! is twice as large to print or compare, nor that deep nesting takes stack. [`guards`](super::guards) adds that.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

use crate::watch;

/// Most have a few KB, and one that holds a dictionary has 156.
pub(super) const MAX_SOURCE_BYTES: usize = 1 << 20;
pub(super) const MAX_OUTPUT_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 200;
const MAX_ITEMS: usize = 1 << 21;
/// A unit of fuel is one step, or pays for this many bytes.
const BYTES_PER_FUEL: usize = 64;
const MIN_FUEL: usize = 4_000_000;
const MAX_FUEL: usize = 30_000_000;
/// Some templates go through the messages once for each message.
const FUEL_PER_ITEM: usize = 5_000;
const FUEL_PER_BYTE: usize = 100;
/// Fuel ends most templates far sooner, but it does not pay for comparing large values.
const MAX_TIME: Duration = Duration::from_secs(10);

/// Of a value with all that it holds, each part as often as it occurs.
#[derive(Default)]
pub(super) struct Size {
    pub items: usize,
    pub depth: usize,
    bytes: usize,
}

impl Size {
    /// About how many bytes it takes as text.
    pub fn written(&self) -> usize {
        self.bytes + 8 * self.items
    }

    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.items += 1;
        self.depth = self.depth.max(depth);
        self.bytes += value.as_bytes().map_or(0, <[u8]>::len);
        if depth > MAX_DEPTH || self.items > MAX_ITEMS || self.bytes > MAX_OUTPUT_BYTES {
            return Err(invalid(format!(
                "it made a value of over {MAX_DEPTH} levels, {MAX_ITEMS} items or {} MiB",
                MAX_OUTPUT_BYTES >> 20
            )));
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        if value.kind() != ValueKind::Map {
            return object.try_iter().into_iter().flatten().try_for_each(|item| self.add(&item, depth + 1));
        }
        if depth > 0 {
            refuse_changing(value)?;
        }
        let mut pairs = object.try_iter_pairs().into_iter().flatten();
        pairs.try_for_each(|(key, item)| self.add(&key, depth + 1).and_then(|()| self.add(&item, depth + 1)))
    }
}

/// Whether it is a namespace or a loop. Their types are private.
pub(super) fn can_change(value: &Value) -> bool {
    let name = value.as_object().map_or("", |object| object.type_name());
    name.ends_with("::Namespace") || name.ends_with("::Loop")
}

pub(super) fn refuse_changing(value: &Value) -> Result<(), Error> {
    if can_change(value) { Err(invalid("it put a namespace or a loop inside another value")) } else { Ok(()) }
}

/// The fuel for a conversation.
pub(super) fn fuel(context: &Value) -> u64 {
    let mut size = Size::default();
    // One that is too large to measure has earned the most by then.
    let _ = size.add(context, 0);
    MAX_FUEL.min(MIN_FUEL + FUEL_PER_ITEM * size.items + FUEL_PER_BYTE * size.bytes) as u64
}

/// Refuses a value that is too large.
pub(super) fn measure(state: &State, value: &Value) -> Result<Size, Error> {
    let mut size = Size::default();
    size.add(value, 0)?;
    state.consume_fuel(size.items as u64 / 4).map(|()| size)
}

/// Pays for memory before it is taken.
pub(super) fn pay(state: &State, count: usize, bytes_each: usize) -> Result<(), Error> {
    state.consume_fuel((count.saturating_mul(bytes_each) / BYTES_PER_FUEL) as u64)
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

pub(super) fn too_slow() -> Error {
    invalid(format!("it did not finish in {MAX_TIME:?}"))
}

/// Does a template's work on a thread of its own, whose stack is large enough and whose panic is an error.
#[derive(Debug, Default)]
pub(super) struct Watch {
    /// A late thread stops only at its next check. Until then no other starts, so that they do not pile up.
    late: Mutex<Option<JoinHandle<()>>>,
}

impl Watch {
    /// `work` gets a flag that is set when its time is up. The outer error is the system's, the inner the template's.
    pub fn run<T: Send + 'static>(
        &self,
        stack_bytes: usize,
        work: impl FnOnce(&Arc<AtomicBool>) -> Result<T, Error> + Send + 'static,
    ) -> crate::Result<Result<T, Error>> {
        let late = || self.late.lock().unwrap_or_else(PoisonError::into_inner);
        if late().as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Ok(Err(too_slow()));
        }
        let ((sender, outcome), is_late) = (mpsc::channel(), Arc::<AtomicBool>::default());
        let flag = Arc::clone(&is_late);
        let thread = watch::spawn("chat template", stack_bytes, move || drop(sender.send(work(&flag))))?;
        Ok(watch::wait(&outcome, MAX_TIME).unwrap_or_else(|cause| match cause {
            mpsc::RecvTimeoutError::Disconnected => Err(invalid("it broke the template engine")),
            mpsc::RecvTimeoutError::Timeout => {
                is_late.store(true, Ordering::Relaxed);
                *late() = Some(thread);
                Err(too_slow())
            }
        }))
    }
}
