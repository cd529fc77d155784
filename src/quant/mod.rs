//! Tensor formats and their scalar definitions.
//!
//! A row of a matrix is a whole number of blocks. What a block means is written here once, as
//! plainly as possible; back ends lay the same numbers out as they like and are tested against it.

mod blocks;
mod narrow;
mod random;
#[cfg(test)]
pub mod testing;

pub use blocks::{IQ4_NL_LEVELS, q4_k_scale_and_min};
pub use narrow::to_q8_0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    Q8_0,
    Q4_0,
    Q5_0,
    Iq4Nl,
    Q4K,
    Q6K,
}

impl Format {
    /// Weights in one block.
    pub const fn block_len(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => 1,
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 | Self::Iq4Nl => 32,
            Self::Q4K | Self::Q6K => 256,
        }
    }

    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Q8_0 => 34,
            Self::Q4_0 | Self::Iq4Nl => 18,
            Self::Q5_0 => 22,
            Self::Q4K => 144,
            Self::Q6K => 210,
        }
    }

    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether rows of so many `columns` are 16-bit, and can be rounded to Q8_0.
    pub const fn can_narrow(self, columns: usize) -> bool {
        matches!(self, Self::F16 | Self::Bf16) && columns.is_multiple_of(Self::Q8_0.block_len())
    }

    /// Bytes that `weights` take, which must be a whole number of blocks.
    pub const fn bytes_for(self, weights: usize) -> usize {
        weights / self.block_len() * self.block_bytes()
    }

    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes_for(out.len()));
        match self {
            Self::F32 => self.each_block(bytes, out, blocks::single),
            Self::F16 => self.each_block(bytes, out, blocks::half),
            Self::Bf16 => self.each_block(bytes, out, blocks::brain_half),
            Self::Q8_0 => self.each_block(bytes, out, blocks::q8_0),
            Self::Q4_0 => self.each_block(bytes, out, blocks::q4_0),
            Self::Q5_0 => self.each_block(bytes, out, blocks::q5_0),
            Self::Iq4Nl => self.each_block(bytes, out, blocks::iq4_nl),
            Self::Q4K => self.each_block(bytes, out, blocks::q4_k),
            Self::Q6K => self.each_block(bytes, out, blocks::q6_k),
        }
    }

    fn each_block(self, bytes: &[u8], out: &mut [f32], weight: impl Fn(&[u8], usize) -> f32) {
        let blocks = bytes.chunks_exact(self.block_bytes());
        for (block, out) in blocks.zip(out.chunks_exact_mut(self.block_len())) {
            for (i, out) in out.iter_mut().enumerate() {
                *out = weight(block, i);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::Golden;

    #[test]
    fn every_format_decodes_as_the_gguf_package_does() {
        let golden = Golden::open("dequantized.safetensors");
        for (format, name, _) in Format::ALL {
            let expected = golden.floats(&format!("{name}.weights"));
            let mut weights = vec![0.0; 512];
            format.dequantize(&golden.bytes(&format!("{name}.bytes")), &mut weights);
            assert_eq!(weights, expected, "{name}");
        }
    }
}
