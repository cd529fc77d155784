//! The interleaving of a panel.
//!
//! A panel is `LANES` rows of a matrix, one to each lane of a vector. A row's block is a series of
//! fields of 1, 2 or 4 bytes, and the panel stores each field of all its rows together. So a
//! kernel loads a field of every row at once and needs no horizontal sum; it unpacks a weight once
//! for all tokens; and it sums in the same order for one token as for many.
//!
//! Writer and reader both name a field by its offset in one row's block.

use crate::backend::cpu::simd::Simd;

pub const CACHE_LINE: usize = 64;

/// Writes one row's block into a panel's.
pub struct LaneWriter<'a> {
    pub block: &'a mut [u8],
    pub lane: usize,
    pub lanes: usize,
}

impl LaneWriter<'_> {
    #[inline(always)]
    pub fn field<const N: usize>(&mut self, offset: usize, bytes: [u8; N]) {
        self.block[offset * self.lanes + self.lane * N..][..N].copy_from_slice(&bytes);
    }

    #[inline(always)]
    pub fn word(&mut self, offset: usize, word: u32) {
        self.field(offset, word.to_le_bytes());
    }

    /// Places four bytes so that `Simd::interleave` brings them to this lane, two in each result.
    #[inline(always)]
    pub fn bytes_to_interleave(&mut self, offset: usize, [a, b, c, d]: [u8; 4]) {
        let bytes = &mut self.block[offset * self.lanes + before_interleave(self.lane)..][..10];
        bytes[..2].copy_from_slice(&[a, b]);
        bytes[8..].copy_from_slice(&[c, d]);
    }

    /// The same for what `Fields::nibbles` reads. The field must start as zero.
    #[inline(always)]
    pub fn nibbles_to_interleave(&mut self, offset: usize, nibbles: [u8; 4]) {
        let half = self.lanes / 2;
        let (lane, shift) = if self.lane < half { (self.lane, 0) } else { (self.lane - half, 4) };
        let bytes = &mut self.block[offset * self.lanes + before_interleave(lane)..][..10];
        for (at, nibble) in [0, 1, 8, 9].into_iter().zip(nibbles) {
            bytes[at] |= nibble << shift;
        }
    }
}

#[inline(always)]
fn before_interleave(lane: usize) -> usize {
    lane / 4 * 16 + lane % 4 * 2
}

/// Reads a panel's block.
#[derive(Clone, Copy)]
pub struct Fields<'a, S> {
    pub simd: S,
    block: &'a [u8],
}

impl<'a, S: Simd> Fields<'a, S> {
    #[inline(always)]
    pub fn of(simd: S, block: &'a [u8]) -> Self {
        Self { simd, block }
    }

    /// # Safety
    /// `panel` must hold at least `index + 1` blocks.
    #[inline(always)]
    pub unsafe fn of_block(simd: S, panel: &'a [u8], index: usize, block_bytes: usize) -> Self {
        // SAFETY: the caller's promise.
        let block = unsafe {
            std::slice::from_raw_parts(panel.as_ptr().add(index * block_bytes), block_bytes)
        };
        Self { simd, block }
    }

    /// A block's length is a constant, so after inlining the compiler drops this check.
    #[inline(always)]
    fn field<T>(self, offset: usize) -> *const T {
        self.block[offset * S::LANES..][..size_of::<T>() * S::LANES].as_ptr().cast()
    }

    #[inline(always)]
    pub fn words(self, offset: usize) -> S::Words {
        // SAFETY: `field` checked the length.
        unsafe { self.simd.load_words(self.field(offset)) }
    }

    #[inline(always)]
    pub fn nibbles(self, offset: usize) -> S::Words {
        // SAFETY: `field` checked the length.
        unsafe { self.simd.load_nibbles(self.field(offset)) }
    }

    #[inline(always)]
    pub fn halves(self, offset: usize) -> S::Floats {
        // SAFETY: `field` checked the length.
        unsafe { self.simd.load_f16(self.field(offset)) }
    }

    #[inline(always)]
    pub fn signed_bytes(self, offset: usize) -> S::Words {
        // SAFETY: `field` checked the length.
        unsafe { self.simd.load_i8(self.field(offset)) }
    }

    /// Asks for what lies `distance` bytes beyond this one of the block's equal `parts`. Asking for
    /// more at a time only gets in the way of the processor's own prefetching.
    #[inline(always)]
    pub fn prefetch_beyond(self, part: usize, parts: usize, distance: usize) {
        let part_bytes = self.block.len() / parts;
        let ahead = self.block.as_ptr().wrapping_add(part * part_bytes + distance);
        for line in 0..part_bytes.div_ceil(CACHE_LINE) {
            self.simd.prefetch(ahead.wrapping_add(line * CACHE_LINE));
        }
    }
}
