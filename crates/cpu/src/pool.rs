//! Threads that share one op at a time.
//!
//! A decode step is hundreds of ops of microseconds each, so workers spin between ops, and sleep once
//! the work has stopped. The caller works too and waits only for ranges that a worker has claimed, so a
//! worker that the system is not running holds nothing up. Callers on several threads get the workers in turn, and
//! work alone meanwhile, so that one model's long ops cannot stop another's short ones.

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pewter_graph::{Error, Result, ensure};

const MAX_THREADS: usize = 1024;
/// How long a waiting thread keeps its core before it offers it to others.
const SPIN: Duration = Duration::from_micros(30);
/// How long a worker goes without work before it sleeps. A GPU's turn at a layer that spills should end within it.
const STAY_AWAKE: Duration = Duration::from_millis(2);

type Task<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

struct Job<'a> {
    task: &'a Task<'a>,
    len: usize,
    grain: usize,
    panic: Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

#[derive(Default)]
struct Shared {
    threads: usize,
    job: AtomicPtr<()>,
    /// The job's grains that no thread has claimed, and those that are not done.
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    sleepers: AtomicUsize,
    closing: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The caller that holds it has the workers.
    turn: Mutex<()>,
    /// The address of the job that gets them next, or 0. A lock alone would go back to whoever had it last.
    next: AtomicUsize,
}

/// Locks scratch data, which a panic cannot leave in a harmful state.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: NonZeroUsize) -> Result<Self> {
        ensure!(
            threads.get() <= MAX_THREADS,
            "cannot run on {threads} threads; ask for at most {MAX_THREADS}"
        );
        let shared = Arc::new(Shared { threads: threads.get(), ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), turn: Mutex::new(()), next: AtomicUsize::new(0) };
        for number in 1..threads.get() {
            let shared = pool.shared.clone();
            let worker = thread::Builder::new().name(format!("pewter-cpu-{number}"));
            pool.workers.push(worker.spawn(move || shared.serve(number)).map_err(|error| {
                Error::Device(format!("cannot start {threads} threads: {error}; ask for fewer"))
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.threads
    }

    /// Calls `task` with disjoint ranges that cover `0..len` and start at multiples of `grain`, and with
    /// the number of the thread that runs it.
    pub fn run(&self, len: usize, grain: usize, task: &Task<'_>) {
        let grains = len.div_ceil(grain);
        if grains <= 1 || self.workers.is_empty() {
            return task(0..len, 0);
        }
        let (shared, job) = (&*self.shared, Job { task, len, grain, panic: Mutex::new(None) });
        let Some((_turn, grains)) = self.work_until_turn(&job) else { return };
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(grains, Relaxed);
        // Sequentially consistent with a worker's last look before it sleeps: one sees the other.
        shared.unclaimed.store(grains, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.work(0);
        wait_until(Duration::MAX, || shared.unfinished.load(Acquire) == 0);
        if let Some(panic) = lock(&job.panic).take() {
            resume_unwind(panic);
        }
    }

    /// The turn and the number of grains that are left, or `None` if the caller has done them all meanwhile.
    fn work_until_turn(&self, job: &Job<'_>) -> Option<(MutexGuard<'_, ()>, usize)> {
        struct Place<'a>(&'a AtomicUsize, usize);
        impl Drop for Place<'_> {
            fn drop(&mut self) {
                _ = self.0.compare_exchange(self.1, 0, Relaxed, Relaxed);
            }
        }
        let (id, mut place) = ((&raw const *job).addr(), None);
        for start in (0..job.len).step_by(job.grain) {
            let turn = [0, id].contains(&self.next.load(Relaxed)).then(|| self.turn.try_lock());
            let left = (job.len - start).div_ceil(job.grain);
            match turn {
                Some(Ok(turn)) => return Some((turn, left)),
                Some(Err(TryLockError::Poisoned(turn))) => return Some((turn.into_inner(), left)),
                _ => _ = self.next.compare_exchange(0, id, Relaxed, Relaxed),
            }
            place.get_or_insert_with(|| Place(&self.next, id));
            (job.task)(start..job.len.min(start + job.grain), 0);
        }
        None
    }

    /// Shares out the rows of `out`, at least `grain` at a time. `task` gets the number of its first.
    pub fn run_on_rows<T: Send>(
        &self,
        out: &mut [T],
        width: usize,
        grain: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = out.len();
        let out = Disjoint::new(out);
        self.run(len, grain * width, &|range, _| {
            // SAFETY: the pool's ranges are disjoint.
            task(range.start / width, unsafe { out.slice(range) });
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker hands a task's panic to the caller, so it has none of its own to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let is_called = || self.unclaimed.load(SeqCst) > 0 || self.closing.load(SeqCst);
        while !self.closing.load(SeqCst) {
            self.work(thread);
            if !wait_until(STAY_AWAKE, is_called) {
                self.sleepers.fetch_add(1, SeqCst);
                if !is_called() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    /// Claims ranges until none is left: long ones first, which stream well, then ever shorter ones, so
    /// that all threads finish together.
    fn work(&self, thread: usize) {
        let share = |left: usize| left.div_ceil(2 * self.threads);
        let claim = |left: usize| (left > 0).then(|| left - share(left));
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, claim) {
            // SAFETY: the claim is on the current job, which `run` keeps alive until the claimed grains
            // are counted as finished below.
            let job = unsafe { &*self.job.load(Relaxed).cast::<Job<'_>>() };
            let start = (job.len.div_ceil(job.grain) - left) * job.grain;
            let range = start..job.len.min(start + share(left) * job.grain);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (job.task)(range, thread))) {
                *lock(&job.panic) = Some(panic);
            }
            self.unfinished.fetch_sub(share(left), Release);
        }
    }
}

/// Whether `is_ready` came to hold within `limit`.
fn wait_until(limit: Duration, is_ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..32 {
            if is_ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > limit => return false,
            waited if waited > SPIN => thread::yield_now(),
            _ => {}
        }
    }
}

/// A slice that several threads write, each in its own places.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out parts of a mutable slice, each to one thread.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// For a prefetch. `at` need not be in bounds.
    #[inline(always)]
    pub fn address(&self, at: usize) -> *const u8 {
        self.start.wrapping_add(at).cast_const().cast()
    }

    /// # Safety
    /// No other slice that overlaps `range` may be in use at the same time.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests;
