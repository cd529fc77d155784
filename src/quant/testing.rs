//! Weights for tests, in any format.

use fastrand::Rng;
use half::{bf16, f16};

use super::{Format, IQ4_NL_LEVELS};
use crate::weights::HostMatrix;

impl Format {
    /// With GGUF's name and number for each.
    pub const ALL: [(Self, &str, u32); 9] = [
        (Self::F32, "F32", 0),
        (Self::F16, "F16", 1),
        (Self::Bf16, "BF16", 30),
        (Self::Q8_0, "Q8_0", 8),
        (Self::Q4_0, "Q4_0", 2),
        (Self::Q5_0, "Q5_0", 6),
        (Self::Iq4Nl, "IQ4_NL", 20),
        (Self::Q4K, "Q4_K", 12),
        (Self::Q6K, "Q6_K", 14),
    ];
}

/// Roughly normal, with deviation 1.
pub fn random_values(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0).collect()
}

/// Keeps the deviation of what it multiplies near 1. Every bit of every code is random.
pub fn random_matrix(rng: &mut Rng, format: Format, rows: usize, columns: usize) -> HostMatrix {
    let deviation = (columns as f32).sqrt().recip();
    let mut bytes = vec![0; format.bytes_for(rows * columns)];
    rng.fill(&mut bytes);
    for block in bytes.chunks_exact_mut(format.block_bytes()) {
        let weight = random_values(rng, 1)[0] * deviation;
        let mut put = |at: usize, scale: f32| {
            block[at..at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes())
        };
        match format {
            Format::F32 => block.copy_from_slice(&weight.to_le_bytes()),
            Format::Bf16 => block.copy_from_slice(&bf16::from_f32(weight).to_le_bytes()),
            Format::F16 => put(0, weight),
            Format::Q8_0 | Format::Iq4Nl => put(0, weight / 70.0),
            Format::Q4_0 => put(0, weight / 4.6),
            Format::Q5_0 => put(0, weight / 9.2),
            Format::Q4K => {
                put(0, weight / 250.0);
                put(2, weight / 250.0 * 7.5);
            }
            Format::Q6K => put(208, weight / 1400.0),
        }
    }
    HostMatrix { format, rows, columns, bytes: bytes.into() }
}

/// Rounds to the nearest level of a format with blocks of 32.
pub fn quantize(format: Format, values: &[f32]) -> Vec<u8> {
    let levels: Vec<f32> = match format {
        Format::Q8_0 => (0..=255).map(|code: u8| f32::from(code as i8)).collect(),
        Format::Q4_0 => (-8..8).map(|level| level as f32).collect(),
        Format::Q5_0 => (-16..16).map(|level| level as f32).collect(),
        Format::Iq4Nl => IQ4_NL_LEVELS.map(f32::from).into(),
        _ => panic!("{format:?} has no blocks of 32"),
    };
    let mut bytes = Vec::new();
    for block in values.chunks_exact(32) {
        let largest = |values: &[f32]| values.iter().fold(0.0, |max: f32, x| max.max(x.abs()));
        let scale = f16::from_f32(largest(block) / largest(&levels));
        let error = |x: f32, code: usize| (levels[code] * scale.to_f32() - x).abs().to_bits();
        let nearest =
            |&x: &f32| (0..levels.len()).min_by_key(|&code| error(x, code)).unwrap() as u8;
        let codes: Vec<u8> = block.iter().map(nearest).collect();
        bytes.extend(scale.to_le_bytes());
        if format == Format::Q5_0 {
            bytes.extend((0..32).map(|i| u32::from(codes[i] >> 4) << i).sum::<u32>().to_le_bytes());
        }
        if format == Format::Q8_0 {
            bytes.extend(codes);
        } else {
            bytes.extend((0..16).map(|i| codes[i] & 15 | codes[i + 16] << 4));
        }
    }
    bytes
}
