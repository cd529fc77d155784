//! Random weights in any format, for benchmarks and tests.

use fastrand::Rng;
use half::{bf16, f16};

use super::Format;

/// Roughly normal, with deviation 1.
pub fn normal(rng: &mut Rng) -> f32 {
    (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0
}

impl Format {
    /// Every bit of every code is random. Each block's scale is divided by its codes' own deviation.
    pub fn random(self, rng: &mut Rng, weights: usize, deviation: f32) -> Vec<u8> {
        let mut bytes = vec![0; self.bytes_for(weights)];
        rng.fill(&mut bytes);
        for block in bytes.chunks_exact_mut(self.block_bytes()) {
            let weight = normal(rng) * deviation;
            let mut put = |at: usize, scale: f32| {
                block[at..at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes())
            };
            match self {
                Self::F32 => block.copy_from_slice(&weight.to_le_bytes()),
                Self::Bf16 => block.copy_from_slice(&bf16::from_f32(weight).to_le_bytes()),
                Self::F16 => put(0, weight),
                Self::Q8_0 | Self::Iq4Nl => put(0, weight / 70.0),
                Self::Q4_0 => put(0, weight / 4.6),
                Self::Q5_0 => put(0, weight / 9.2),
                Self::Q4K => {
                    put(0, weight / 250.0);
                    put(2, weight / 250.0 * 7.5);
                }
                Self::Q6K => put(208, weight / 1400.0),
            }
        }
        bytes
    }
}
