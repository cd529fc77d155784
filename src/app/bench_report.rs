//! The tables of `xingserve bench`: where a workload's time goes, and how it would scale.

use serde::Serialize;

use crate::backend::Profile;

/// One op's part in a workload.
#[derive(Serialize)]
pub struct Op {
    op: String,
    calls: usize,
    microseconds_each: f64,
    share_of_time: f64,
    /// Only for an op that reads weights.
    share_of_bandwidth: Option<f64>,
}

/// The op that takes the most time comes first.
pub fn ops(profile: Profile, bandwidth: f64) -> Vec<Op> {
    let total: f64 = profile.values().map(|spent| spent.seconds).sum();
    let mut ops = Vec::from_iter(profile.into_iter().map(|(op, spent)| Op {
        op,
        calls: spent.calls,
        microseconds_each: 1e6 * spent.seconds / spent.calls as f64,
        share_of_time: spent.seconds / total,
        share_of_bandwidth:
            (spent.weight_bytes > 0).then(|| spent.weight_bytes as f64 / spent.seconds / bandwidth),
    }));
    ops.sort_by(|a, b| b.share_of_time.total_cmp(&a.share_of_time));
    ops
}

pub fn table(name: &str, ops: &[Op]) -> String {
    let head =
        format!("\n{name:<24}{:>8}{:>12}{:>8}{:>11}", "calls", "µs each", "time", "bandwidth");
    ops.iter().fold(head, |table, entry| {
        let Op { op, calls, microseconds_each: each, .. } = entry;
        let time = 100.0 * entry.share_of_time;
        let used = entry.share_of_bandwidth.map(|share| format!("{:.0}%", 100.0 * share));
        table
            + &format!(
                "\n{op:<24}{calls:>8}{each:>12.1}{time:>7.1}%{:>11}",
                used.unwrap_or_default()
            )
    })
}

/// The speed-up over one thread that so many `threads` could reach, memory bandwidth aside.
#[derive(Serialize)]
pub struct Scaling {
    threads: usize,
    predicted_speed_up: f64,
    ops: Vec<OpScaling>,
}

#[derive(Serialize)]
struct OpScaling {
    op: String,
    /// The share of the op's work that lies in no parallel region.
    serial_share: f64,
    tasks_per_region: f64,
    predicted_speed_up: f64,
    predicted_share_of_time: f64,
}

impl Scaling {
    /// `profile` must have been made for imagined `threads`.
    pub fn of(profile: Profile, threads: usize) -> Self {
        let predicted = Vec::from_iter(
            profile
                .values()
                .map(|op| op.seconds - op.parallel_seconds + op.predicted_parallel_seconds),
        );
        let (alone, together): (f64, f64) =
            (profile.values().map(|op| op.seconds).sum(), predicted.iter().sum());
        let mut ops =
            Vec::from_iter(profile.into_iter().zip(predicted).map(|((op, spent), predicted)| {
                OpScaling {
                    op,
                    serial_share: 1.0 - spent.parallel_seconds / spent.seconds,
                    tasks_per_region: spent.tasks as f64 / spent.regions.max(1) as f64,
                    predicted_speed_up: spent.seconds / predicted,
                    predicted_share_of_time: predicted / together,
                }
            }));
        ops.sort_by(|a, b| b.predicted_share_of_time.total_cmp(&a.predicted_share_of_time));
        Self { threads, predicted_speed_up: alone / together, ops }
    }

    pub fn table(&self, name: &str) -> String {
        let Self { threads, predicted_speed_up: speed_up, ops } = self;
        let head = format!(
            "\n{name} on {threads} threads: predicted {speed_up:.1} times as fast as on one, memory bandwidth aside\n{:<24}{:>8}{:>8}{:>10}{:>8}",
            "", "serial", "tasks", "speed-up", "time"
        );
        ops.iter().fold(head, |table, entry| {
            let OpScaling { op, tasks_per_region: tasks, predicted_speed_up: speed_up, .. } = entry;
            let [serial, time] =
                [entry.serial_share, entry.predicted_share_of_time].map(|share| 100.0 * share);
            table + &format!("\n{op:<24}{serial:>7.0}%{tasks:>8.0}{speed_up:>10.1}{time:>7.1}%")
        })
    }
}
