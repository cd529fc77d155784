//! A *bundle*: queries that have been rounded to i16, one in each lane of a vector.
//!
//! Keys and values are broadcast. So Q · Kᵀ and P · V are both register tiles, the softmax needs no
//! work across lanes, and a query's result does not depend on the other queries.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::{
    chunk::{CHUNK_TOKENS, Layout},
    pairs::{round_pair, scale_for, squares, tile},
    softmax::{self, SOFTMAX_VECTORS, Weights},
};
use crate::backend::cpu::{
    kernels::{kv_head::HeadShape, lanes::transpose, values::Values},
    simd::{MAX_LANES, Simd},
};

/// A bundle is `[key_words + 4]` vectors: the codes, a scale for each part, and the start and the end of
/// each query's `visible`.
const EXTRA_VECTORS: usize = 4;
const BOUNDS: usize = 2;

pub struct Query<'a> {
    /// For the key's two parts.
    pub parts: [&'a [f32]; 2],
    /// The causal mask, and any sliding window.
    pub visible: Range<usize>,
}

impl<'a> Query<'a> {
    /// A query whose parts lie side by side, and that sees all positions before `end`.
    pub fn whole(values: &'a [f32], shape: HeadShape, end: usize) -> Self {
        Self { parts: values.split_at(shape.key_parts[0]).into(), visible: 0..end }
    }
}

impl Layout {
    pub fn bundle_words(self) -> usize {
        (self.key_words + EXTRA_VECTORS) * self.lanes
    }

    /// The size of one bundle's running result: its softmax, then a sum for each column of the value.
    pub fn result_values(self) -> usize {
        (SOFTMAX_VECTORS + self.value_columns) * self.lanes
    }
}

/// Makes a bundle of up to `LANES` queries, times `factor`.
#[inline(always)]
pub fn round<S: Simd>(s: S, layout: Layout, queries: &[Query], factor: f32, bundle: &mut [u32]) {
    let (codes, extra) = bundle.split_at_mut(layout.key_words * S::LANES);
    extra.fill(0);
    for lane in 0..S::LANES {
        let visible = &queries.get(lane).unwrap_or(&queries[0]).visible;
        extra[BOUNDS * S::LANES + lane] = visible.start as u32;
        extra[(BOUNDS + 1) * S::LANES + lane] = visible.end as u32;
    }
    for part in 0..2 {
        let (mut parts, mut inverses) = ([&[][..]; MAX_LANES], [0.0; MAX_LANES]);
        for (lane, query) in queries.iter().enumerate() {
            parts[lane] = query.parts[part];
            let scale = scale_for(squares(s, parts[lane]));
            extra[part * S::LANES + lane] = (scale * factor).to_bits();
            inverses[lane] = 1.0 / scale;
        }
        let codes = &mut cast_slice_mut::<_, S::Words>(codes)[layout.part(part)];
        for (index, out) in codes.chunks_exact_mut(S::LANES).enumerate() {
            let mut square = [s.splat_word(0); MAX_LANES];
            for (lane, vector) in square[..queries.len()].iter_mut().enumerate() {
                *vector =
                    round_pair(s, parts[lane].load_two(s, index), [s.splat(inverses[lane]); 2]);
            }
            transpose(s, &mut square);
            out.copy_from_slice(&square[..S::LANES]);
        }
    }
}

/// The dot products of each bundle's queries with `HEIGHT` of the chunk's keys, from token `first` on.
#[inline(always)]
pub fn scores<S: Simd, const BUNDLES: usize, const HEIGHT: usize>(
    s: S,
    layout: Layout,
    bundles: [&[S::Words]; BUNDLES],
    chunk: &[u32],
    first: usize,
    out: &mut [[S::Floats; CHUNK_TOKENS]; BUNDLES],
) {
    for part in 0..2 {
        let (words, mut codes) = (layout.part(part), bundles);
        if words.is_empty() {
            continue;
        }
        for b in 0..BUNDLES {
            codes[b] = &bundles[b][words.clone()];
        }
        let keys = &layout.keys(chunk)[first * layout.key_words + words.start..];
        let dots = tile::<S, BUNDLES, HEIGHT>(s, codes, keys, [layout.key_words, 1]);
        let key_scales = &layout.key_scales(chunk, part)[first..first + HEIGHT];
        for b in 0..BUNDLES {
            let (query_scales, out) =
                (cast(bundles[b][layout.key_words + part]), &mut out[b][first..first + HEIGHT]);
            for i in 0..HEIGHT {
                let dot = s.mul(s.convert(dots[i][b]), s.splat(key_scales[i]));
                out[i] =
                    s.mul_add(dot, query_scales, if part == 0 { s.splat(0.0) } else { out[i] });
            }
        }
    }
}

