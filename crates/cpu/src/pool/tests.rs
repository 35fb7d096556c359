use std::sync::Barrier;

use super::*;

fn pool(threads: usize) -> Pool {
    Pool::new(NonZeroUsize::new(threads).unwrap()).unwrap()
}

/// Runs a job that cannot finish until every thread has taken part.
fn run_on_each_thread(pool: &Pool, task: impl Fn(usize) + Sync) {
    let all_here = Barrier::new(pool.threads());
    pool.run(pool.threads(), 1, &|_, thread| {
        all_here.wait();
        task(thread);
    });
}

fn wait_for_sleep(pool: &Pool) {
    let asleep = || pool.shared.sleepers.load(SeqCst) == pool.workers.len();
    assert!(wait_until(Duration::from_secs(60), asleep), "idle workers stayed awake");
}

#[test]
fn every_row_is_written_once() {
    for threads in [1, 2, 7] {
        let pool = pool(threads);
        for (len, width, grain) in [(0, 1, 1), (1, 1, 4), (1000, 1, 1), (1001, 7, 3), (1003, 10, 64)] {
            let mut out = vec![0; len];
            pool.run_on_rows(&mut out, width, grain, |first, rows| {
                assert_eq!(first % grain, 0);
                rows.iter_mut().zip(first * width..).for_each(|(out, index)| *out += index + 1);
            });
            assert_eq!(out, (1..=len).collect::<Vec<_>>());
        }
    }
}

#[test]
fn workers_sleep_when_idle_and_wake_for_work() {
    let pool = pool(4);
    for _ in 0..3 {
        wait_for_sleep(&pool);
        let seen = AtomicUsize::new(0);
        run_on_each_thread(&pool, |thread| _ = seen.fetch_or(1 << thread, Relaxed));
        assert_eq!(seen.into_inner(), 0b1111);
    }
}

#[test]
fn a_worker_that_never_runs_holds_nothing_up() {
    let mut pool = pool(1);
    Arc::get_mut(&mut pool.shared).unwrap().threads = 2;
    pool.workers.push(thread::spawn(|| {}));
    let done = AtomicUsize::new(0);
    pool.run(100, 1, &|range, _| _ = done.fetch_add(range.len(), Relaxed));
    assert_eq!(done.into_inner(), 100);
}

#[test]
fn callers_share_a_pool_with_more_threads_than_cores() {
    let pool = pool(4 * thread::available_parallelism().unwrap().get());
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut counts = [0; 97];
                for _ in 0..2000 {
                    pool.run_on_rows(&mut counts, 1, 1, |_, counts| counts.iter_mut().for_each(|n| *n += 1));
                }
                assert_eq!(counts, [2000; 97]);
            });
        }
    });
}

#[test]
fn a_panic_in_a_worker_reaches_the_caller_and_spares_the_pool() {
    let pool = pool(2);
    let failing = || run_on_each_thread(&pool, |thread| assert!(thread == 0, "in a worker"));
    let panic = catch_unwind(AssertUnwindSafe(failing)).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"in a worker"));
    run_on_each_thread(&pool, |_| {});
}

#[test]
fn a_caller_goes_on_while_another_has_the_workers_and_gets_them_next() {
    let (pool, gate) = (pool(2), Barrier::new(2));
    thread::scope(|scope| {
        let long_op = scope.spawn(|| {
            run_on_each_thread(&pool, |thread| (0..2 * thread).for_each(|_| _ = gate.wait()));
            // The other caller is still waiting for its turn, so this op gets no worker.
            pool.run(9, 1, &|range, thread| assert_eq!((range.len(), thread), (1, 0)));
        });
        gate.wait();
        let done = AtomicUsize::new(0);
        pool.run(100, 1, &|range, _| _ = done.fetch_add(range.len(), Relaxed));
        assert_eq!(done.into_inner(), 100);

        let (long_op, all_here) = (Mutex::new(Some(long_op)), Barrier::new(2));
        pool.run(3, 1, &|range, _| {
            if range.start > 0 {
                all_here.wait();
                return;
            }
            gate.wait();
            lock(&long_op).take().unwrap().join().unwrap();
        });
    });
}
