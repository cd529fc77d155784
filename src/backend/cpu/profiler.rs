//! The CPU back end's profiler, for `xingserve bench`. Ops time themselves on the engine's thread,
//! while another thread holds a clone that turns the timing on and collects the totals.

use std::{
    mem,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Result;

use super::scaling::RegionTotals;
use crate::backend::profile::{OpTotals, Profile};

#[derive(Clone, Default)]
pub struct Profiler(Arc<Shared>);

#[derive(Default)]
struct Shared {
    recording: Mutex<Option<Recording>>,
    /// 0 unless scaling is being predicted.
    imagined_threads: AtomicUsize,
}

#[derive(Default)]
struct Recording {
    profile: Profile,
    /// The regions since a lap last began or ended.
    regions: RegionTotals,
    /// The regions that were in no lap.
    between_ops: OpTotals,
    /// The profiler's own time, which belongs to no op.
    own_seconds: f64,
}

/// Times one op: when dropped, it adds the time since its creation to the profile.
pub struct Lap {
    profiler: Profiler,
    label: String,
    weight_bytes: usize,
    start: Instant,
}

/// Counts `regions` towards an op, and replaces their wall time in its `seconds` by their tasks' time.
/// The caller adds the op's wall time.
fn count(op: &mut OpTotals, regions: RegionTotals) {
    op.regions += regions.regions;
    op.tasks += regions.tasks;
    op.seconds -= regions.seconds - regions.work_seconds;
    op.parallel_seconds += regions.work_seconds;
    op.predicted_parallel_seconds += regions.predicted_seconds;
}

impl Profiler {
    /// Times each op that runs during `work`. With `imagined_threads`, ops are cut into tasks for that
    /// many threads, and the tasks are run and timed one by one.
    pub fn profile(
        &self,
        imagined_threads: Option<usize>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Profile> {
        *self.lock() = Some(Recording::default());
        self.0.imagined_threads.store(imagined_threads.unwrap_or(0), Relaxed);
        let (start, result) = (Instant::now(), work());
        let seconds = start.elapsed().as_secs_f64();
        self.0.imagined_threads.store(0, Relaxed);
        let Recording { mut profile, regions, mut between_ops, own_seconds } =
            self.lock().take().unwrap_or_default();
        count(&mut between_ops, regions);
        (between_ops.calls, between_ops.seconds) = (1, between_ops.seconds + seconds - own_seconds);
        profile.insert("between ops".to_owned(), between_ops);
        result.map(|()| profile)
    }

    pub(super) fn imagined_threads(&self) -> Option<usize> {
        Some(self.0.imagined_threads.load(Relaxed)).filter(|&threads| threads > 0)
    }

    /// Records the times of the tasks of a region that began at `start`.
    pub(super) fn add_region(&self, tasks: &[Duration], start: Instant) {
        if let (Some(Recording { regions, .. }), Some(threads)) =
            (&mut *self.lock(), self.imagined_threads())
        {
            regions.add(tasks.iter().copied(), threads);
            regions.seconds += start.elapsed().as_secs_f64();
        }
    }

    pub(super) fn lap(&self, label: &str) -> Option<Lap> {
        self.weighed_lap(|| (label.to_owned(), 0))
    }

    /// `describe` gives a label and the bytes of weights read, and is called only while profiling.
    pub(super) fn weighed_lap(&self, describe: impl FnOnce() -> (String, usize)) -> Option<Lap> {
        let mut recording = self.lock();
        let (recording, called) = (recording.as_mut()?, Instant::now());
        count(&mut recording.between_ops, mem::take(&mut recording.regions));
        let ((label, weight_bytes), start) = (describe(), Instant::now());
        recording.own_seconds += (start - called).as_secs_f64();
        Some(Lap { profiler: self.clone(), label, weight_bytes, start })
    }

    fn lock(&self) -> MutexGuard<'_, Option<Recording>> {
        self.0.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lap {
    fn drop(&mut self) {
        let seconds = self.start.elapsed().as_secs_f64();
        if let Some(recording) = &mut *self.profiler.lock() {
            let op = recording.profile.entry(mem::take(&mut self.label)).or_default();
            op.calls += 1;
            op.seconds += seconds;
            op.weight_bytes += self.weight_bytes;
            count(op, mem::take(&mut recording.regions));
            recording.between_ops.seconds -= seconds;
            recording.own_seconds += self.start.elapsed().as_secs_f64() - seconds;
        }
    }
}
