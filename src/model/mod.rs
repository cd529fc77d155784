//! The forward pass, written once for every device.
//!
//! A family's file turns a checkpoint's settings into a [`ModelConfig`], which is a list of layer
//! specs. [`Weights`] loads those layers onto one or more devices, as stages. With a KV cache they
//! become a [`Decoder`], which runs a [`Pass`]. Nothing here knows a file format, a kind of device,
//! or why a row is in the batch.

mod any_device;
mod batches;
mod config;
mod decoder;
mod encoder;
mod families;
mod family;
mod footprint;
mod host_batch;
mod kv_cache;
mod layers;
mod load;
mod loader;
mod mtp;
mod open;
mod pass;
mod rope;
mod row_cost;
mod setting;
mod spec;
mod stage;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod trunk;
mod unread;
mod workspace;

pub use self::{
    config::ModelConfig,
    decoder::Decoder,
    encoder::{Encoder, EncoderConfig},
    families::{FAMILIES, family_of},
    family::Family,
    footprint::Footprint,
    host_batch::{HostBatch, KvPart, PageId, RingId},
    kv_cache::{KvCacheSize, MOST_RING_DRAFTS, RING_REWIND, needs_rings},
    load::{Placement, Weights},
    mtp::{DraftedRows, MtpOutput, Previous},
    open::{add_adapter, open_checkpoint, read_config},
    pass::Pass,
    row_cost::RowCost,
    unread::check_tensors,
    workspace::Logits,
};
