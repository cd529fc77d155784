//! Reads runs of f32, f16 or Q8_0 values as vectors of f32, straight from where they lie.

use bytemuck::{cast_slice, pod_read_unaligned};
use half::f16;

use crate::{
    backend::cpu::simd::{MAX_LANES, Simd},
    quant::Format,
};

const Q8_0_LEN: usize = Format::Q8_0.block_len();
const Q8_0_BYTES: usize = Format::Q8_0.block_bytes();

pub trait Values: Copy {
    fn len(self) -> usize;
    fn get(self, index: usize) -> f32;

    /// The `2 * LANES` values from `first` on, if they can all be loaded as vectors.
    fn load_whole<S: Simd>(self, s: S, first: usize) -> Option<[S::Floats; 2]>;

    /// Vectors number `2 * index` and `2 * index + 1`. Lanes beyond the end are zero.
    #[inline(always)]
    fn load_two<S: Simd>(self, s: S, index: usize) -> [S::Floats; 2] {
        let first = 2 * index * S::LANES;
        if let Some(two) = self.load_whole(s, first) {
            return two;
        }
        // Heads of 48 or 80 end with one whole vector, which is loaded along with the one before it.
        if first > 0
            && first + S::LANES == self.len()
            && let Some([_, last]) = self.load_whole(s, first - S::LANES)
        {
            return [last, s.splat(0.0)];
        }
        pod_read_unaligned(cast_slice(&padded(self, first)[..2 * S::LANES]))
    }
}

#[cold]
fn padded(values: impl Values, first: usize) -> [f32; 2 * MAX_LANES] {
    std::array::from_fn(|i| if first + i < values.len() { values.get(first + i) } else { 0.0 })
}

impl Values for &[f32] {
    #[inline(always)]
    fn len(self) -> usize {
        <[f32]>::len(self)
    }

    fn get(self, index: usize) -> f32 {
        self[index]
    }

    #[inline(always)]
    fn load_whole<S: Simd>(self, s: S, first: usize) -> Option<[S::Floats; 2]> {
        let start = <[f32]>::get(self, first..first + 2 * S::LANES)?.as_ptr();
        // SAFETY: two whole vectors lie there.
        Some(unsafe { [s.load(start), s.load(start.add(S::LANES))] })
    }
}

/// Some columns of a cache row.
pub trait CachedValues<'a>: Values {
    fn of(row: &'a [u8], first: usize, len: usize) -> Self;
}

#[derive(Clone, Copy)]
pub struct F16Values<'a>(&'a [u8]);

impl<'a> CachedValues<'a> for F16Values<'a> {
    #[inline(always)]
    fn of(row: &'a [u8], first: usize, len: usize) -> Self {
        Self(&row[2 * first..][..2 * len])
    }
}

impl Values for F16Values<'_> {
    #[inline(always)]
    fn len(self) -> usize {
        self.0.len() / 2
    }

    fn get(self, index: usize) -> f32 {
        f16::from_le_bytes(self.0.as_chunks().0[index]).to_f32()
    }

    #[inline(always)]
    fn load_whole<S: Simd>(self, s: S, first: usize) -> Option<[S::Floats; 2]> {
        let start = self.0.get(2 * first..2 * (first + 2 * S::LANES))?.as_ptr().cast::<u16>();
        // SAFETY: two whole vectors lie there.
        Some(unsafe { [s.load_f16(start), s.load_f16(start.add(S::LANES))] })
    }
}

#[derive(Clone, Copy)]
pub struct Q8Values<'a> {
    blocks: &'a [[u8; Q8_0_BYTES]],
    /// Where the values start in the first block.
    offset: usize,
    len: usize,
}

impl<'a> CachedValues<'a> for Q8Values<'a> {
    #[inline(always)]
    fn of(row: &'a [u8], first: usize, len: usize) -> Self {
        Self {
            blocks: row[first / Q8_0_LEN * Q8_0_BYTES..].as_chunks().0,
            offset: first % Q8_0_LEN,
            len,
        }
    }
}

impl Values for Q8Values<'_> {
    #[inline(always)]
    fn len(self) -> usize {
        self.len
    }

    fn get(self, index: usize) -> f32 {
        let [low, high, codes @ ..] = self.blocks[(self.offset + index) / Q8_0_LEN];
        f16::from_le_bytes([low, high]).to_f32()
            * f32::from(codes[(self.offset + index) % Q8_0_LEN] as i8)
    }

    #[inline(always)]
    fn load_whole<S: Simd>(self, s: S, first: usize) -> Option<[S::Floats; 2]> {
        if self.offset != 0
            || !first.is_multiple_of(2 * S::LANES)
            || first + 2 * S::LANES > self.len
        {
            return None;
        }
        let [low, high, codes @ ..] = &self.blocks[first / Q8_0_LEN];
        let scales = [u16::from_le_bytes([*low, *high]); MAX_LANES];
        let codes = codes[first % Q8_0_LEN..][..2 * S::LANES].as_ptr().cast::<i8>();
        // SAFETY: `scales` holds a whole vector, and `codes` two.
        unsafe {
            let scale = s.load_f16(scales.as_ptr());
            Some([
                s.mul(scale, s.convert(s.load_i8(codes))),
                s.mul(scale, s.convert(s.load_i8(codes.add(S::LANES)))),
            ])
        }
    }
}
