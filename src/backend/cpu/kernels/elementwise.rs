//! Kernels with no cross-lane work, in plain Rust that the compiler vectorises.

/// Adding this rounds a small float to an integer, which then sits in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// 32 activations as int8, for quantised weights: `x[i] ≈ scale * codes[i]`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Q8Block {
    /// Four codes to a word.
    pub quads: [u32; 8],
    pub scale: f32,
    /// Minus the sum of the rounded values: of the whole, and of each half. A weight's offset from
    /// its unsigned code is applied through these.
    pub minus_sum: f32,
    pub minus_half_sums: [f32; 2],
}

impl Q8Block {
    pub const LEN: usize = 32;
}

#[inline(always)]
pub fn quantize(x: &[f32], out: &mut [Q8Block]) {
    for (x, out) in x.as_chunks::<{ Q8Block::LEN }>().0.iter().zip(out) {
        // Magnitudes order like their bits, and an integer maximum vectorises.
        let largest = f32::from_bits(x.iter().fold(0, |max, x| max.max(x.abs().to_bits())));
        let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
        let mut codes = [0; Q8Block::LEN];
        for (code, x) in codes.iter_mut().zip(x) {
            *code = (x * inverse + ROUNDER).to_bits() as i8;
        }
        let scale = largest / 127.0;
        let low: i32 = codes[..16].iter().map(|&code| i32::from(code)).sum();
        let high: i32 = codes[16..].iter().map(|&code| i32::from(code)).sum();
        *out = Q8Block {
            quads: bytemuck::cast(codes),
            scale,
            minus_sum: -scale * (low + high) as f32,
            minus_half_sums: [-scale * low as f32, -scale * high as f32],
        };
    }
}

/// `e^x` to about 2e-7, as `2^n * e^r` with `|r| <= ln(2) / 2`. Zero below -87.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // ln 2 in two parts, the first with few bits so that its product with `n` is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);
    let bounded = x.clamp(-87.0, 88.0);
    let rounded = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = bounded - n * LN_2.0 - n * LN_2.1;
    let tail = 1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * tail));
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

#[inline(always)]
pub fn swiglu(gate: &mut [f32], up: &[f32]) {
    for (gate, up) in gate.iter_mut().zip(up) {
        *gate = *gate / (1.0 + exp(-*gate)) * up;
    }
}
