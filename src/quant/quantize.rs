//! Quantisation to Q8_0, for weights that are requantised at load and for the KV cache.

use half::f16;

/// Magnitudes sort like their bits, and an integer maximum vectorises. Unlike `f32::max`, it also keeps
/// a NaN, which must reach the check of the logits.
#[inline(always)]
pub fn largest_magnitude(x: &[f32]) -> f32 {
    f32::from_bits(x.iter().fold(0, |max, x| max.max(x.abs().to_bits())))
}

/// Scales each block so that its largest magnitude becomes 127, as ggml's quantiser does.
pub fn to_q8_0(weights: &[f32], out: &mut [u8]) {
    for (weights, block) in weights.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<34>().0) {
        let scale = largest_magnitude(weights) / 127.0;
        let inverse = if scale > 0.0 { 1.0 / scale } else { 0.0 };
        block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        for (code, weight) in block[2..].iter_mut().zip(weights) {
            let level = weight * inverse;
            *code = (level + 0.5f32.copysign(level)).clamp(-127.0, 127.0) as i8 as u8;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::{Format, testing::random_values};

    #[test]
    fn a_nan_stays_one() {
        let (mut values, mut bytes) = ([1.0; 32], [0; 34]);
        values[7] = f32::NAN;
        to_q8_0(&values, &mut bytes);
        Format::Q8_0.dequantize(&bytes, &mut values);
        assert!(values[7].is_nan());
    }

    #[test]
    fn each_weight_goes_to_its_nearest_level() {
        let mut weights = random_values(&mut fastrand::Rng::with_seed(1), 320);
        weights[..32].fill(0.0);
        let (mut bytes, mut rounded) = ([0; 340], [0.0; 320]);
        to_q8_0(&weights, &mut bytes);
        Format::Q8_0.dequantize(&bytes, &mut rounded);
        for (weights, rounded) in weights.chunks(32).zip(rounded.chunks(32)) {
            let step = weights.iter().fold(0.0, |max: f32, x| max.max(x.abs())) / 127.0;
            // The error is at most half a step, plus 127 times the error of rounding the scale to
            // f16.
            crate::fixtures::assert_close(rounded, weights, 0.563 * step, "Q8_0");
        }
    }
}