/// Working memory for two bundles. It is borrowed, since clearing it would take as long as
/// attention over a short context.
pub struct Work<'a, S: Simd> {
    scores: &'a mut [[S::Floats; CHUNK_TOKENS]],
    weights: [Weights<'a, S>; 2],
}

impl<'a, S: Simd> Work<'a, S> {
    pub const WORDS: usize = 3 * CHUNK_TOKENS * S::LANES;

    #[inline(always)]
    pub fn new(s: S, words: &'a mut [u32]) -> Self {
        let (scores, codes) = words.split_at_mut(2 * CHUNK_TOKENS * S::LANES);
        let [first, second] = cast_slice_mut(codes) else { unreachable!("there are `WORDS`") };
        Self {
            scores: cast_slice_mut(scores),
            weights: [Weights::new(s, first), Weights::new(s, second)],
        }
    }
}

/// One chunk, as the bundles take it in.
pub struct Fold<'a> {
    pub layout: Layout,
    pub chunk: &'a [u32],
    pub positions: Range<usize>,
}

impl Fold<'_> {
    /// Adds the chunk to the running `results` of all `bundles`. Between tiles, it calls `prefetch`
    /// with numbers of tokens that add up to a chunk.
    #[inline(always)]
    pub fn add_to<S: Simd>(
        &self,
        s: S,
        bundles: &[u32],
        results: &mut [f32],
        work: &mut Work<S>,
        prefetch: &mut impl FnMut(usize),
    ) {
        let (words, values) = (self.layout.bundle_words(), self.layout.result_values());
        for (bundles, results) in bundles.chunks(2 * words).zip(results.chunks_mut(2 * values)) {
            let (first, second) = bundles.split_at(words);
            let (first, second, results) =
                (cast_slice(first), cast_slice(second), cast_slice_mut(results));
            match (second.is_empty(), S::REGISTERS > 16) {
                (true, _) => self.add::<S, 1, 8>(s, [first], results, work, prefetch),
                (false, true) => self.add::<S, 2, 8>(s, [first, second], results, work, prefetch),
                (false, false) => self.add::<S, 2, 4>(s, [first, second], results, work, prefetch),
            }
        }
    }

    #[inline(always)]
    fn add<S: Simd, const BUNDLES: usize, const HEIGHT: usize>(
        &self,
        s: S,
        bundles: [&[S::Words]; BUNDLES],
        results: &mut [S::Floats],
        Work { scores: all_scores, weights }: &mut Work<S>,
        prefetch: &mut impl FnMut(usize),
    ) {
        let (&Self { layout, chunk, .. }, Range { start, end }) = (self, self.positions.clone());
        // For each query, the start and the end of the chunk's tokens that it sees.
        let mut seen = [[s.splat_word(0); 2]; BUNDLES];
        for b in 0..BUNDLES {
            seen[b].copy_from_slice(&bundles[b][layout.key_words + BOUNDS..][..2]);
        }
        let mut tokens = 0;
        for seen in cast_slice_mut::<_, u32>(seen.as_flattened_mut()) {
            *seen = (*seen).min(end as u32).saturating_sub(start as u32);
            tokens = tokens.max(*seen as usize);
        }
        if tokens == 0 {
            return;
        }

        let all_scores = all_scores.first_chunk_mut().expect("there is room for two bundles");
        for first in (0..tokens).step_by(HEIGHT) {
            prefetch(HEIGHT / 2);
            scores::<S, BUNDLES, HEIGHT>(s, layout, bundles, chunk, first, all_scores);
        }

        let (result_len, mut codes) = (results.len() / BUNDLES, bundles);
        let mut factors = [[s.splat(0.0); 2]; BUNDLES];
        for b in 0..BUNDLES {
            weights[b].set(s, &mut all_scores[b][..tokens], seen[b], layout.value_scales(chunk));
            factors[b] = softmax::merge(s, &mut results[b * result_len..], weights[b].softmax);
            factors[b][1] = s.mul(factors[b][1], weights[b].scale);
        }
        for b in 0..BUNDLES {
            codes[b] = &weights[b].codes[..tokens.div_ceil(2)];
        }

        let tokens_per_tile = (CHUNK_TOKENS / 2 * HEIGHT).div_ceil(layout.value_columns);
        for column in (0..layout.value_columns).step_by(HEIGHT) {
            prefetch(tokens_per_tile);
            let values = &layout.values(chunk)[column..];
            let dots = tile::<S, BUNDLES, HEIGHT>(s, codes, values, [1, layout.value_stride]);
            for b in 0..BUNDLES {
                let sums = &mut results[b * result_len + SOFTMAX_VECTORS + column..][..HEIGHT];
                for i in 0..HEIGHT {
                    sums[i] = s.mul_add(
                        s.convert(dots[i][b]),
                        factors[b][1],
                        s.mul(sums[i], factors[b][0]),
                    );
                }
            }
        }
    }
}
