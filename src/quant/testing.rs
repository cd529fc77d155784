//! Weights for tests, in any format.

use fastrand::Rng;
use half::f16;

use super::{Format, Levels};
use crate::weights::HostMatrix;

pub fn gguf_formats() -> Vec<Format> {
    Format::all().filter(|format| format.gguf_type().is_some()).collect()
}

/// Roughly normal, with a standard deviation of 1.
pub fn random_values(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| super::random::normal(rng)).collect()
}

/// About one value in a hundred is 30 times as large as the others.
pub fn values_with_outliers(rng: &mut Rng, len: usize) -> Vec<f32> {
    let values = random_values(rng, len).into_iter();
    values.map(|x| if rng.u8(..100) == 0 { 30.0 * x } else { x }).collect()
}

/// Scaled so that inputs with a standard deviation of 1 give outputs with about the same.
pub fn random_matrix(rng: &mut Rng, format: Format, rows: usize, columns: usize) -> HostMatrix {
    let bytes = format.random(rng, rows * columns, (columns as f32).sqrt().recip());
    HostMatrix { format, rows, columns, bytes: bytes.into() }
}

/// Rounds to the nearest level of Q8_0, Q4_0, Q5_0 or IQ4_NL.
pub fn quantize(format: Format, values: &[f32]) -> Vec<u8> {
    let levels: Vec<f32> = match (format, format.levels()) {
        (Format::Q8_0, _) => (0..=255).map(|code: u8| f32::from(code as i8)).collect(),
        (Format::Q4_0 | Format::Q5_0, Levels::Minus(zero)) => {
            (-zero..zero).map(f32::from).collect()
        }
        (Format::Iq4Nl, Levels::Table(table)) => table.map(f32::from).into(),
        _ => panic!("there is no quantiser for {format}"),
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
