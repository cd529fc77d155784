//! Makes one head's keys and values from MLA's latents. The rows of the up-projection take the place
//! of queries, so the product is the same kernel as Q · Kᵀ.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    bundle,
    chunk::{CHUNK_TOKENS, Layout},
    scratch::with_scratch,
};
use crate::backend::cpu::{
    kernels::{
        kv_head::{HeadShape, KeyValue, KvHead},
        values::CachedValues,
    },
    simd::Simd,
};

/// See `AttentionKernels::expand`. `V` is the cache's format.
pub fn expand<'a, S: Simd, V: CachedValues<'a>>(
    s: S,
    latents: &KvHead<'a>,
    weights: &[u32],
    shape: HeadShape,
    chunk: &mut [u32],
) {
    let (first, tokens) = (latents.history.positions.start, latents.history.positions.len());
    let inputs = Layout::new(HeadShape { key_parts: [latents.value.len(), 0], value: 0 }, S::LANES);
    let width = weights.len() / inputs.bundle_words() * S::LANES;
    with_scratch([inputs.chunk_words(), CHUNK_TOKENS * width], |[rounded, products]| {
        let (base, products) = (s.base(), cast_slice_mut::<_, f32>(products));
        round_latents::<_, V>(base, inputs, latents, rounded);
        multiply(s, inputs, weights, rounded, tokens, products);
        base.vectorize(
            #[inline(always)]
            || {
                Layout::new(shape, S::LANES).fill(
                    base,
                    chunk,
                    tokens,
                    false,
                    #[inline(always)]
                    |token| {
                        let (key, value) = products[token * width..].split_at(shape.key_parts[0]);
                        KeyValue {
                            key: (key, latents.read::<V>(first + token).key.1),
                            value: &value[..shape.value],
                        }
                    },
                )
            },
        );
    });
}

/// Makes a chunk whose keys are the latents, and which has no values.
fn round_latents<'a, S: Simd, V: CachedValues<'a>>(
    s: S,
    layout: Layout,
    latents: &KvHead<'a>,
    chunk: &mut [u32],
) {
    let (positions, nothing) = (&latents.history.positions, V::of(&[], 0, 0));
    s.vectorize(
        #[inline(always)]
        || {
            layout.fill(
                s,
                chunk,
                positions.len(),
                false,
                #[inline(always)]
                |token| KeyValue {
                    key: (latents.read::<V>(positions.start + token).key.0, nothing),
                    value: nothing,
                },
            )
        },
    );
}

/// `products[token][row] = weights[row] · the chunk's key[token]`
fn multiply<S: Simd>(
    s: S,
    layout: Layout,
    weights: &[u32],
    chunk: &[u32],
    tokens: usize,
    products: &mut [f32],
) {
    let (count, products) =
        (weights.len() / layout.bundle_words(), cast_slice_mut::<_, S::Floats>(products));
    let bundle = |index: usize| {
        cast_slice(&weights[index * layout.bundle_words()..][..layout.bundle_words()])
    };
    s.vectorize(
        #[inline(always)]
        || {
            let mut scores = [[s.splat(0.0); CHUNK_TOKENS]; 2];
            // An odd last bundle is paired with itself.
            for two in (0..count).step_by(2).map(|index| [index, (index + 1).min(count - 1)]) {
                let (bundles, height) = (two.map(bundle), if S::REGISTERS > 16 { 8 } else { 4 });
                for first in (0..tokens).step_by(height) {
                    match height {
                        8 => {
                            bundle::scores::<S, 2, 8>(s, layout, bundles, chunk, first, &mut scores)
                        }
                        _ => {
                            bundle::scores::<S, 2, 4>(s, layout, bundles, chunk, first, &mut scores)
                        }
                    }
                }
                for (token, row) in products.chunks_exact_mut(count).take(tokens).enumerate() {
                    (row[two[0]], row[two[1]]) = (scores[0][token], scores[1][token]);
                }
            }
        },
    );
}
