//! Measures memory bandwidth, which is what bounds decode.

use std::{hint::black_box, time::Instant};

use anyhow::Result;

use super::machine::Machine;
use crate::backend::scratch::huge_pages;

/// Far more than a last-level cache holds.
const PROBE_BYTES: usize = 512 * TASK_BYTES;
/// Not a power of two, or a task's read streams would compete for the same cache sets.
const TASK_BYTES: usize = 1_000 << 10;
/// Noise only ever slows a pass, so the fastest one counts.
const PASSES: usize = 16;

impl Machine {
    /// In bytes per second.
    pub fn measure_bandwidth(&mut self) -> Result<f64> {
        let mut bytes = huge_pages(PROBE_BYTES)?;
        bytes.fill(1);
        let (pool, kernels) = (&mut self.pool, &self.kernels);
        let pass = |_| {
            let start = Instant::now();
            pool.run(PROBE_BYTES / TASK_BYTES, |task| {
                black_box(kernels.read_lines(&bytes[task * TASK_BYTES..][..TASK_BYTES]));
            });
            PROBE_BYTES as f64 / start.elapsed().as_secs_f64()
        };
        Ok((0..PASSES).map(pass).fold(0.0, f64::max))
    }
}
