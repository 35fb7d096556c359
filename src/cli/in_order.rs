//! Works on several lines at once, and keeps their order.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::failure::{Failure, Result};
use super::input::Line;
use super::interrupt;

/// As many as share one step of a model.
const AT_ONCE: usize = 32;
/// How many lines may be begun and not yet delivered. It bounds what piles up behind a slow one.
const WINDOW: usize = 256;
/// How long a signal waits for finished results to be written, as their reader may have stopped.
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

enum Event<T> {
    Read(Line),
    /// With its place among the results.
    Done(usize, thread::Result<T>),
    Ended(Result),
    /// A signal ends the program as soon as this is dropped.
    Interrupted(mpsc::Sender<()>),
}

/// Delivers each result as soon as those before it are out, so a program can send a line and wait for it.
/// `work` also gets a function that says whether its result is no longer wanted.
///
/// A signal that ends the program first delivers every finished result. `gap` gives what keeps the place of an
/// unfinished line before one, from that line's number. The results end at a line for which it gives nothing.
pub fn in_order<T: Send + 'static>(
    mut lines: impl Iterator<Item = Result<Line>> + Send + 'static,
    work: impl Fn(Line, &dyn Fn() -> bool) -> T + Sync,
    gap: impl Fn(usize) -> Option<T>,
    mut deliver: impl FnMut(T) -> Result,
) -> Result {
    // glibc reserves 64 MiB of addresses for each thread's arena, which would use up a `ulimit -v`.
    #[cfg(target_os = "linux")]
    if rlimit::Resource::AS.get().is_ok_and(|(limit, _)| limit != rlimit::INFINITY) {
        super::process::use_one_arena();
    }
    let no_thread =
        |error| Failure::Failed(format!("cannot start a thread: {error}; allow more processes or memory"));
    let (sender, events) = mpsc::channel();
    let ((start, running), (enter, window)) = (mpsc::sync_channel(AT_ONCE), mpsc::sync_channel(WINDOW));
    let (reader, signal) = (sender.clone(), sender.clone());
    let read = move || {
        let ended = lines.try_for_each(|line| {
            let has_room = enter.send(()).is_ok() && start.send(()).is_ok();
            (has_room && reader.send(Event::Read(line?)).is_ok()).then_some(()).ok_or(Failure::ClosedPipe)
        });
        let _ = reader.send(Event::Ended(ended));
    };
    // Outside the scope, so that a failure does not wait for input that may never come.
    thread::Builder::new().spawn(read).map_err(no_thread)?;
    interrupt::before_exit(move || {
        let (flushing, flushed) = mpsc::channel();
        drop(signal.send(Event::Interrupted(flushing)));
        let _ = flushed.recv_timeout(FLUSH_PATIENCE);
    });

    let stopped = AtomicBool::new(false);
    let work =
        |line| panic::catch_unwind(AssertUnwindSafe(|| work(line, &|| stopped.load(Ordering::Relaxed))));
    thread::scope(|scope| {
        // The number of each line that is begun and not delivered, with its result once there is one.
        let mut begun = VecDeque::<(usize, Option<T>)>::new();
        let (mut delivered, mut ended) = (0, None);
        let follow = || {
            for event in events {
                match event {
                    Event::Read(line) => {
                        let (sender, work, place) = (sender.clone(), &work, delivered + begun.len());
                        begun.push_back((line.number, None));
                        let run = move || drop(sender.send(Event::Done(place, work(line))));
                        // A limit on processes or memory then only means fewer at once.
                        if thread::Builder::new().spawn_scoped(scope, run.clone()).is_err() {
                            run();
                        }
                    }
                    Event::Done(place, result) => {
                        let result = result.unwrap_or_else(|cause| panic::resume_unwind(cause));
                        begun[place - delivered].1 = Some(result);
                        let _ = running.recv();
                    }
                    Event::Ended(result) => ended = Some(result),
                    Event::Interrupted(flushing) => {
                        let end = begun.iter().rposition(|(_, result)| result.is_some());
                        let kept = begun.drain(..end.map_or(0, |last| last + 1));
                        let mut results = kept.map_while(|(number, result)| result.or_else(|| gap(number)));
                        let _ = results.try_for_each(&mut deliver);
                        drop(flushing);
                        // The signal's own thread sets the exit status.
                        loop {
                            thread::park();
                        }
                    }
                }
                while let Some(result) = begun.front_mut().and_then(|(_, result)| result.take()) {
                    begun.pop_front();
                    deliver(result)?;
                    delivered += 1;
                    let _ = window.recv();
                }
                if begun.is_empty() && ended.is_some() {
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
