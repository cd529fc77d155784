//! The ops that a forward pass is made of, and the devices that run them.
//!
//! A model is written once, against the traits [`Memory`] and [`Backend`]. `cpu` and `cuda`
//! implement them for speed, and `reference` implements them plainly, for tests to compare with. An
//! op is as large as a fused kernel. It knows buffers and weight layouts, but no model family and
//! no request.
//!
//! A *row* is one token of a step, and a *cache row* is one position's entry in a KV cache. A row's
//! result depends on whether it is a bulk row, but never on the other rows of its batch or on the
//! number of threads, because every value is summed in one fixed order.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod encoder_ops;
mod host;
mod memory;
mod operands;
mod ops;
mod profile;
pub mod reference;
mod reference_encoder;
mod rows;
mod scalar;
mod scratch;

pub use self::{
    cpu::packed_bytes,
    encoder_ops::{EncoderOps, LayerNorm},
    memory::{Memory, ParkedRows},
    operands::*,
    ops::*,
    profile::Profile,
};
