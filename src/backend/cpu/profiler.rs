//! The CPU back end's profiler, for `xingserve bench`. Ops time themselves on the engine's thread,
//! while another thread holds a clone that turns the timing on and collects the totals.

use std::{
    collections::BTreeMap,
    mem,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use anyhow::Result;

use super::scaling::{TimedRegion, add_regions};
use crate::backend::profile::Profile;

#[derive(Clone, Default)]
pub struct Profiler(Arc<Shared>);

#[derive(Default)]
struct Shared {
    recording: Mutex<Option<Recording>>,
    /// Spares each op the lock when nothing is being recorded.
    is_recording: AtomicBool,
    /// 0 unless scaling is being predicted.
    imagined_threads: AtomicUsize,
}

const BETWEEN_OPS: &str = "between ops";

#[derive(Default)]
struct Recording {
    /// Until `finish`, an op's `seconds` leave out its timed regions.
    profile: Profile,
    regions: BTreeMap<String, Vec<TimedRegion>>,
    /// The regions since a lap last began or ended, and the time that they took.
    recent: (Vec<TimedRegion>, f64),
    /// The time in laps, and the profiler's own.
    accounted_seconds: f64,
}

impl Recording {
    /// Counts the recent regions towards an op, and returns the time that they took.
    fn assign_recent(&mut self, label: &str) -> f64 {
        if !self.recent.0.is_empty() {
            self.regions.entry(label.to_owned()).or_default().append(&mut self.recent.0);
        }
        mem::take(&mut self.recent.1)
    }

    fn finish(mut self, seconds: f64) -> Profile {
        let rest = seconds - self.assign_recent(BETWEEN_OPS) - self.accounted_seconds;
        let between_ops = self.profile.entry(BETWEEN_OPS.to_owned()).or_default();
        (between_ops.calls, between_ops.seconds) = (1, rest);
        for (label, mut regions) in self.regions {
            add_regions(self.profile.entry(label).or_default(), &mut regions);
        }
        self.profile
    }
}

/// Times one op: when dropped, it adds the time since its creation to the profile.
pub struct Lap {
    profiler: Profiler,
    label: String,
    weight_bytes: usize,
    start: Instant,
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
        self.0.is_recording.store(true, Relaxed);
        self.0.imagined_threads.store(imagined_threads.unwrap_or(0), Relaxed);
        let (start, result) = (Instant::now(), work());
        let seconds = start.elapsed().as_secs_f64();
        self.0.imagined_threads.store(0, Relaxed);
        self.0.is_recording.store(false, Relaxed);
        let recording = self.lock().take().unwrap_or_default();
        result.map(|()| recording.finish(seconds))
    }

    pub(super) fn imagined_threads(&self) -> Option<usize> {
        Some(self.0.imagined_threads.load(Relaxed)).filter(|&threads| threads > 0)
    }

    /// Records the times of the tasks of a region that began at `start`.
    pub(super) fn add_region(&self, task_seconds: &[f64], start: Instant) {
        if let (Some(Recording { recent: (regions, seconds), .. }), Some(threads)) =
            (&mut *self.lock(), self.imagined_threads())
        {
            regions.push(TimedRegion::new(task_seconds, threads));
            *seconds += start.elapsed().as_secs_f64();
        }
    }

    pub(super) fn lap(&self, label: &str) -> Option<Lap> {
        self.weighed_lap(|| (label.to_owned(), 0))
    }

    /// `describe` gives a label and the bytes of weights read, and is called only while profiling.
    pub(super) fn weighed_lap(&self, describe: impl FnOnce() -> (String, usize)) -> Option<Lap> {
        let called = self.0.is_recording.load(Relaxed).then(Instant::now)?;
        let mut recording = self.lock();
        let recording = recording.as_mut()?;
        let in_regions = recording.assign_recent(BETWEEN_OPS);
        let ((label, weight_bytes), start) = (describe(), Instant::now());
        recording.accounted_seconds += in_regions + (start - called).as_secs_f64();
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
            let in_regions = recording.assign_recent(&self.label);
            let op = recording.profile.entry(mem::take(&mut self.label)).or_default();
            op.calls += 1;
            op.seconds += seconds - in_regions;
            op.weight_bytes += self.weight_bytes;
            recording.accounted_seconds += self.start.elapsed().as_secs_f64();
        }
    }
}
