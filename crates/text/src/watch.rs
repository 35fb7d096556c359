//! Threads for work that comes from a stranger, and so gets a large stack and a time limit.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{Error, Result};

/// The limit is waited out in this many parts. A sleep of the machine, however long, uses up only one.
const SLICES: u32 = 100;

/// Gives what `work` returns, unless it is late or panics, and its thread, which may still be running.
pub(crate) fn run<T: Send + 'static>(
    name: &str,
    stack_bytes: usize,
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<(Result<T, RecvTimeoutError>, JoinHandle<()>)> {
    let (sender, outcome) = mpsc::channel();
    let thread = thread::Builder::new().name(name.into()).stack_size(stack_bytes);
    let thread = thread.spawn(move || drop(sender.send(work()))).map_err(|cause| {
        Error::Unavailable(format!(
            "the system started no thread for the {name} ({cause}); try again, or raise the limit on threads or memory"
        ))
    })?;
    let mut tries = (0..SLICES).map(|_| outcome.recv_timeout(limit / SLICES));
    let ended = tries.find(|tried| !matches!(tried, Err(RecvTimeoutError::Timeout)));
    Ok((ended.unwrap_or(Err(RecvTimeoutError::Timeout)), thread))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_cannot_start_is_no_fault_of_the_request() {
        assert!(matches!(run("template", 1 << 60, Duration::ZERO, || ()), Err(Error::Unavailable(_))));
    }

    #[cfg(unix)]
    #[test]
    fn time_in_which_the_process_is_stopped_does_not_count() {
        let script = format!("kill -STOP {0}; sleep 3.5; kill -CONT {0}; sleep 0.1", std::process::id());
        let work = move || std::process::Command::new("sh").args(["-c", &script]).status();
        let (outcome, _) = run("test", 1 << 20, Duration::from_secs(3), work).unwrap();
        assert!(outcome.unwrap().unwrap().success());
    }
}
