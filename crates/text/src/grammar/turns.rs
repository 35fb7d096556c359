//! The threads that compile grammars.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::{Error, Result, watch};

/// llguidance bounds its own work, far below this. It is for whatever slips through.
const MAX_TIME: Duration = Duration::from_secs(10);
/// llguidance recurses once for each property and `$ref`. Only the part that it touches takes memory.
const STACK_BYTES: usize = 256 << 20;

/// Few run at once, since a limit on address space counts their whole stacks. Each holds a thread that was late.
static TURNS: [Mutex<Option<JoinHandle<()>>>; 2] = [const { Mutex::new(None) }; 2];
static WAITERS: AtomicUsize = AtomicUsize::new(0);

pub(super) fn in_turn<T: Send + 'static>(compile: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let is_free = |late: &Option<JoinHandle<()>>| late.as_ref().is_none_or(JoinHandle::is_finished);
    let free = TURNS.iter().filter_map(|turn| turn.try_lock().ok()).find(|late| is_free(late));
    let mut turn = free.unwrap_or_else(|| {
        let next = WAITERS.fetch_add(1, Ordering::Relaxed) % TURNS.len();
        TURNS[next].lock().unwrap_or_else(PoisonError::into_inner)
    });
    drop(turn.take().map(JoinHandle::join));
    let (sender, compiled) = mpsc::channel();
    *turn = Some(watch::spawn("grammar", STACK_BYTES, move || drop(sender.send(compile())))?);
    let too_slow = |_| Error::Grammar(format!("the schema did not compile in {MAX_TIME:?}; simplify it"));
    let outcome = watch::wait(&compiled, MAX_TIME).map_err(too_slow)?;
    drop(turn.take().map(JoinHandle::join));
    outcome
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn at_most_two_compile_at_once_and_none_is_lost() {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        let compile = || {
            let running = RUNNING.fetch_add(1, Ordering::SeqCst) + 1;
            thread::sleep(Duration::from_millis(10));
            RUNNING.fetch_sub(1, Ordering::SeqCst);
            Ok(running)
        };
        let callers = Vec::from_iter((0..12).map(|_| thread::spawn(move || in_turn(compile))));
        assert!(callers.into_iter().all(|caller| caller.join().unwrap().unwrap() <= 2));
    }
}
