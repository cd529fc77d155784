//! Predicts how a parallel region would scale, from the times of its tasks.

use std::time::Duration;

/// What starting and ending a region is taken to cost.
const REGION_SECONDS: f64 = 1e-6;

/// Sums over the parallel regions so far.
#[derive(Clone, Copy, Default)]
pub struct RegionTotals {
    pub regions: usize,
    pub tasks: usize,
    /// From each region's start to its end, here.
    pub seconds: f64,
    /// What one thread would take for all tasks.
    pub work_seconds: f64,
    /// What the imagined threads would take.
    pub predicted_seconds: f64,
}

impl RegionTotals {
    /// Deals the tasks out in order, each to the first of `threads` that is free, as the pool does.
    pub fn add(&mut self, tasks: impl Iterator<Item = Duration>, threads: usize) {
        let mut ends = vec![0.0; threads];
        for seconds in tasks.map(|time| time.as_secs_f64()) {
            let first_free = ends.iter_mut().min_by(|a: &&mut f64, b| a.total_cmp(b));
            first_free.into_iter().for_each(|end| *end += seconds);
            self.tasks += 1;
            self.work_seconds += seconds;
        }
        self.regions += 1;
        self.predicted_seconds += REGION_SECONDS + ends.into_iter().fold(0.0, f64::max);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_lasts_as_long_as_its_busiest_thread() {
        let mut totals = RegionTotals::default();
        totals.add([3, 1, 1, 2, 1].into_iter().map(Duration::from_secs), 2);
        assert_eq!((totals.tasks, totals.work_seconds), (5, 8.0));
        assert_eq!(totals.predicted_seconds, 4.0 + REGION_SECONDS);
    }
}
