//! How many tokens are drafted for speculative decoding, and from which source.
//!
//! There are two sources: a model, which the worker runs, and prompt lookup, which needs none. The
//! model is either the MTP heads or a draft model. Drafts change only speed, so nothing here can change
//! a reply.

mod catch_up;
mod depth;
mod lookup;
mod policy;

pub use self::{
    lookup::Lookup,
    policy::{DraftLimits, DraftPlan, SpeculationConfig, SpeculationPolicy},
};
