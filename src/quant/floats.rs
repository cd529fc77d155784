//! Conversion of the floating-point formats to f32.

/// Makes up for the difference in exponent bias (127 - 7), once an E4M3 number's bits have been
/// moved to their places in an f32.
pub const FP8_BITS_TO_VALUE: f32 = (1u128 << 120) as f32;

pub fn widen<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
    out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bits)| *out = value(bits));
}

/// E4M3's two codes for NaN get no special treatment, and read as ±480 times the scale.
pub fn widen_fp8(bytes: &[u8], out: &mut [f32]) {
    for (&[a, b, c, d, ref codes @ ..], out) in
        bytes.as_chunks::<36>().0.iter().zip(out.as_chunks_mut::<32>().0)
    {
        for (out, &code) in out.iter_mut().zip(codes) {
            let bits = u32::from(code >> 7) << 31 | u32::from(code & 127) << 20;
            *out = f32::from_bits(bits) * FP8_BITS_TO_VALUE * f32::from_le_bytes([a, b, c, d]);
        }
    }
}
