//! The kernels of a BERT encoder besides its matrix products, all in f32.
#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

use std::{array::from_fn, f32::consts::FRAC_1_SQRT_2};

use bytemuck::{cast_slice, cast_slice_mut};

use super::elementwise::exp;
use crate::backend::cpu::{simd::Simd, view::MatrixView};

/// Sums that are kept in registers together.
const TILE: usize = 8;

/// One head of one input. All three are `[tokens, width]`.
pub struct Head {
    pub queries: Vec<f32>,
    pub keys: Vec<f32>,
    pub values: Vec<f32>,
    pub width: usize,
}

/// Each query has a lane, so the softmax needs no sum across lanes. A tile that overhangs the keys or
/// the columns repeats the last one.
#[inline(always)]
pub fn attend<S: Simd>(s: S, Head { queries, keys, values, width }: &Head, mut out: MatrixView) {
    let (width, tokens, zero) = (*width, out.rows(), s.splat(0.0));
    let (mut columns, mut scores) = (vec![zero; width], vec![zero; tokens.next_multiple_of(TILE)]);
    let scale = (width as f32).sqrt().recip();
    for (bundle, queries) in queries.chunks(S::LANES * width).enumerate() {
        for (lane, query) in queries.chunks_exact(width).enumerate() {
            let lanes = cast_slice_mut::<_, f32>(&mut columns).chunks_exact_mut(S::LANES);
            lanes.zip(query).for_each(|(lanes, x)| lanes[lane] = scale * x);
        }
        let mut highest = s.splat(f32::MIN);
        for (tile, scores) in scores.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
            let keys: [_; TILE] =
                from_fn(|i| &keys[(tile * TILE + i).min(tokens - 1) * width..][..width]);
            let mut dots = [zero; TILE];
            for column in 0..width {
                for i in 0..TILE {
                    dots[i] = s.mul_add(columns[column], s.splat(keys[i][column]), dots[i]);
                }
            }
            for dot in dots {
                highest = s.max(highest, dot);
            }
            *scores = dots;
        }
        let (weights, mut total) = (&mut scores[..tokens], [zero]);
        for weight in &mut *weights {
            *weight = s.sub(*weight, highest);
        }
        for weight in cast_slice_mut::<_, f32>(weights) {
            *weight = exp(*weight);
        }
        for weight in &*weights {
            total[0] = s.add(total[0], *weight);
        }
        for first in (0..width).step_by(TILE) {
            let (places, mut sums): ([_; TILE], _) =
                (from_fn(|i| (first + i).min(width - 1)), [zero; TILE]);
            for (weight, value) in weights.iter().zip(values.chunks_exact(width)) {
                for i in 0..TILE {
                    sums[i] = s.mul_add(*weight, s.splat(value[places[i]]), sums[i]);
                }
            }
            let (done, total) = (sums, cast_slice::<_, f32>(&total));
            for lane in 0..queries.len() / width {
                let (out, factor) = (out.row_mut(bundle * S::LANES + lane), total[lane].recip());
                for i in 0..TILE {
                    out[places[i]] = factor * cast_slice::<_, f32>(&done)[i * S::LANES + lane];
                }
            }
        }
    }
}

/// The error function is from Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
#[inline(always)]
pub fn gelu(row: &mut [f32], bias: &[f32]) {
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    for (out, bias) in row.iter_mut().zip(bias) {
        let x = *out + bias;
        let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
        let series =
            t * (SERIES[4] + t * (SERIES[3] + t * (SERIES[2] + t * (SERIES[1] + t * SERIES[0]))));
        let tail = 0.5 * series * exp(-0.5 * x * x);
        *out = x * if x < 0.0 { tail } else { 1.0 - tail };
    }
}

#[inline(always)]
pub fn layer_norm(row: &mut [f32], weight: &[f32], bias: &[f32], epsilon: f32) {
    let mean = mean_of(row, |x| x);
    let factor = (mean_of(row, |x| (x - mean) * (x - mean)) + epsilon).sqrt().recip();
    for ((x, weight), bias) in row.iter_mut().zip(weight).zip(bias) {
        *x = (*x - mean) * factor * weight + bias;
    }
}

/// Keeps several sums side by side, so that the compiler can vectorise them.
#[inline(always)]
fn mean_of(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let ((chunks, rest), mut sums) = (row.as_chunks::<16>(), [0.0; 16]);
    for chunk in chunks {
        for i in 0..16 {
            sums[i] += term(chunk[i]);
        }
    }
    (sums.iter().sum::<f32>() + rest.iter().map(|&x| term(x)).sum::<f32>()) / row.len() as f32
}
