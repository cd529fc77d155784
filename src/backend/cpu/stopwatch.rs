//! Times the back end's ops from another thread, for `xingserve bench`.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use anyhow::Result;

use crate::backend::{Profile, profile::Spent};

#[derive(Clone, Default)]
pub struct Stopwatch(Arc<Mutex<Option<Profile>>>);

/// Adds its own lifetime to the profile.
pub struct Lap {
    stopwatch: Stopwatch,
    label: String,
    weight_bytes: usize,
    start: Instant,
}

impl Stopwatch {
    /// Times each op that runs during `work`.
    pub fn profile(&self, work: impl FnOnce() -> Result<()>) -> Result<Profile> {
        *self.lock() = Some(Profile::default());
        let start = Instant::now();
        work()?;
        let (seconds, mut profile) =
            (start.elapsed().as_secs_f64(), self.lock().take().unwrap_or_default());
        let seconds = seconds - profile.values().map(|spent| spent.seconds).sum::<f64>();
        profile.insert("between ops".to_owned(), Spent { calls: 1, seconds, weight_bytes: 0 });
        Ok(profile)
    }

    pub(super) fn lap(&self, label: &str) -> Option<Lap> {
        self.weighed_lap(|| (label.to_owned(), 0))
    }

    /// `describe` gives a label and the bytes of weights read, and is called only while profiling.
    pub(super) fn weighed_lap(&self, describe: impl FnOnce() -> (String, usize)) -> Option<Lap> {
        let (label, weight_bytes) = self.lock().is_some().then(describe)?;
        Some(Lap { stopwatch: self.clone(), label, weight_bytes, start: Instant::now() })
    }

    fn lock(&self) -> MutexGuard<'_, Option<Profile>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lap {
    fn drop(&mut self) {
        let seconds = self.start.elapsed().as_secs_f64();
        if let Some(profile) = &mut *self.stopwatch.lock() {
            let spent = profile.entry(std::mem::take(&mut self.label)).or_default();
            spent.calls += 1;
            spent.seconds += seconds;
            spent.weight_bytes += self.weight_bytes;
        }
    }
}
