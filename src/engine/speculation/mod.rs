//! How many tokens are drafted for speculative decoding, and from which source.
//!
//! There are two sources: the model's MTP heads, which the worker runs, and prompt lookup, which needs
//! no model. Drafts change only speed, so nothing here can change a reply.

mod depth;
mod lookup;
mod policy;

pub use self::{
    lookup::Lookup,
    policy::{DraftLimits, DraftPlan, SpeculationConfig, SpeculationPolicy},
};
