//! One unpacked form for the blocks of every quantised format.
//!
//! GGUF's formats differ mostly in how they pack their bits. Unpacked, each weight has a *code*,
//! which stands for a small integer, its *level*: in Q4_0, code 3 is level -5. Some formats have an
//! integer *scale* and *minimum* for every 16 weights. The whole block has float *factors*, which
//! ggml calls `d` and `dmin`.

use half::f16;

use super::format::Format;

/// The smallest sub-block that any format gives a scale and a minimum.
const STEP: usize = 16;

/// Weight `i` is `factor * gain * scales[i / 16] * level(codes[i]) - min_factor * mins[i / 16]`.
///
/// Reading a block sets only the fields that its format has, and the others keep their defaults. So
/// do not reuse one value for two formats.
pub struct UnpackedBlock {
    pub factor: f16,
    /// A power of two: MXFP4's exponent, or a constant of an IQ format.
    pub gain: f32,
    pub scales: [i8; 16],
    pub min_factor: f16,
    pub mins: [u8; 16],
    pub codes: [u8; 256],
}

/// How a code becomes a level.
#[derive(Clone, Copy)]
pub enum Levels {
    /// The code, as a signed byte, minus this zero point.
    Minus(i8),
    /// The code is an index into this table.
    Table([i8; 16]),
}

impl Format {
    pub const fn levels(self) -> Levels {
        match self {
            Self::Q3K => Levels::Minus(4),
            Self::Q4_0 => Levels::Minus(8),
            Self::Q5_0 => Levels::Minus(16),
            Self::Q6K => Levels::Minus(32),
            Self::Iq4Nl | Self::Iq4Xs => Levels::Table([
                -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
            ]),
            Self::Mxfp4 => mirrored(&[0, 1, 2, 3, 4, 6, 8, 12]),
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => mirrored(&[8, 25, 43, 0]),
            Self::Iq3Xxs => mirrored(&[4, 12, 20, 28, 36, 44, 52, 62]),
            Self::Iq3S => mirrored(&[1, 3, 5, 7, 9, 11, 13, 15]),
            // In eighths: -1, 0 and 1 plus an eighth, and then the same minus an eighth.
            Self::Iq1S | Self::Iq1M => {
                Levels::Table([-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0])
            }
            _ => Levels::Minus(0),
        }
    }

    /// The byte offset of a block's f16 factor. MXFP4 and IQ1_M have no such field.
    pub(super) const fn factor_offset(self) -> usize {
        match self {
            Self::Q2K => 80,
            Self::Q3K => 108,
            Self::Q6K => 208,
            _ => 0,
        }
    }
}

/// A table of the magnitudes `sizes` and then their negatives, so that a code's top bit is its
/// sign.
const fn mirrored(sizes: &[i8]) -> Levels {
    let (mut table, mut i) = ([0; 16], 0);
    while i < sizes.len() {
        (table[i], table[sizes.len() + i]) = (sizes[i], -sizes[i]);
        i += 1;
    }
    Levels::Table(table)
}

impl Default for UnpackedBlock {
    fn default() -> Self {
        let (factor, min_factor) = (f16::ONE, f16::ZERO);
        Self { factor, gain: 1.0, scales: [1; 16], min_factor, mins: [1; 16], codes: [0; 256] }
    }
}

impl UnpackedBlock {
    pub fn write_weights(&self, levels: Levels, out: &mut [f32]) {
        let (factor, min_factor) = (self.factor.to_f32() * self.gain, self.min_factor.to_f32());
        let steps = out.as_chunks_mut::<STEP>().0.iter_mut().zip(self.codes.as_chunks().0);
        for (step, (out, codes)) in steps.enumerate() {
            let scale = factor * f32::from(self.scales[step]);
            let offset = min_factor * f32::from(self.mins[step]);
            let levels: [i8; STEP] = match levels {
                Levels::Minus(zero) => codes.map(|code| code as i8 - zero),
                Levels::Table(table) => codes.map(|code| table[usize::from(code & 15)]),
            };
            *out = levels.map(|level| scale * f32::from(level) - offset);
        }
    }
}

/// The `i`th bit field of `BITS` bits, in ggml's order: a run of `RUN` bytes gives the lowest field
/// of each byte, then the next of each, and so on. So `<4, 16>` is 16 low nibbles, then 16 high
/// ones.
pub(super) fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], i: usize) -> u8 {
    let bit = i / RUN * BITS;
    bytes[bit / 8 * RUN + i % RUN] >> (bit % 8) & ((1 << BITS) - 1)
}
