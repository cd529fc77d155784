//! Predicts how parallel regions would scale, from the times of their tasks.

use crate::backend::profile::OpTotals;

/// What starting and ending a region is taken to cost.
const REGION_SECONDS: f64 = 1e-6;

/// One parallel region, whose tasks were timed one by one.
#[derive(Clone, Copy)]
pub struct TimedRegion {
    tasks: usize,
    /// What one thread takes for all tasks.
    work_seconds: f64,
    speed_up: f64,
}

impl TimedRegion {
    /// Deals the tasks out in order, each to the first of `threads` that is free, as the pool does.
    pub fn new(task_seconds: &[f64], threads: usize) -> Self {
        let mut ends = vec![0.0; threads];
        for seconds in task_seconds {
            let first_free = ends.iter_mut().min_by(|a: &&mut f64, b| a.total_cmp(b));
            first_free.into_iter().for_each(|end| *end += seconds);
        }
        let work_seconds = task_seconds.iter().sum();
        let speed_up = work_seconds / (REGION_SECONDS + ends.into_iter().fold(0.0, f64::max));
        Self { tasks: task_seconds.len(), work_seconds, speed_up }
    }
}

/// Adds all the `regions` of an op to its totals.
///
/// If the system suspends the thread during a task, that task seems to take longer than all others
/// together. So regions with the same number of tasks are all given their median speed-up.
pub fn add_regions(op: &mut OpTotals, regions: &mut [TimedRegion]) {
    regions.sort_by(|a, b| a.tasks.cmp(&b.tasks).then(a.speed_up.total_cmp(&b.speed_up)));
    for alike in regions.chunk_by(|a, b| a.tasks == b.tasks) {
        let median = alike[(alike.len() - 1) / 2];
        let work_seconds: f64 = alike.iter().map(|region| region.work_seconds).sum();
        op.regions += alike.len();
        op.tasks += alike.len() * median.tasks;
        op.seconds += work_seconds;
        op.parallel_seconds += work_seconds;
        op.predicted_parallel_seconds += work_seconds / median.speed_up.max(f64::MIN_POSITIVE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn predict(regions: &[&[f64]]) -> OpTotals {
        let mut op = OpTotals::default();
        add_regions(
            &mut op,
            &mut Vec::from_iter(regions.iter().map(|tasks| TimedRegion::new(tasks, 2))),
        );
        op
    }

    #[test]
    fn a_region_lasts_as_long_as_its_busiest_thread() {
        let op = predict(&[&[3.0, 1.0, 1.0, 2.0, 1.0]]);
        assert_eq!((op.tasks, op.parallel_seconds), (5, 8.0));
        assert!((op.predicted_parallel_seconds - 4.0 - REGION_SECONDS).abs() < 1e-9);
    }

    #[test]
    fn a_rare_slow_task_is_noise_and_a_usual_one_is_not() {
        let (even, uneven): (&[f64], &[f64]) = (&[1.0, 1.0], &[9.0, 1.0]);
        assert!((predict(&[even, uneven, even]).predicted_parallel_seconds - 7.0).abs() < 1e-3);
        assert!((predict(&[uneven, even, uneven]).predicted_parallel_seconds - 19.8).abs() < 1e-3);
    }
}
