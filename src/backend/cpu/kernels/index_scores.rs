//! The scores of sparse attention's indexer. They are ranked against each other, where rounding could
//! change the choice, so they are computed in f32. Each of the indexer's heads has a lane.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    kv_head::KvHead,
    values::{F16Values, Q8Values, Values},
};
use crate::backend::cpu::simd::Simd;

/// Positions in a register tile.
const HEIGHT: usize = 8;

/// `queries` is `[heads, key width]`, and `out` gets a score for each position of `head`.
pub fn index_scores<S: Simd>(
    s: S,
    head: &KvHead,
    queries: &[f32],
    weights: &[f32],
    out: &mut [f32],
) {
    let (width, positions) = (head.key.len(), head.history.positions.clone());
    let mut columns = vec![s.splat(0.0); weights.len().div_ceil(S::LANES) * width];
    for (index, query) in queries.chunks_exact(width).enumerate() {
        let bundle = cast_slice_mut::<_, f32>(&mut columns[index / S::LANES * width..]);
        bundle
            .chunks_exact_mut(S::LANES)
            .zip(query)
            .for_each(|(lanes, &x)| lanes[index % S::LANES] = x);
    }
    let stride = width.div_ceil(2 * S::LANES);
    let mut keys = vec![[s.splat(0.0); 2]; HEIGHT * stride];
    s.vectorize(
        #[inline(always)]
        || {
            for (first, out) in positions.clone().step_by(HEIGHT).zip(out.chunks_mut(HEIGHT)) {
                for (position, key) in (first..positions.end).zip(keys.chunks_exact_mut(stride)) {
                    head.prefetch(s, (position + 2 * HEIGHT).min(positions.end - 1));
                    match head.is_q8_0 {
                        true => widen(s, head.read::<Q8Values>(position).key.0, key),
                        false => widen(s, head.read::<F16Values>(position).key.0, key),
                    }
                }
                out.fill(0.0);
                let keys: [&[f32]; HEIGHT] =
                    std::array::from_fn(|i| &cast_slice(&keys[i * stride..])[..width]);
                for (bundle, weights) in columns.chunks_exact(width).zip(weights.chunks(S::LANES)) {
                    let mut dots = [s.splat(0.0); HEIGHT];
                    for column in 0..width {
                        for i in 0..HEIGHT {
                            dots[i] = s.mul_add(bundle[column], s.splat(keys[i][column]), dots[i]);
                        }
                    }
                    for (out, dots) in
                        out.iter_mut().zip(cast_slice::<_, f32>(&dots).chunks_exact(S::LANES))
                    {
                        weights
                            .iter()
                            .zip(dots)
                            .for_each(|(weight, dot)| *out += weight * dot.max(0.0));
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn widen<S: Simd>(s: S, values: impl Values, out: &mut [[S::Floats; 2]]) {
    for (index, out) in out.iter_mut().enumerate() {
        *out = values.load_two(s, index);
    }
}
