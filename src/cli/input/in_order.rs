//! Works on several lines at once, and keeps their order.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use super::Line;
use crate::cli::failure::{Failure, Result};

/// As many as share one step of a model.
const AT_ONCE: usize = 32;

enum Event<T> {
    Read(Line),
    /// With its place among the results.
    Done(usize, thread::Result<T>),
    Ended(Result),
}

/// Delivers each result as soon as those before it are out, so a program can send a line and wait for it.
/// `work` also gets a function that says whether its result is no longer wanted.
pub fn in_order<T: Send + 'static>(
    mut lines: impl Iterator<Item = Result<Line>> + Send + 'static,
    work: impl Fn(Line, &dyn Fn() -> bool) -> T + Sync,
    mut deliver: impl FnMut(T) -> Result,
) -> Result {
    spare_address_space();
    let no_thread =
        |error| Failure::Failed(format!("cannot start a thread: {error}; allow more processes or memory"));
    let (sender, events) = mpsc::channel();
    let (take_seat, seats) = mpsc::sync_channel(AT_ONCE);
    let reader = sender.clone();
    let read = move || {
        let ended = lines.try_for_each(|line| {
            let sent = take_seat.send(()).is_ok() && reader.send(Event::Read(line?)).is_ok();
            sent.then_some(()).ok_or(Failure::ClosedPipe)
        });
        let _ = reader.send(Event::Ended(ended));
    };
    // Outside the scope, so that a failure does not wait for input that may never come.
    thread::Builder::new().spawn(read).map_err(no_thread)?;

    let stopped = AtomicBool::new(false);
    let work =
        |line| panic::catch_unwind(AssertUnwindSafe(|| work(line, &|| stopped.load(Ordering::Relaxed))));
    thread::scope(|scope| {
        let (mut started, mut delivered, mut ended, mut ready) = (0, 0, None, BTreeMap::new());
        let follow = || {
            for event in events {
                match event {
                    Event::Read(line) => {
                        let (sender, work) = (sender.clone(), &work);
                        let run = move || drop(sender.send(Event::Done(started, work(line))));
                        // A limit on processes or memory then only means fewer at once.
                        if thread::Builder::new().spawn_scoped(scope, run.clone()).is_err() {
                            run();
                        }
                        started += 1;
                    }
                    Event::Done(place, result) => {
                        ready.insert(place, result.unwrap_or_else(|cause| panic::resume_unwind(cause)));
                        let _ = seats.recv();
                    }
                    Event::Ended(result) => ended = Some(result),
                }
                while let Some(result) = ready.remove(&delivered) {
                    deliver(result)?;
                    delivered += 1;
                }
                if delivered == started && ended.is_some() {
                    break;
                }
            }
            ended.unwrap_or(Ok(()))
        };
        let result = follow();
        stopped.store(true, Ordering::Relaxed);
        result
    })
}

/// glibc reserves 64 MiB of addresses for each thread that allocates, which would use up a `ulimit -v`.
fn spare_address_space() {
    // SAFETY: the pointer outlives its call, and `mallopt` takes none and locks the allocator itself.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        if libc::getrlimit(libc::RLIMIT_AS, &mut limit) == 0 && limit.rlim_cur != libc::RLIM_INFINITY {
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }
}
