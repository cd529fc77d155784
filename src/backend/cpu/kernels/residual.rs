//! Mixes a sub-block's output into the residual streams.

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
