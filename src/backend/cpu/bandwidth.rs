//! How fast the threads can read memory, which is the limit on decoding.

use std::{hint::black_box, time::Instant};

use anyhow::Result;

use super::Cpu;
use crate::backend::scratch::huge_pages;

/// Well beyond a last-level cache.
const PROBE_BYTES: usize = 512 * TASK_BYTES;
/// No power of two, or a task's streams would compete for the same cache sets.
const TASK_BYTES: usize = 1_000 << 10;
/// Noise only ever slows a pass, so the fastest one counts.
const PASSES: usize = 16;

impl Cpu {
    /// In bytes per second.
    pub fn measure_bandwidth(&mut self) -> Result<f64> {
        let mut bytes = huge_pages(PROBE_BYTES)?;
        bytes.fill(1);
        let (pool, kernels) = (&mut self.machine.pool, &self.machine.kernels);
        let pass = |_| {
            let start = Instant::now();
            pool.run(PROBE_BYTES / TASK_BYTES, |task| {
                black_box(kernels.touch(&bytes[task * TASK_BYTES..][..TASK_BYTES]));
            });
            PROBE_BYTES as f64 / start.elapsed().as_secs_f64()
        };
        Ok((0..PASSES).map(pass).fold(0.0, f64::max))
    }
}
