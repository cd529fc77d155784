//! The blocks that layers are made of.

mod adapter;
mod feed_forward;
mod gqa;
pub mod hyper;
mod indexer;
pub mod layer;
mod mla;
