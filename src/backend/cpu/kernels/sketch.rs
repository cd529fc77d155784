//! The panel layout of a sketch: a 2-bit copy of a matrix, good enough to tell which few outputs
//! may be the largest. `cpu/sketch.rs` uses it.

use half::f16;

use super::{
    panel::{BlockReader, LaneWriter, PanelLayout},
    quantized_layouts::{Codes, Factors, LOW_BITS, QuantizedLayout},
};
use crate::backend::cpu::simd::Simd;

/// A block of 64 weights is four words of four quads each, then an f16 scale. A weight is
/// `scale * (code - 1.5)`.
pub struct SketchLayout;

impl PanelLayout for SketchLayout {
    const COLUMNS: usize = 64;
    const BYTES: usize = 18;
}

impl SketchLayout {
    pub fn pack(weights: &[f32; Self::COLUMNS], out: &mut LaneWriter) {
        // For normally distributed weights, the best four evenly spaced levels are about one
        // standard deviation apart.
        let mut squares = [0.0; 16];
        for weights in weights.as_chunks::<16>().0 {
            squares.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += weight * weight);
        }
        let scale = (squares.iter().sum::<f32>() / Self::COLUMNS as f32).sqrt();
        let codes = weights.map(|w| u8::from(w > -scale) + u8::from(w > 0.0) + u8::from(w > scale));
        let steps: [[u32; 4]; 4] = bytemuck::cast(codes);
        for (step, [a, b, c, d]) in steps.into_iter().enumerate() {
            out.word(4 * step, a | b << 2 | c << 4 | d << 6);
        }
        out.field(16, f16::from_f32(scale).to_le_bytes());
    }
}

impl QuantizedLayout for SketchLayout {
    const CODES: Codes = Codes::Small { largest: 3, zero: 0 };

    #[inline(always)]
    fn quads<S: Simd>(block: BlockReader<S>, group: usize) -> [S::Words; 8] {
        let (s, mut quads) = (block.simd, [block.simd.splat_word(0); 8]);
        for (index, quad) in quads.iter_mut().enumerate() {
            let step = block.words(4 * (2 * group + index / 4));
            *quad = s.mask(s.shift_right(step, index as u32 % 4 * 2), 3 * LOW_BITS);
        }
        quads
    }

    #[inline(always)]
    fn factors<S: Simd>(block: BlockReader<S>, _: usize) -> Factors<S::Floats> {
        let (s, scale) = (block.simd, block.halves(16));
        Factors { offset: Some(s.mul(scale, s.splat(1.5))), ..Factors::of(scale) }
    }
}
