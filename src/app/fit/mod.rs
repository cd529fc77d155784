//! Fits a model to a machine: which device gets which layers, and how large the steps and the KV
//! cache are. All of it is a pure function of sizes, so `inspect` can show the plan without loading
//! anything, and tests can try any machine.
//!
//! `wishes` reads the flags, `needs` adds up bytes, `search` tries placements in order, `plan` is
//! its result, and `refusal` says what would help if there is none.

mod needs;
mod plan;
mod refusal;
mod search;
#[cfg(test)]
mod tests;
mod wishes;

pub use self::{
    needs::{GpuMemory, Machine, ModelSizes, usage_on_cpu},
    plan::Plan,
    refusal::fit,
    wishes::Wishes,
};
