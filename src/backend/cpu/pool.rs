//! A pool of persistent threads for the forward pass.
//!
//! A decode step has hundreds of short parallel regions, so starting one must cost about a
//! microsecond. Workers therefore spin between regions, and park only when the model has gone idle.
//! They claim tasks from an atomic counter. The calling thread claims tasks too, and waits for the
//! tasks and not for the workers, so a worker that is slow to wake delays nothing.

use std::{
    hint, iter, mem,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::profiler::Profiler;

/// How long a worker spins before it parks: long enough to span the sampling between two steps.
const SPIN_TIME: Duration = Duration::from_millis(2);
const SPINS_PER_YIELD: usize = 256;
/// A claim takes at most `left / (CLAIMS_PER_SHARE * threads)` tasks. So a thread that is three times as
/// slow as the others, such as an efficiency core, does not hold them up.
const CLAIMS_PER_SHARE: usize = 3;

/// One call of `Pool::run_guided`.
struct Region<'a> {
    tasks: usize,
    run: &'a (dyn Fn(Range<usize>) + Sync),
}

/// How many tasks a thread claims at once, if so many are `left`. Kernels are fastest on powers of two.
fn run_length(left: usize, longest_run: usize, threads: usize) -> usize {
    (1 << (left / (CLAIMS_PER_SHARE * threads)).max(1).ilog2()).min(longest_run.max(1))
}

/// Keeps a counter on a cache line of its own.
#[repr(align(128))]
#[derive(Default)]
struct Counter(AtomicUsize);

#[derive(Default)]
struct Shared {
    /// Points into the caller's stack, and is valid while any task is unfinished.
    region: AtomicPtr<Region<'static>>,
    /// Kept outside the region, since it is read before a task is held. A stale value does no harm.
    longest_run: AtomicUsize,
    threads: usize,
    unclaimed: Counter,
    unfinished: Counter,
    sleepers: Counter,
    panicked: AtomicBool,
    closing: AtomicBool,
}

/// Clones share the threads, and take turns with them.
#[derive(Clone)]
pub struct Pool {
    workers: Arc<Workers>,
    profiler: Profiler,
}

struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
    /// Held by the pool whose region is running.
    turn: Mutex<()>,
}

impl Pool {
    pub fn new(threads: usize, profiler: Profiler) -> std::io::Result<Self> {
        let shared = Arc::new(Shared { threads: threads.max(1), ..Shared::default() });
        let mut workers = Workers { shared, handles: Vec::new(), turn: Mutex::default() };
        for i in 1..threads {
            let shared = Arc::clone(&workers.shared);
            workers.handles.push(
                thread::Builder::new().name(format!("cpu-{i}")).spawn(move || shared.serve())?,
            );
        }
        Ok(Self { workers: Arc::new(workers), profiler })
    }

    /// How many threads to cut work for. While scaling is being predicted, those are imagined.
    pub fn threads(&self) -> usize {
        self.profiler.imagined_threads().unwrap_or(self.workers.shared.threads)
    }

    /// Calls `run` once for each of `0..tasks`, and returns when all are done.
    pub fn run(&mut self, tasks: usize, run: impl Fn(usize) + Sync) {
        self.run_guided(tasks, 1, |tasks| tasks.for_each(&run));
    }

    /// Calls `run` for runs of tasks, which together make up `0..tasks`. As in OpenMP's guided schedule,
    /// runs shrink towards the end, so that the threads finish together. Rarely, a run is longer
    /// than `longest_run`.
    pub fn run_guided(
        &mut self,
        tasks: usize,
        longest_run: usize,
        run: impl Fn(Range<usize>) + Sync,
    ) {
        self.run_region(Region { tasks, run: &run }, longest_run);
    }

