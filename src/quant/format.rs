//! The list of tensor formats, with their names, GGUF type numbers and block sizes.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// A block is an f32 scale and 32 E4M3 numbers. Checkpoints keep the scales in a separate
    /// tensor, and the loader joins the two.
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
    Iq1S,
    Iq1M,
}

struct FormatInfo {
    format: Format,
    name: &'static str,
    gguf_type: Option<u32>,
    block_len: usize,
    block_bytes: usize,
}

/// Indexed by `Format as usize`.
const FORMATS: [FormatInfo; 24] = {
    const fn row(
        format: Format,
        name: &'static str,
        gguf: u32,
        len: usize,
        bytes: usize,
    ) -> FormatInfo {
        FormatInfo { format, name, gguf_type: Some(gguf), block_len: len, block_bytes: bytes }
    }
    [
        row(Format::F32, "F32", 0, 1, 4),
        row(Format::F16, "F16", 1, 1, 2),
        row(Format::Bf16, "BF16", 30, 1, 2),
        FormatInfo { gguf_type: None, ..row(Format::Fp8, "FP8", 0, 32, 36) },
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
        row(Format::Iq1S, "IQ1_S", 19, 256, 50),
        row(Format::Iq1M, "IQ1_M", 29, 256, 56),
    ]
};

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(FORMATS[*self as usize].name)
    }
}

impl Format {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        FORMATS.iter().map(|info| info.format)
    }

    /// The reverse of `as usize`, for a const generic.
    pub const fn numbered(number: usize) -> Self {
        FORMATS[number].format
    }

    pub const fn gguf_type(self) -> Option<u32> {
        FORMATS[self as usize].gguf_type
    }

    /// Weights in one block.
    pub const fn block_len(self) -> usize {
        FORMATS[self as usize].block_len
    }

    pub const fn block_bytes(self) -> usize {
        FORMATS[self as usize].block_bytes
    }

    /// Whether the weights are integers times a scale. FP8 counts as a float format.
    pub const fn is_quantized(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::Bf16 | Self::Fp8)
    }

    /// Whether a matrix with so many `columns` can be requantised to Q8_0 at load. F32 is left
    /// alone, since files use it only where precision matters.
    pub const fn can_requantize(self, columns: usize) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::Fp8)
            && columns.is_multiple_of(Self::Q8_0.block_len())
    }

    /// The size of so many `weights`, which must be a whole number of blocks.
    pub const fn bytes_for(self, weights: usize) -> usize {
        weights / self.block_len() * self.block_bytes()
    }
}
