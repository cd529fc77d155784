//! From the engine's tokens to one stream of deltas, and the parts of a reply that several protocols
//! share.

pub mod deltas;
pub mod logprobs;
pub mod output_blocks;
pub mod raw_input;
pub mod translator;
pub mod usage;
