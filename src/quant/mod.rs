//! Tensor formats, and plain scalar code that says what their bytes mean.
//!
//! A row of a matrix is a whole number of blocks, each a fixed number of weights in a fixed number
//! of bytes. This module dequantises them as simply as it can. Back ends repack the same numbers
//! for speed, and are tested against it.
//!
//! To add a quantised format, list it in `format`, unpack it in `dequantize`, and give its levels
//! in `blocks`.

mod blocks;
mod dequantize;
mod floats;
mod format;
mod lattices;
mod quantize;
mod random;
#[cfg(test)]
pub mod testing;

pub use self::{
    blocks::{Levels, UnpackedBlock},
    floats::FP8_BITS_TO_VALUE,
    format::Format,
    lattices::{Lattice, LatticeBlock, Signs},
    quantize::{largest_magnitude, to_q8_0},
};
