//! The times of ops or kernels, as `xingserve bench` prints them.

use std::collections::BTreeMap;

/// The sums over all calls of one op or kernel.
#[derive(Clone, Copy, Default)]
pub struct OpTotals {
    pub calls: usize,
    pub seconds: f64,
    pub weight_bytes: usize,
    /// This and the rest are filled only when the CPU's scaling is predicted. `seconds` is then one
    /// thread's time.
    pub regions: usize,
    pub tasks: usize,
    /// The part of `seconds` that lies in parallel regions.
    pub parallel_seconds: f64,
    /// What the imagined threads would take for that part.
    pub predicted_parallel_seconds: f64,
}

/// The totals under each label, such as `attention` or `gemm 768x3584`.
pub type Profile = BTreeMap<String, OpTotals>;
