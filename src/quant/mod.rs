//! Tensor formats and their scalar definitions.
//!
//! A row of a matrix is a whole number of blocks. What a block means is written here once, as
//! plainly as possible; back ends lay the same numbers out as they like and are tested against it.

mod blocks;
mod floats;
mod lattices;
mod narrow;
mod random;
#[cfg(test)]
pub mod testing;

use std::fmt;

pub use self::{
    blocks::{Block, Levels},
    floats::FP8_BITS_TO_VALUE,
    narrow::to_q8_0,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// An f32 scale and 32 E4M3 numbers. Files keep the scales apart.
    Fp8,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Iq4Nl,
    Mxfp4,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Xs,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

struct Facts {
    format: Format,
    name: &'static str,
    gguf_type: Option<u32>,
    block_len: usize,
    block_bytes: usize,
}

/// In the enum's order.
const FACTS: [Facts; 22] = {
    const fn row(format: Format, name: &'static str, gguf: u32, len: usize, bytes: usize) -> Facts {
        Facts { format, name, gguf_type: Some(gguf), block_len: len, block_bytes: bytes }
    }
    [
        row(Format::F32, "F32", 0, 1, 4),
        row(Format::F16, "F16", 1, 1, 2),
        row(Format::Bf16, "BF16", 30, 1, 2),
        Facts { gguf_type: None, ..row(Format::Fp8, "FP8", 0, 32, 36) },
        row(Format::Q8_0, "Q8_0", 8, 32, 34),
        row(Format::Q4_0, "Q4_0", 2, 32, 18),
        row(Format::Q4_1, "Q4_1", 3, 32, 20),
        row(Format::Q5_0, "Q5_0", 6, 32, 22),
        row(Format::Q5_1, "Q5_1", 7, 32, 24),
        row(Format::Iq4Nl, "IQ4_NL", 20, 32, 18),
        row(Format::Mxfp4, "MXFP4", 39, 32, 17),
        row(Format::Q2K, "Q2_K", 10, 256, 84),
        row(Format::Q3K, "Q3_K", 11, 256, 110),
        row(Format::Q4K, "Q4_K", 12, 256, 144),
        row(Format::Q5K, "Q5_K", 13, 256, 176),
        row(Format::Q6K, "Q6_K", 14, 256, 210),
        row(Format::Iq4Xs, "IQ4_XS", 23, 256, 136),
        row(Format::Iq2Xxs, "IQ2_XXS", 16, 256, 66),
        row(Format::Iq2Xs, "IQ2_XS", 17, 256, 74),
        row(Format::Iq2S, "IQ2_S", 22, 256, 82),
        row(Format::Iq3Xxs, "IQ3_XXS", 18, 256, 98),
        row(Format::Iq3S, "IQ3_S", 21, 256, 110),
    ]
};

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(FACTS[*self as usize].name)
    }
}

impl Format {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        FACTS.iter().map(|facts| facts.format)
    }

    pub const fn gguf_type(self) -> Option<u32> {
        FACTS[self as usize].gguf_type
    }

    /// Weights in one block.
    pub const fn block_len(self) -> usize {
        FACTS[self as usize].block_len
    }

    pub const fn block_bytes(self) -> usize {
        FACTS[self as usize].block_bytes
    }

    /// Whether its weights are whole-numbered levels under a scale.
    pub const fn is_quantized(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::Bf16 | Self::Fp8)
    }

    /// Whether rows of so many `columns` become smaller as Q8_0. F32 is kept only where it matters.
    pub const fn can_narrow(self, columns: usize) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::Fp8)
            && columns.is_multiple_of(Self::Q8_0.block_len())
    }

    /// Bytes that `weights` take, which must be a whole number of blocks.
    pub const fn bytes_for(self, weights: usize) -> usize {
        weights / self.block_len() * self.block_bytes()
    }

    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes_for(out.len()));
        match self {
            Self::F32 => floats::widen(bytes, out, f32::from_le_bytes),
            Self::F16 => floats::widen(bytes, out, |bits| half::f16::from_le_bytes(bits).into()),
            Self::Bf16 => floats::widen(bytes, out, |bits| half::bf16::from_le_bytes(bits).into()),
            Self::Fp8 => floats::widen_fp8(bytes, out),
            _ => {
                let (mut block, levels) = (Block::default(), self.levels());
                let outs = out.chunks_exact_mut(self.block_len());
                for (bytes, out) in bytes.chunks_exact(self.block_bytes()).zip(outs) {
                    block.read(self, bytes);
                    block.write_weights(levels, out);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::Golden;

    #[test]
    fn every_format_decodes_as_the_gguf_and_ml_dtypes_packages_do() {
        let golden = Golden::open("dequantized.safetensors");
        for (index, format) in Format::all().enumerate() {
            let expected = golden.floats(&format!("{format}.weights"));
            let mut weights = vec![0.0; expected.len()];
            format.dequantize(&golden.bytes(&format!("{format}.bytes")), &mut weights);
            assert_eq!((weights, format as usize), (expected, index), "{format}");
        }
    }
}
