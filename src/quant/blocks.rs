//! Weight `i` of one block, for each format. The layouts are GGUF's; `d` is an f16 scale.

use half::{bf16, f16};

/// The sixteen values that an IQ4_NL code selects.
pub const IQ4_NL_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// Code `i` of `2 * bytes.len()`: first all the low nibbles, then all the high ones.
fn nibble(bytes: &[u8], i: usize) -> u8 {
    bytes[i % bytes.len()] >> (i / bytes.len() * 4) & 15
}

pub fn single(block: &[u8], _: usize) -> f32 {
    f32::from_le_bytes([block[0], block[1], block[2], block[3]])
}

pub fn half(block: &[u8], _: usize) -> f32 {
    f16_at(block, 0)
}

pub fn brain_half(block: &[u8], _: usize) -> f32 {
    bf16::from_le_bytes([block[0], block[1]]).to_f32()
}

/// `d`, 32 signed bytes.
pub fn q8_0(block: &[u8], i: usize) -> f32 {
    f16_at(block, 0) * f32::from(block[2 + i] as i8)
}

/// `d`, 32 nibbles.
pub fn q4_0(block: &[u8], i: usize) -> f32 {
    f16_at(block, 0) * (f32::from(nibble(&block[2..18], i)) - 8.0)
}

/// `d`, 32 fifth bits, 32 nibbles.
pub fn q5_0(block: &[u8], i: usize) -> f32 {
    let fifth_bit = block[2 + i / 8] >> (i % 8) & 1;
    f16_at(block, 0) * (f32::from(nibble(&block[6..22], i) | fifth_bit << 4) - 16.0)
}

/// `d`, 32 nibbles.
pub fn iq4_nl(block: &[u8], i: usize) -> f32 {
    f16_at(block, 0) * f32::from(IQ4_NL_LEVELS[usize::from(nibble(&block[2..18], i))])
}

/// `d`, an f16 scale for the minima, 12 bytes of scales and minima, 4 runs of 64 nibbles.
pub fn q4_k(block: &[u8], i: usize) -> f32 {
    let (scale, min) = q4_k_scale_and_min(block, i / 32);
    let code = nibble(&block[16 + i / 64 * 32..][..32], i % 64);
    f16_at(block, 0) * f32::from(scale) * f32::from(code) - f16_at(block, 2) * f32::from(min)
}

/// The six-bit scale and minimum of one of a Q4_K block's eight groups. The last four groups
/// borrow the top two bits of the first four's bytes.
pub fn q4_k_scale_and_min(block: &[u8], group: usize) -> (u8, u8) {
    let [scale, min, nibbles] = [4, 8, 12].map(|at| block[at + group % 4]);
    if group < 4 {
        (scale & 63, min & 63)
    } else {
        (nibbles & 15 | scale >> 6 << 4, nibbles >> 4 | min >> 6 << 4)
    }
}

/// 2 runs of 128 nibbles, 2 runs of 128 bit pairs, a signed scale per 16 weights, `d`.
pub fn q6_k(block: &[u8], i: usize) -> f32 {
    let (run, j) = (i / 128, i % 128);
    let low = nibble(&block[run * 64..][..64], j);
    let high = block[128 + run * 32 + j % 32] >> (j / 32 * 2) & 3;
    let scale = f32::from(block[192 + i / 16] as i8);
    f16_at(block, 208) * scale * (f32::from(low | high << 4) - 32.0)
}
