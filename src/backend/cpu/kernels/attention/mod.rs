//! The attention kernels, for queries that share a KV head.
//!
//! As in FlashAttention, the context streams through an online softmax, a chunk of positions at a
//! time. Both products are computed on 16-bit integers. Read `pairs` first, then `chunk`, `bundle`
//! and `softmax`.

mod bundle;
mod chunk;
mod expand;
mod pairs;
mod scratch;
mod softmax;
mod splits;

use std::{f32::consts::LOG2_E, ops::Range};

use bytemuck::{cast_slice, cast_slice_mut};

pub use self::{
    bundle::Query,
    chunk::{CHUNK_TOKENS, Layout},
    softmax::{SOFTMAX_VECTORS, clear},
    splits::splits,
};
use self::{
    bundle::{Fold, Work},
    expand::expand,
    scratch::with_scratch,
};
pub use super::kv_head::HeadShape;
use super::{
    kv_head::KvHead,
    lanes::prefetch_all,
    values::{CachedValues, F16Values, Q8Values},
};
use crate::backend::{cpu::simd::Simd, operands::PAGE_TOKENS};

/// Where `attend` leaves the results of its bundles.
pub enum Results<'a> {
    /// `[splits, bundles, result]`
    Apart(&'a mut [f32]),
    /// `[bundles, result]`, of all splits merged in order.
    Merged(&'a mut [f32]),
}

/// Slices of words and of results must start at a multiple of a vector's size.
pub trait AttentionKernels {
    /// Attention of `queries` over each of the `splits` of `head`.
    fn attend(&self, head: &KvHead, queries: &[Query], splits: &[Range<usize>], out: Results);

    /// Adds a split to one bundle's `result`. The split's `sums` may be for only some columns, and
    /// `result` then holds those.
    fn merge_split(&self, result: &mut [f32], softmax: &[f32], sums: &[f32]);

    /// Divides the sums of one bundle's `result` by their totals. Each query has one of `outs`.
    fn finish(&self, result: &[f32], outs: &mut [&mut [f32]]);

    /// Rounds `queries`, times `factor`, into as many bundles as they need.
    fn round_queries(&self, shape: HeadShape, queries: &[Query], factor: f32, bundles: &mut [u32]);

    /// For MLA's expanded form: makes one head's `chunk` from the `latents` at up to `CHUNK_TOKENS`
    /// positions. `weights` are the rows of the key's and the value's up-projections, as bundles.
    fn expand(&self, latents: &KvHead, weights: &[u32], shape: HeadShape, chunk: &mut [u32]);

    /// Adds a `chunk` that holds `positions` to the `results` of `bundles`.
    fn fold(
        &self,
        shape: HeadShape,
        chunk: &[u32],
        positions: Range<usize>,
        bundles: &[u32],
        results: &mut [f32],
    );
}

impl<S: Simd> AttentionKernels for S {
    fn attend(&self, head: &KvHead, queries: &[Query], splits: &[Range<usize>], out: Results) {
        let (s, layout) = (*self, Layout::new(head.shape(), S::LANES));
        let (count, visible) = (queries.len().div_ceil(S::LANES), &head.history.positions);
        let result_len = layout.result_values();
        let (bundle_words, chunk_words) = (count * layout.bundle_words(), layout.chunk_words());
        let lens = [Work::<S>::WORDS, bundle_words, chunk_words, count * result_len];
        with_scratch(lens, |[work, bundles, chunk, later]| {
            queries.iter().flat_map(|query| query.parts).for_each(|part| prefetch_all(s, part));
            prefetch_all(s, bundles);
            let first = visible.start.max(splits[0].start);
            (first..visible.end.min(first + PAGE_TOKENS)).for_each(|at| head.prefetch(s, at));
            s.round_queries(head.shape(), queries, head.scale * LOG2_E, bundles);
            let mut work = Work::new(s, work);
            let mut attend_to = |split: &Range<usize>, results: &mut [f32]| {
                results.chunks_exact_mut(result_len).for_each(|result| clear(result, S::LANES));
                let start = split.start.max(visible.start / CHUNK_TOKENS * CHUNK_TOKENS);
                for first in (start..split.end.min(visible.end)).step_by(CHUNK_TOKENS) {
                    let positions = first.max(visible.start)..visible.end.min(first + CHUNK_TOKENS);
                    let fill = match head.is_q8_0 {
                        true => fill_from_cache::<_, Q8Values>,
                        false => fill_from_cache::<_, F16Values>,
                    };
                    fill(s.base(), head, positions.clone(), chunk);
                    let chunk = Fold { layout, chunk, positions };
                    fold(s, chunk, bundles, results, &mut work, Some(head));
                }
            };
            match out {
                Results::Apart(out) => {
                    let places = out.chunks_exact_mut(count * result_len);
                    splits.iter().zip(places).for_each(|(split, place)| attend_to(split, place));
                }
                Results::Merged(out) => {
                    // Merging the first split into an empty result would only copy it, so the bits
                    // are those of `Apart` and a merge.
                    attend_to(&splits[0], out);
                    let later = cast_slice_mut(later);
                    for split in &splits[1..] {
                        attend_to(split, later);
                        for (out, later) in out.chunks_mut(result_len).zip(later.chunks(result_len))
                        {
                            let (softmax, sums) = later.split_at(SOFTMAX_VECTORS * S::LANES);
                            s.merge_split(out, softmax, sums);
                        }
                    }
                }
            }
        });
    }

    fn merge_split(&self, result: &mut [f32], softmax: &[f32], sums: &[f32]) {
        let (s, result) = (*self, cast_slice_mut::<_, S::Floats>(result));
        s.vectorize(
            #[inline(always)]
            || {
                let [old, new] = softmax::merge(s, result, cast_slice(softmax)[0]);
                for (out, &sum) in result[SOFTMAX_VECTORS..].iter_mut().zip(cast_slice(sums)) {
                    *out = s.mul_add(sum, new, s.mul(*out, old));
                }
            },
        );
    }

    fn finish(&self, result: &[f32], outs: &mut [&mut [f32]]) {
        self.base().vectorize(
            #[inline(always)]
            || softmax::finish(self.base(), cast_slice(result), outs),
        );
    }

    fn round_queries(&self, shape: HeadShape, queries: &[Query], factor: f32, bundles: &mut [u32]) {
        let layout = Layout::new(shape, S::LANES);
        for (queries, out) in
            queries.chunks(S::LANES).zip(bundles.chunks_exact_mut(layout.bundle_words()))
        {
            self.vectorize(
                #[inline(always)]
                || bundle::round(*self, layout, queries, factor, out),
            );
        }
    }

    fn expand(&self, latents: &KvHead, weights: &[u32], shape: HeadShape, chunk: &mut [u32]) {
        match latents.is_q8_0 {
            true => expand::<S, Q8Values>(*self, latents, weights, shape, chunk),
            false => expand::<S, F16Values>(*self, latents, weights, shape, chunk),
        }
    }

    fn fold(
        &self,
        shape: HeadShape,
        chunk: &[u32],
        positions: Range<usize>,
        bundles: &[u32],
        results: &mut [f32],
    ) {
        let chunk = Fold { layout: Layout::new(shape, S::LANES), chunk, positions };
        with_scratch([Work::<S>::WORDS], |[work]| {
            fold(*self, chunk, bundles, results, &mut Work::new(*self, work), None);
        });
    }
}

fn fill_from_cache<'a, S: Simd, V: CachedValues<'a>>(
    s: S,
    head: &KvHead<'a>,
    positions: Range<usize>,
    chunk: &mut [u32],
) {
    s.vectorize(
        #[inline(always)]
        || {
            Layout::new(head.shape(), S::LANES).fill(
                s,
                chunk,
                positions.len(),
                head.is_value_in_key(),
                #[inline(always)]
                |token| head.read::<V>(positions.start + token),
            )
        },
    );
}

/// With a `source`, its next chunk is prefetched meanwhile, so that memory and arithmetic overlap.
fn fold<S: Simd>(
    s: S,
    fold: Fold,
    bundles: &[u32],
    results: &mut [f32],
    work: &mut Work<S>,
    source: Option<&KvHead>,
) {
    let next = fold.positions.end;
    let mut ahead =
        next..source.map_or(0, |head| head.history.positions.end.min(next + CHUNK_TOKENS));
    s.vectorize(
        #[inline(always)]
        || {
            let mut prefetch = |tokens: usize| {
                if let Some(head) = source {
                    ahead.by_ref().take(tokens).for_each(|position| head.prefetch(s, position));
                }
            };
            fold.add_to(s, bundles, results, work, &mut prefetch);
        },
    );
}
