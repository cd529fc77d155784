//! Mixes a sub-block's output into the residual streams, and the streams into the next one's input.

use super::lanes::{load, store};
use crate::backend::{
    cpu::{simd::Simd, view::MatrixView},
    operands::MAX_STREAMS,
    scalar::{USUAL_STREAMS, add_scaled},
};

/// `streams[to] = post[to] * update + Σ comb[to][from] * streams[from]`, where `mixing` is
/// `[post | comb]`. With one stream, it is a plain add.
pub fn write_back<S: Simd>(s: S, mut streams: MatrixView, mixing: &[f32], update: &[f32]) {
    s.vectorize(
        #[inline(always)]
        || match streams.rows() {
            1 => add_scaled(streams.row_mut(0), 1.0, update),
            USUAL_STREAMS => mix(s, USUAL_STREAMS, streams, mixing, update),
            count => mix(s, count, streams, mixing, update),
        },
    );
}

#[inline(always)]
fn mix<S: Simd>(s: S, count: usize, mut streams: MatrixView, mixing: &[f32], update: &[f32]) {
    let (post, comb) = mixing[..count + count * count].split_at(count);
    for vector in 0..update.len().div_ceil(S::LANES) {
        let (update, mut before) = (load(s, vector, update), [s.splat(0.0); MAX_STREAMS]);
        for (from, before) in before[..count].iter_mut().enumerate() {
            *before = load(s, vector, streams.row_mut(from));
        }
        for (to, comb) in comb.chunks_exact(count).enumerate() {
            let mut sum = s.mul(update, s.splat(post[to]));
            for (&before, &weight) in before.iter().zip(comb) {
                sum = s.mul_add(before, s.splat(weight), sum);
            }
            store(s, sum, vector, streams.row_mut(to));
        }
    }
}

/// `collapsed = Σ pre[i] * streams[i]`, and `out` is its RMSNorm with these `weights`.
#[inline(always)]
pub fn collapse<S: Simd>(
    s: S,
    (streams, pre): (&[f32], [f32; MAX_STREAMS]),
    (weights, epsilon): (&[f32], f32),
    [collapsed, out]: [&mut [f32]; 2],
) {
    let (hidden, mut squares) = (out.len(), s.splat(0.0));
    let streams = streams.chunks_exact(hidden).zip(pre);
    for vector in 0..hidden.div_ceil(S::LANES) {
        // In decode, reading the matrices has pushed `weights` and `out` out of the caches.
        s.prefetch(weights[vector * S::LANES..].as_ptr().cast());
        s.prefetch(out[vector * S::LANES..].as_ptr().cast());
        let mut sum = s.splat(0.0);
        for (stream, weight) in streams.clone() {
            sum = s.mul_add(load(s, vector, stream), s.splat(weight), sum);
        }
        store(s, sum, vector, collapsed);
        squares = s.mul_add(sum, sum, squares);
    }
    let scale = 1.0 / (s.sum_lanes(squares) / hidden as f32 + epsilon).sqrt();
    for ((out, x), weight) in out.iter_mut().zip(&*collapsed).zip(weights) {
        *out = x * (scale * weight);
    }
}
