//! Random weights in any format, for benchmarks and tests.

use fastrand::Rng;
use half::{bf16, f16};

use super::format::Format;

const SAMPLED_WEIGHTS: usize = 1 << 12;

/// Roughly normal, with a standard deviation of 1.
pub fn normal(rng: &mut Rng) -> f32 {
    (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0
}

impl Format {
    /// The bytes of so many random `weights`, with about this standard `deviation`. Every bit of
    /// every code is random, so tests reach all of a format's levels.
    pub fn random(self, rng: &mut Rng, weights: usize, deviation: f32) -> Vec<u8> {
        let mut sample = [0.0; SAMPLED_WEIGHTS];
        self.dequantize(
            &self.random_blocks(&mut Rng::with_seed(0), SAMPLED_WEIGHTS, |_| 1.0),
            &mut sample,
        );
        let unit = (sample.iter().map(|x| x * x).sum::<f32>() / SAMPLED_WEIGHTS as f32).sqrt();
        // As in a trained matrix, the blocks' factors are of about one size.
        let about_one =
            |rng: &mut Rng| (0.75 + rng.f32() / 2.0) * if rng.bool() { 1.0 } else { -1.0 };
        let factor = if self.block_len() > 1 { about_one } else { normal };
        self.random_blocks(rng, weights, |rng| factor(rng) * deviation / unit)
    }

    fn random_blocks(
        self,
        rng: &mut Rng,
        weights: usize,
        factor: impl Fn(&mut Rng) -> f32,
    ) -> Vec<u8> {
        let mut bytes = vec![0; self.bytes_for(weights)];
        rng.fill(&mut bytes);
        for block in bytes.chunks_exact_mut(self.block_bytes()) {
            self.set_factor(block, factor(rng));
        }
        bytes
    }

    /// Overwrites a block's factor. If the format has minima, their factor is set to match, so that
    /// random codes give weights with a mean of zero.
    pub fn set_factor(self, block: &mut [u8], factor: f32) {
        let mean_code = match self {
            Self::F32 | Self::Fp8 => return block[..4].copy_from_slice(&factor.to_le_bytes()),
            Self::Bf16 => return block.copy_from_slice(&bf16::from_f32(factor).to_le_bytes()),
            Self::Mxfp4 => return block[0] = (factor.abs().log2().round() + 128.0) as u8,
            Self::Iq1M => {
                let bits = f16::from_f32(factor).to_bits();
                for (i, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                    *byte = *byte & 15 | ((bits >> (4 * i)) as u8) << 4;
                }
                return;
            }
            Self::Q4_1 => Some(-7.5),
            Self::Q5_1 => Some(-15.5),
            Self::Q2K => Some(1.5),
            Self::Q4K => Some(7.5),
            Self::Q5K => Some(15.5),
            _ => None,
        };
        let halves = block[self.factor_offset()..].as_chunks_mut().0;
        for (half, times) in halves.iter_mut().zip([1.0].into_iter().chain(mean_code)) {
            *half = f16::from_f32(factor * times).to_le_bytes();
        }
    }
}
