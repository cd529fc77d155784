//! An OpenAI-compatible inference server for Xing4.0-29B-A4B and its relatives.
//!
//! A request goes down and its tokens come back up, once: `api`, `text`, `engine`, `worker`,
//! `model`, `backend`. No module imports from one above it. `docs/architecture.md` is the map.

mod api;
mod app;
mod backend;
mod engine;
#[cfg(test)]
mod fixtures;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod markdown;
mod model;
mod pooling;
mod progress;
mod prompt_cache;
mod quant;
mod sampler_fields;
mod sampling;
mod text;
mod token;
mod weights;
mod worker;

use std::process::ExitCode;

/// Runs the server with the process's arguments, until it is told to stop.
pub fn main() -> ExitCode {
    app::run()
}
