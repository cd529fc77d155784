//! Retries with exponential backoff, for every request of a download.

use std::{
    fmt, thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::progress;

/// The pauses between attempts, unless the server says how long to wait.
const PAUSES_MS: [u64; 7] = [250, 500, 1000, 2000, 4000, 8000, 8000];

/// An error that is worth retrying, such as a timeout or a 503. Any other error is final.
#[derive(Debug)]
pub struct Transient {
    pub message: String,
    pub retry_after: Option<Duration>,
}

impl Transient {
    pub fn new(message: String) -> Self {
        Self { message, retry_after: None }
    }
}

impl fmt::Display for Transient {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Transient {}

/// Calls `attempt` until it succeeds, fails with an error that is not [`Transient`], or has used up
/// the pauses or the `retry_limit`.
pub fn retry<T>(retry_limit: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    for usual in PAUSES_MS.map(Duration::from_millis) {
        let error = match attempt() {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let pause = error.downcast_ref().map(|e: &Transient| e.retry_after.unwrap_or(usual));
        let Some(pause) =
            pause.filter(|&pause| pause < retry_limit.saturating_sub(start.elapsed()))
        else {
            return Err(error);
        };
        tracing::warn!("{error:#}; trying again in {} s", pause.as_secs_f32());
        let _task = progress::announce("waiting to try the download again");
        thread::sleep(pause);
    }
    attempt()
}
