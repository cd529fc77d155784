//! What the cache on disk reports to the metrics.

use std::sync::atomic::AtomicU64;

/// Sizes are those of whole files.
#[derive(Default)]
pub struct Counters {
    /// What the folder held when it was last surveyed, and what this server has written since.
    pub bytes: AtomicU64,
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
    /// Pages and rings that lookups have handed over.
    pub hits: AtomicU64,
    pub evictions: AtomicU64,
    pub write_errors: AtomicU64,
}
