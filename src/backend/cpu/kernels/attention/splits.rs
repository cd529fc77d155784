//! Cuts a context into *splits*, which have separate softmaxes and so can run on separate threads.
//!
//! The cuts lie at fixed positions. Early splits are short, so that even a short context keeps many
//! threads busy. Later ones are longer, so that a long context has few results to merge.

use std::{iter, ops::Range};

use super::chunk::CHUNK_TOKENS;

const LONGEST_SPLIT: usize = 16 * CHUNK_TOKENS;

/// The splits that cover the positions up to `end`. The last may reach past it.
pub fn splits(end: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let from = |start: usize| {
        let len = (1 << start.max(1).ilog2()) / 8;
        start..start + usize::clamp(len, CHUNK_TOKENS, LONGEST_SPLIT)
    };
    iter::successors(Some(from(0)), move |split| Some(from(split.end)))
        .take_while(move |split| split.start < end)
}
