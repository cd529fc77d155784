//! A *chunk*: one head's keys and values at some consecutive positions, rounded to i16.
//!
//! Each position has scales of its own, so its codes do not depend on what else is in the chunk.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::pairs::{round_pair, round_vector, scale_for, squares, words_for};
use crate::backend::cpu::{
    kernels::{
        kv_head::{HeadShape, KeyValue},
        values::Values,
    },
    simd::{MAX_LANES, Simd},
};

/// Chunks start at multiples of this, so sums have one order however a sequence is cut into steps.
pub const CHUNK_TOKENS: usize = 128;

/// Where things lie in a chunk's words. First come `[3, CHUNK_TOKENS]` scales, for the key's parts
/// and for the value. The keys follow as `[CHUNK_TOKENS, key_words]`. The values come last, as
/// `[CHUNK_TOKENS / 2, value_stride]`, with one column of two positions in each word.
#[derive(Clone, Copy)]
pub struct Layout {
    pub lanes: usize,
    part_words: [usize; 2],
    pub key_words: usize,
    /// The value's width, with padding.
    pub value_columns: usize,
    pub value_stride: usize,
}

const BATCH_TOKENS: usize = 16;
const KEYS_START: usize = 3 * CHUNK_TOKENS;
const VALUE_SCALES: usize = 2;

impl Layout {
    #[inline(always)]
    pub fn new(shape: HeadShape, lanes: usize) -> Self {
        let part_words = shape.key_parts.map(|len| words_for(len, lanes));
        let value_columns = 2 * words_for(shape.value, lanes);
        // With a stride that is a power of two, a column of values would compete for one cache set.
        let value_stride = value_columns + MAX_LANES;
        Self {
            lanes,
            part_words,
            key_words: part_words[0] + part_words[1],
            value_columns,
            value_stride,
        }
    }

    #[inline(always)]
    fn values_start(self) -> usize {
        KEYS_START + CHUNK_TOKENS * self.key_words
    }

    pub fn chunk_words(self) -> usize {
        self.values_start() + CHUNK_TOKENS / 2 * self.value_stride
    }

    /// Where a part lies in a key's words.
    #[inline(always)]
    pub fn part(self, part: usize) -> Range<usize> {
        if part == 0 { 0..self.part_words[0] } else { self.part_words[0]..self.key_words }
    }

    #[inline(always)]
    pub fn key_scales(self, chunk: &[u32], part: usize) -> &[f32] {
        cast_slice(&chunk[part * CHUNK_TOKENS..][..CHUNK_TOKENS])
    }

    #[inline(always)]
    pub fn value_scales(self, chunk: &[u32]) -> &[f32] {
        self.key_scales(chunk, VALUE_SCALES)
    }

    #[inline(always)]
    pub fn keys(self, chunk: &[u32]) -> &[u32] {
        &chunk[KEYS_START..self.values_start()]
    }

    #[inline(always)]
    pub fn values(self, chunk: &[u32]) -> &[u32] {
        &chunk[self.values_start()..]
    }

    /// Fills the chunk's first `tokens`, which `source` gives. If `is_value_in_key`, as in MLA's
    /// absorbed form, each value is its key's first part.
    #[inline(always)]
    pub fn fill<S: Simd, V: Values, R: Values>(
        self,
        s: S,
        chunk: &mut [u32],
        tokens: usize,
        is_value_in_key: bool,
        source: impl Fn(usize) -> KeyValue<V, R>,
    ) {
        let (scales, codes) = chunk.split_at_mut(KEYS_START);
        let scales = cast_slice_mut::<_, f32>(scales);
        let (keys, values) = codes.split_at_mut(CHUNK_TOKENS * self.key_words);
        // A square root and a division have long latencies, so several tokens' scales are computed together.
        for first in (0..tokens).step_by(BATCH_TOKENS) {
            let (batch, mut sums) =
                (first..tokens.min(first + BATCH_TOKENS), [[0.0; BATCH_TOKENS]; 3]);
            for (i, token) in batch.clone().enumerate() {
                let KeyValue { key, value } = source(token);
                sums[0][i] = squares(s, key.0);
                sums[1][i] = if key.1.len() > 0 { squares(s, key.1) } else { 0.0 };
                sums[VALUE_SCALES][i] =
                    if is_value_in_key { sums[0][i] } else { squares(s, value) };
            }
            let mut factors = sums;
            for (part, factors) in factors.iter_mut().enumerate() {
                for (scale, factor) in
                    scales[part * CHUNK_TOKENS + first..][..BATCH_TOKENS].iter_mut().zip(factors)
                {
                    *scale = scale_for(*factor);
                    *factor = 1.0 / *scale;
                }
            }
            for token in batch.clone().step_by(2) {
                // An odd last token is paired with itself. Its second copy gets no weight.
                let (i, next) = (token - first, (token + 1).min(batch.end - 1));
                let (two, at) = ([source(token), source(next)], [i, next - first]);
                let (first_key, second_key) =
                    keys[token * self.key_words..].split_at_mut(self.key_words);
                for (j, codes) in [&mut *first_key, &mut *second_key].into_iter().enumerate() {
                    if !is_value_in_key {
                        round_vector(s, two[j].key.0, factors[0][at[j]], &mut codes[self.part(0)]);
                    }
                    round_vector(s, two[j].key.1, factors[1][at[j]], &mut codes[self.part(1)]);
                }
                let factors =
                    [s.splat(factors[VALUE_SCALES][at[0]]), s.splat(factors[VALUE_SCALES][at[1]])];
                let first_key = cast_slice_mut::<_, S::Words>(first_key);
                let second_key = cast_slice_mut::<_, S::Words>(second_key);
                let codes = &mut values[token / 2 * self.value_stride..][..self.value_columns];
                for (index, out) in cast_slice_mut::<_, [S::Words; 2]>(codes).iter_mut().enumerate()
                {
                    let (a, b) = (two[0].value.load_two(s, index), two[1].value.load_two(s, index));
                    *out = [
                        round_pair(s, [a[0], b[0]], factors),
                        round_pair(s, [a[1], b[1]], factors),
                    ];
                    if is_value_in_key {
                        first_key[index] = round_pair(s, a, [factors[0]; 2]);
                        second_key[index] = round_pair(s, b, [factors[1]; 2]);
                    }
                }
            }
        }
    }
}
