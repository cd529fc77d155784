//! Persistent threads for the forward pass.
//!
//! A token has hundreds of short parallel regions, so hand-over must cost about a microsecond:
//! helpers spin between regions and park only when the model has gone quiet. The caller works too,
//! and waits for tasks rather than for threads, so a helper that is asleep delays nobody.

use std::{
    hint, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// Long enough to bridge the sampling between two steps.
const SPIN_TIME: Duration = Duration::from_millis(2);
const SPINS_PER_YIELD: usize = 256;

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

/// Keeps a counter on a cache line of its own.
#[repr(align(128))]
#[derive(Default)]
struct Counter(AtomicUsize);

#[derive(Default)]
struct Shared {
    /// Valid while any task is unfinished.
    job: AtomicPtr<Job<'static>>,
    unclaimed: Counter,
    unfinished: Counter,
    sleepers: Counter,
    panicked: AtomicBool,
    closing: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self { shared: Arc::default(), helpers: Vec::new() };
        for i in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.helpers.push(
                thread::Builder::new().name(format!("cpu-{i}")).spawn(move || shared.serve())?,
            );
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `run` once for each of `0..tasks`, and returns when all are done.
    pub fn run(&mut self, tasks: usize, run: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(run);
        }
        let (shared, job) = (&*self.shared, Job { tasks, run: &run });
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        shared.unclaimed.0.store(tasks, SeqCst);
        if shared.sleepers.0.load(SeqCst) > 0 {
            self.helpers.iter().for_each(|helper| helper.thread().unpark());
        }
        shared.work();
        while !spin_until(|| shared.unfinished.0.load(Acquire) == 0) {}
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU task panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for helper in mem::take(&mut self.helpers) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

impl Shared {
    fn work(&self) {
        while let Ok(left) = self.unclaimed.0.fetch_update(Acquire, Relaxed, |n| n.checked_sub(1)) {
            // SAFETY: we hold an unfinished task, so `Pool::run` has not returned, and its job and
            // all that the job borrows are alive.
            let job = unsafe { &*self.job.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| (job.run)(job.tasks - left))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.0.fetch_sub(1, Release);
        }
    }

    fn serve(&self) {
        let is_wanted = || self.unclaimed.0.load(SeqCst) > 0 || self.closing.load(SeqCst);
        while !self.closing.load(SeqCst) {
            self.work();
            if !spin_until(is_wanted) {
                // Announce first, then look again: either we see the job or its author sees us.
                self.sleepers.0.fetch_add(1, SeqCst);
                if !is_wanted() {
                    thread::park();
                }
                self.sleepers.0.fetch_sub(1, SeqCst);
            }
        }
    }
}

/// Whether `done` came true within `SPIN_TIME`. Yields now and then, in case the thread that we
/// wait for needs this core.
fn spin_until(done: impl Fn() -> bool) -> bool {
    let mut start = None;
    while start.is_none_or(|start: Instant| start.elapsed() < SPIN_TIME) {
        for _ in 0..SPINS_PER_YIELD {
            if done() {
                return true;
            }
            hint::spin_loop();
        }
        thread::yield_now();
        start.get_or_insert_with(Instant::now);
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_helpers_spin_or_sleep() {
        let mut pool = Pool::new(3).unwrap();
        for round in 0..300 {
            let counts: Vec<_> = (0..round % 40).map(|_| AtomicUsize::new(0)).collect();
            pool.run(counts.len(), |task| _ = counts[task].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            if round % 50 == 0 {
                thread::sleep(3 * SPIN_TIME);
            }
        }
    }

    #[test]
    #[should_panic(expected = "a CPU task panicked")]
    fn a_panic_in_a_task_reaches_the_caller() {
        Pool::new(2).unwrap().run(64, |task| assert_ne!(task, 17));
    }
}
