//! Memory for weights, in which small matrices share huge pages.
//!
//! A mapping gets huge pages only for the whole, aligned 2 MB that it covers. A small model's
//! matrices and a LoRA adapter's are smaller than that, so alone they would keep missing the TLB.

use std::{
    io,
    ops::{Deref, DerefMut, Range},
    slice,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use memmap2::MmapRaw;

use crate::backend::scratch::huge_pages;

const SLAB_BYTES: usize = 64 << 20;
const MAX_SHARING_BYTES: usize = 8 << 20;
/// A cache line.
const ALIGNMENT: usize = 64;

/// The latest slab, and how many of its bytes have been handed out.
static OPEN_SLAB: Mutex<(Weak<MmapRaw>, usize)> = Mutex::new((Weak::new(), 0));

/// A part of a slab, which starts as zeroes. A slab is freed with its last piece.
pub struct Piece {
    slab: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Piece {
    /// With a slab to itself.
    pub fn alone(len: usize) -> io::Result<Self> {
        Ok(Self { slab: Arc::new(huge_pages(len)?.into()), range: 0..len })
    }

    /// Beside the last such piece, if it is small.
    pub fn sharing(len: usize) -> io::Result<Self> {
        if len > MAX_SHARING_BYTES {
            return Self::alone(len);
        }
        let (open, used) = &mut *OPEN_SLAB.lock().unwrap_or_else(PoisonError::into_inner);
        let (slab, start) = match open.upgrade().filter(|_| *used + len <= SLAB_BYTES) {
            Some(slab) => (slab, *used),
            None => (Self::alone(SLAB_BYTES)?.slab, 0),
        };
        (*open, *used) = (Arc::downgrade(&slab), (start + len).next_multiple_of(ALIGNMENT));
        Ok(Self { slab, range: start..start + len })
    }
}

impl Deref for Piece {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the slab, which this piece keeps alive, and no other piece has it.
        unsafe { slice::from_raw_parts(self.slab.as_ptr().add(self.range.start), self.range.len()) }
    }
}

impl DerefMut for Piece {
    fn deref_mut(&mut self) -> &mut [u8] {
        let Self { slab, range } = self;
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(slab.as_mut_ptr().add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_start_as_aligned_zeroes_and_never_overlap() {
        let lens = [1, 0, 4097, MAX_SHARING_BYTES, 63, MAX_SHARING_BYTES + 1].repeat(9);
        let pieces = Vec::from_iter(lens.iter().zip(1..).map(|(&len, mark)| {
            let mut piece = Piece::sharing(len).unwrap();
            assert!(piece.as_ptr().addr().is_multiple_of(ALIGNMENT) && *piece == *vec![0; len]);
            piece.fill(mark);
            piece
        }));
        for (piece, mark) in pieces.into_iter().zip(1..) {
            assert!(piece.iter().all(|&byte| byte == mark));
        }
    }
}
