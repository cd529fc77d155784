//! An encoder's ops for the reference back end, in plain f64.

use std::{f64::consts::PI, ops::Range};

use super::{
    encoder_ops::{Biased, EncoderOps, LayerNorm},
    host::Rows,
    reference::Reference,
};

fn with_bias((x, bias): Biased<Reference>, row: usize, column: usize) -> f64 {
    f64::from(x.row(row)[column] + bias[column])
}

/// The standard normal distribution function, from its power series.
fn normal_cdf(x: f64) -> f64 {
    let x = x.clamp(-8.0, 8.0);
    let terms = (1..200)
        .scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    0.5 + terms.sum::<f64>() * (-0.5 * x * x).exp() / (2.0 * PI).sqrt()
}

impl EncoderOps for Reference {
    fn add_and_norm(&mut self, x: &mut Rows, update: Option<Biased<Self>>, norm: &LayerNorm<Self>) {
        let width = x.width();
        for row in 0..x.rows() {
            let added = |column| update.map_or(0.0, |update| with_bias(update, row, column));
            let sum = Vec::from_iter((0..width).map(|i| f64::from(x.row(row)[i]) + added(i)));
            let mean = sum.iter().sum::<f64>() / width as f64;
            let variance = sum.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
            for (i, out) in x.row_mut(row).iter_mut().enumerate() {
                let normed = (sum[i] - mean) / (variance + f64::from(norm.epsilon)).sqrt();
                *out = normed as f32 * norm.weight[i] + norm.bias[i];
            }
        }
    }

    fn gelu(&mut self, x: &mut Rows, bias: &Vec<f32>) {
        for (x, bias) in x.values_mut().iter_mut().zip(bias.iter().cycle()) {
            *x = (*x + bias) * normal_cdf(f64::from(*x + bias)) as f32;
        }
    }

    fn attend_both_ways(
        &mut self,
        [q, k, v]: [Biased<Self>; 3],
        heads: usize,
        spans: &[Range<usize>],
        out: &mut Rows,
    ) {
        out.reshape(q.0.rows(), q.0.width());
        let width = q.0.width() / heads;
        for (span, head) in spans.iter().flat_map(|span| (0..heads).map(move |head| (span, head))) {
            let columns = head * width..(head + 1) * width;
            for row in span.clone() {
                let dot = |key| {
                    columns
                        .clone()
                        .map(|i| with_bias(q, row, i) * with_bias(k, key, i))
                        .sum::<f64>()
                };
                let scores =
                    Vec::from_iter(span.clone().map(|key| dot(key) / (width as f64).sqrt()));
                let highest = scores.iter().copied().fold(f64::MIN, f64::max);
                let weights = Vec::from_iter(scores.iter().map(|score| (score - highest).exp()));
                for i in columns.clone() {
                    let terms = span
                        .clone()
                        .zip(&weights)
                        .map(|(key, weight)| weight * with_bias(v, key, i));
                    out.row_mut(row)[i] = (terms.sum::<f64>() / weights.iter().sum::<f64>()) as f32;
                }
            }
        }
    }
}
