//! Each thread's working memory for the attention kernels.

use std::cell::RefCell;

use crate::backend::{cpu::simd::MAX_LANES, scratch::Scratch};

thread_local! {
    static SCRATCH: RefCell<Scratch<u32>> = RefCell::default();
}

/// Lends out parts of this thread's scratch memory, each aligned for any vector.
pub fn with_scratch<const N: usize>(lens: [usize; N], work: impl FnOnce([&mut [u32]; N])) {
    let padded = |len: usize| len.next_multiple_of(MAX_LANES);
    SCRATCH.with_borrow_mut(|scratch| {
        scratch.reserve(lens.into_iter().map(padded).sum());
        let mut rest = &mut **scratch;
        work(
            lens.map(|len| &mut rest.split_off_mut(..padded(len)).expect("it is reserved")[..len]),
        );
    });
}
