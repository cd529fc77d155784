//! Dequantisation: from a file's bytes to f32 weights. The blocks' byte layouts are ggml's.

use std::array::from_fn;

use half::f16;

use super::{
    blocks::{UnpackedBlock, field},
    floats,
    format::Format,
    lattices::LatticeBlock,
};

impl Format {
    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes_for(out.len()));
        match self {
            Self::F32 => floats::widen(bytes, out, f32::from_le_bytes),
            Self::F16 => floats::widen(bytes, out, |bits| half::f16::from_le_bytes(bits).into()),
            Self::Bf16 => floats::widen(bytes, out, |bits| half::bf16::from_le_bytes(bits).into()),
            Self::Fp8 => floats::widen_fp8(bytes, out),
            _ => {
                let (mut block, levels) = (UnpackedBlock::default(), self.levels());
                let outs = out.chunks_exact_mut(self.block_len());
                for (bytes, out) in bytes.chunks_exact(self.block_bytes()).zip(outs) {
                    block.read(self, bytes);
                    block.write_weights(levels, out);
                }
            }
        }
    }
}

impl UnpackedBlock {
    /// Unpacks the bytes `b` of one block.
    #[inline]
    pub fn read(&mut self, format: Format, b: &[u8]) {
        if let Some(lattice) = format.lattice() {
            return self.set_points(lattice, &LatticeBlock::read(format, b));
        }
        let half = |at: usize| f16::from_le_bytes([b[at], b[at + 1]]);
        if format != Format::Mxfp4 {
            self.factor = half(format.factor_offset());
        }
        match format {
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
            _ => unreachable!("not quantised"),
        }
    }

    /// Sets each code to its `field` of `bytes`.
    #[inline(always)]
    fn set_bits<const BITS: usize, const RUN: usize>(&mut self, bytes: &[u8]) {
        self.codes[..bytes.len() * 8 / BITS].fill(0);
        self.add_bits::<BITS, RUN>(bytes, 0);
    }

    /// ORs each code's `field` of `bytes` into it, shifted left by `place`.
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

    /// The codes of Q5_0 and Q5_1: 32 top bits, then 32 low nibbles.
    #[inline(always)]
    fn set_five_bits(&mut self, bytes: &[u8]) {
        self.set_bits::<4, 16>(&bytes[4..]);
        self.add_bits::<1, 1>(&bytes[..4], 4);
    }

    /// The 12 bytes in which Q4_K and Q5_K keep a 6-bit scale and minimum for each of eight
    /// sub-blocks. Sub-blocks 0 to 3 have their scales in the low six bits of bytes 0 to 3, and
    /// their minima in those of bytes 4 to 7. For sub-blocks 4 to 7, the low four bits are nibbles
    /// of bytes 8 to 11, and the high two are the top bits of bytes 0 to 7.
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