    fn run_region(&mut self, region: Region, longest_run: usize) {
        let (threads, mut first) = (self.threads(), 0);
        let runs = iter::from_fn(|| {
            let (start, left) = (first, region.tasks - first);
            first += left.min(run_length(left, longest_run, threads));
            (left > 0).then_some(start..first)
        });
        if region.tasks > 1 && self.profiler.imagined_threads().is_some() {
            // The runs are timed on one thread, so that they do not compete for memory bandwidth.
            let start = Instant::now();
            let time = |tasks| {
                let start = Instant::now();
                (region.run)(tasks);
                start.elapsed().as_secs_f64()
            };
            self.profiler.add_region(&Vec::from_iter(runs.map(time)), start);
        } else if region.tasks <= 1 || threads == 1 {
            runs.for_each(region.run);
        } else {
            self.share_out(&region, longest_run);
        }
    }

    fn share_out(&mut self, region: &Region, longest_run: usize) {
        let (Workers { shared, handles, turn }, tasks) = (&*self.workers, region.tasks);
        let _turn = turn.lock().unwrap_or_else(PoisonError::into_inner);
        shared.region.store(ptr::from_ref(region).cast_mut().cast(), Relaxed);
        shared.longest_run.store(longest_run, Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        shared.unclaimed.0.store(tasks, SeqCst);
        if shared.sleepers.0.load(SeqCst) > 0 {
            handles.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.work();
        while !spin_until(|| shared.unfinished.0.load(Acquire) == 0) {}
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU task panicked");
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in mem::take(&mut self.handles) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn work(&self) {
        let mut len = 0;
        while let Ok(left) = self.unclaimed.0.fetch_update(Acquire, Relaxed, |left| {
            len = run_length(left, self.longest_run.load(Relaxed), self.threads);
            left.checked_sub(len)
        }) {
            // SAFETY: we hold an unfinished task, so `share_out` has not returned, and its region and
            // all that it borrows are alive.
            let region = unsafe { &*self.region.load(Relaxed) };
            let first = region.tasks - left;
            if catch_unwind(AssertUnwindSafe(|| (region.run)(first..first + len))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.0.fetch_sub(len, Release);
        }
    }

    fn serve(&self) {
        let is_wanted = || self.unclaimed.0.load(SeqCst) > 0 || self.closing.load(SeqCst);
        while !self.closing.load(SeqCst) {
            self.work();
            if !spin_until(is_wanted) {
                // Announce the sleep, then look again. Either this thread sees a new region, or
                // `share_out` sees the sleeper and unparks it.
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
    fn every_task_runs_once_whether_workers_spin_or_sleep() {
        let mut pool = Pool::new(3, Profiler::default()).unwrap();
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
    fn guided_runs_cover_every_task_once_and_end_with_single_tasks() {
        for threads in [1, 3] {
            let runs = std::sync::Mutex::new(Vec::new());
            let mut pool = Pool::new(threads, Profiler::default()).unwrap();
            pool.run_guided(1000, 32, |tasks| runs.lock().unwrap().push(tasks));
            let mut runs = runs.into_inner().unwrap();
            runs.sort_by_key(|tasks| tasks.start);
            assert!(runs.iter().any(|run| run.len() == 32) && runs[runs.len() - 1].len() == 1);
            assert!(runs.into_iter().flatten().eq(0..1000));
        }
    }

    #[test]
    fn a_stuck_thread_holds_up_only_its_own_task() {
        let (done, is_stuck) = (AtomicUsize::new(0), AtomicBool::new(false));
        Pool::new(3, Profiler::default()).unwrap().run(100, |_| {
            if !is_stuck.swap(true, Relaxed) {
                while done.load(Relaxed) < 99 {
                    thread::yield_now();
                }
            }
            done.fetch_add(1, Relaxed);
        });
        assert_eq!(done.into_inner(), 100);
    }

    #[test]
    #[should_panic(expected = "a CPU task panicked")]
    fn a_panic_in_a_task_reaches_the_caller() {
        Pool::new(2, Profiler::default()).unwrap().run(64, |task| assert_ne!(task, 17));
    }
}
