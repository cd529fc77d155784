//! The quantised formats. All say the same few things, each with its own packing of the bits, which
//! is GGUF's. `d` is the f16 factor, and `m` that of the minima.

use std::array::from_fn;

use half::f16;

use super::{Format, lattices};

/// Weights that share a scale and a minimum, at the least.
const STEP: usize = 16;

/// Weight `i` is `factor * gain * scales[i / 16] * level(codes[i]) - min_factor * mins[i / 16]`.
/// A format sets only the parts that it has, so one value serves for one format.
pub struct Block {
    pub factor: f16,
    /// A power of two.
    pub gain: f32,
    pub scales: [i8; 16],
    pub min_factor: f16,
    pub mins: [u8; 16],
    pub codes: [u8; 256],
}

/// What a code stands for.
#[derive(Clone, Copy)]
pub enum Levels {
    /// Itself as a signed byte, less this.
    Minus(i8),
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
            _ => Levels::Minus(0),
        }
    }

    /// Where a block has its `d`.
    pub(super) const fn factor_offset(self) -> usize {
        match self {
            Self::Q2K => 80,
            Self::Q3K => 108,
            Self::Q6K => 208,
            _ => 0,
        }
    }
}

/// A code's top bit is its sign.
const fn mirrored(sizes: &[i8]) -> Levels {
    let (mut table, mut i) = ([0; 16], 0);
    while i < sizes.len() {
        (table[i], table[sizes.len() + i]) = (sizes[i], -sizes[i]);
        i += 1;
    }
    Levels::Table(table)
}

impl Default for Block {
    fn default() -> Self {
        let (factor, min_factor) = (f16::ONE, f16::ZERO);
        Self { factor, gain: 1.0, scales: [1; 16], min_factor, mins: [1; 16], codes: [0; 256] }
    }
}

impl Block {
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

    #[inline]
    pub fn read(&mut self, format: Format, b: &[u8]) {
        let half = |at: usize| f16::from_le_bytes([b[at], b[at + 1]]);
        if format != Format::Mxfp4 {
            self.factor = half(format.factor_offset());
        }
        match format {
            Format::F32 | Format::F16 | Format::Bf16 | Format::Fp8 => unreachable!("not quantised"),
            Format::Q8_0 => self.codes[..32].copy_from_slice(&b[2..34]),
            Format::Q4_0 | Format::Iq4Nl => self.set_bits::<4, 16>(&b[2..18]),
            Format::Q4_1 => {
                self.min_factor = -half(2);
                self.set_bits::<4, 16>(&b[4..20]);
            }
            Format::Q5_0 => self.set_five_bits(&b[2..22]),
            Format::Q5_1 => {
                self.min_factor = -half(2);
                self.set_five_bits(&b[4..24]);
            }
            Format::Mxfp4 => {
                self.gain = f64::from_bits((u64::from(b[0]) + 1023 - 128) << 52) as f32;
                self.set_bits::<4, 16>(&b[1..17]);
            }
            Format::Q2K => {
                self.min_factor = half(82);
                (self.scales, self.mins) = (from_fn(|i| b[i] as i8 & 15), from_fn(|i| b[i] >> 4));
                self.set_bits::<2, 32>(&b[16..80]);
            }
            Format::Q3K => {
                let scale = |i| field::<4, 8>(&b[96..], i) | field::<2, 4>(&b[104..], i) << 4;
                self.scales = from_fn(|i| scale(i) as i8 - 32);
                self.set_bits::<2, 32>(&b[32..96]);
                self.add_bits::<1, 32>(&b[..32], 2);
            }
            Format::Q4K => {
                self.set_scales_and_mins(half(2), &b[4..16]);
                self.set_bits::<4, 32>(&b[16..144]);
            }
            Format::Q5K => {
                self.set_scales_and_mins(half(2), &b[4..16]);
                self.set_bits::<4, 32>(&b[48..176]);
                self.add_bits::<1, 32>(&b[16..48], 4);
            }
            Format::Q6K => {
                self.scales = from_fn(|i| b[192 + i] as i8);
                self.set_bits::<4, 64>(&b[..128]);
                self.add_bits::<2, 32>(&b[128..192], 4);
            }
            Format::Iq4Xs => {
                let scale = |i| field::<4, 1>(&b[4..], i) | field::<2, 1>(&b[2..], i) << 4;
                self.scales = from_fn(|i| scale(i / 2) as i8 - 32);
                self.set_bits::<4, 16>(&b[8..136]);
            }
            Format::Iq2Xxs => lattices::iq2_xxs(&b[2..], self),
            Format::Iq2Xs => lattices::iq2_xs(&b[2..], self),
            Format::Iq2S => lattices::iq2_s(&b[2..], self),
            Format::Iq3Xxs => lattices::iq3_xxs(&b[2..], self),
            Format::Iq3S => lattices::iq3_s(&b[2..], self),
        }
    }

    #[inline(always)]
    fn set_bits<const BITS: usize, const RUN: usize>(&mut self, bytes: &[u8]) {
        self.codes[..bytes.len() * 8 / BITS].fill(0);
        self.add_bits::<BITS, RUN>(bytes, 0);
    }

    /// Gives each code its `field`, from bit `place` up.
    #[inline(always)]
    fn add_bits<const BITS: usize, const RUN: usize>(&mut self, bytes: &[u8], place: u8) {
        let runs = bytes.as_chunks::<RUN>().0;
        for (i, codes) in
            self.codes.as_chunks_mut::<RUN>().0[..runs.len() * 8 / BITS].iter_mut().enumerate()
        {
            for (code, byte) in codes.iter_mut().zip(runs[i * BITS / 8]) {
                *code |= (byte >> (i * BITS % 8) & ((1 << BITS) - 1)) << place;
            }
        }
    }

    /// 32 fifth bits, then 32 nibbles.
    #[inline(always)]
    fn set_five_bits(&mut self, bytes: &[u8]) {
        self.set_bits::<4, 16>(&bytes[4..]);
        self.add_bits::<1, 1>(&bytes[..4], 4);
    }

    /// Six bits of each for eight groups. The last four borrow the top bits of the first four's bytes.
    fn set_scales_and_mins(&mut self, min_factor: f16, bytes: &[u8]) {
        let six_bits = |group: usize, which: usize| {
            let (own, shared) = (bytes[4 * which + group % 4], bytes[8 + group % 4]);
            if group < 4 { own & 63 } else { shared >> (4 * which) & 15 | own >> 6 << 4 }
        };
        self.min_factor = min_factor;
        self.scales = from_fn(|i| six_bits(i / 2, 0) as i8);
        self.mins = from_fn(|i| six_bits(i / 2, 1));
    }
}

/// Field `i` of `BITS` bits. Each `RUN` of bytes gives first all its lowest fields, then the next.
pub(super) fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], i: usize) -> u8 {
    let bit = i / RUN * BITS;
    bytes[bit / 8 * RUN + i % RUN] >> (bit % 8) & ((1 << BITS) - 1)
}
