//! Panels: the layout that weights are repacked into.
//!
//! A *panel* is `LANES` rows of a matrix, one for each lane of a vector. A row is a series of
//! blocks, and a block is a series of *fields* of 1, 2 or 4 bytes, such as a scale or a word of
//! codes. A panel stores each field for all its rows together, as `[blocks, fields, lanes]`.
//!
//! So one vector load gets a field of every row, and each lane accumulates one output. A kernel
//! needs no horizontal sum, unpacks a weight once for a whole tile of tokens, and sums in the same
//! order for one token as for many.
//!
//! Both the writer and the reader name a field by its byte offset in one row's block.

use crate::backend::cpu::simd::Simd;

pub const CACHE_LINE: usize = 64;

/// A matrix's table for 4-bit look-ups: the levels of a quantised format, or the high bytes of
/// `SlimBf16`.
pub type Palette = [i8; 16];

/// The size of one row's block in a panel.
pub trait PanelLayout: Sync + 'static {
    const COLUMNS: usize;
    const BYTES: usize;
}

/// Writes one row's block into its lane of a panel's block.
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

    /// Stores four bytes of this lane's row in the order that `Simd::interleave` undoes. This lane
    /// then gets `a` and `b` in the first vector that it returns, and `c` and `d` in the second.
    #[inline(always)]
    pub fn bytes_to_interleave(&mut self, offset: usize, [a, b, c, d]: [u8; 4]) {
        let bytes = &mut self.block[offset * self.lanes + before_interleave(self.lane)..][..10];
        bytes[..2].copy_from_slice(&[a, b]);
        bytes[8..].copy_from_slice(&[c, d]);
    }

    /// Like `bytes_to_interleave`, for nibbles that `BlockReader::nibbles` will widen to bytes. The
    /// field must start as zero.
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

/// Where two bytes must lie in an input of `Simd::interleave`, to end up in `lane` of its first
/// result.
#[inline(always)]
fn before_interleave(lane: usize) -> usize {
    lane / 4 * 16 + lane % 4 * 2
}

/// Loads the fields of a panel's block as vectors.
#[derive(Clone, Copy)]
pub struct BlockReader<'a, S> {
    pub simd: S,
    block: &'a [u8],
}

impl<'a, S: Simd> BlockReader<'a, S> {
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

    /// Prefetches `distance` bytes ahead of one of the block's equal `parts`. A kernel calls this
    /// for each part as it gets there: a burst of prefetches would hinder the hardware prefetcher.
    #[inline(always)]
    pub fn prefetch_beyond(self, part: usize, parts: usize, distance: usize) {
        let part_bytes = self.block.len() / parts;
        let ahead = self.block.as_ptr().wrapping_add(part * part_bytes + distance);
        for line in 0..part_bytes.div_ceil(CACHE_LINE) {
            self.simd.prefetch(ahead.wrapping_add(line * CACHE_LINE));
        }
    }
}
