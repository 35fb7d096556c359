//! Threads for work that comes from a stranger, and so gets a large stack and a time limit.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{Error, Result};

/// The limit is waited out in this many parts. A sleep of the machine, however long, uses up only one.
const SLICES: u32 = 100;

pub(crate) fn spawn(
    name: &str,
    stack_bytes: usize,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).stack_size(stack_bytes).spawn(work).map_err(|cause| {
        Error::Unavailable(format!(
            "the system started no thread for the {name} ({cause}); try again, or raise the limit on threads or memory"
        ))
    })
}

pub(crate) fn wait<T>(outcome: &Receiver<T>, limit: Duration) -> std::result::Result<T, RecvTimeoutError> {
    let mut tries = (0..SLICES).map(|_| outcome.recv_timeout(limit / SLICES));
    tries
        .find(|tried| !matches!(tried, Err(RecvTimeoutError::Timeout)))
        .unwrap_or(Err(RecvTimeoutError::Timeout))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_cannot_start_is_no_fault_of_the_request() {
        assert!(matches!(spawn("template", 1 << 60, || ()), Err(Error::Unavailable(_))));
    }

    #[cfg(unix)]
    #[test]
    fn time_in_which_the_process_is_stopped_does_not_count() {
        let (sender, outcome) = std::sync::mpsc::channel();
        let script = format!("kill -STOP {0}; sleep 3.5; kill -CONT {0}; sleep 0.1", std::process::id());
        let work = move || drop(sender.send(std::process::Command::new("sh").args(["-c", &script]).status()));
        spawn("test", 1 << 20, work).unwrap();
        assert!(wait(&outcome, Duration::from_secs(3)).unwrap().unwrap().success());
    }
}
