//! The request log and the metrics.

pub mod choice_metrics;
pub mod choice_tracker;
pub mod process;
pub mod prompt_cache;
pub mod request_log;
pub mod tally;
pub mod traffic;
