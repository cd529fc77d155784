//! Attention over a paged f16 cache, for query heads that share their keys and values.
//!
//! A page at a time: score it, fold it into a running softmax, add its values. Within a page both
//! products are register tiles over three heads, so each converted cache value is used three
//! times and multiply-adds bound the speed. Pages are fixed runs of positions, so the order of the
//! sums is the same however the sequence was chunked.
#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

use std::ops::Range;

use half::f16;

use super::elementwise::exp;
use crate::backend::{PAGE_TOKENS, cpu::simd::Simd, host::History};

pub const MAX_HEADS: usize = 12;

/// The keys and values that one row sees in one cached head.
pub struct CachedHead<'a> {
    /// `[pages, PAGE_TOKENS, width]`
    pub cache: &'a [f16],
    pub width: usize,
    pub key: Range<usize>,
    pub value: Range<usize>,
    pub history: History<'a>,
}

#[derive(Clone, Copy)]
struct Softmax {
    max: f32,
    total: f32,
}

#[inline(always)]
pub fn attend<S: Simd>(simd: S, head: &CachedHead, queries: &[f32], scale: f32, out: &mut [f32]) {
    let (key_len, value_len) = (head.key.len(), head.value.len());
    let heads = queries.len() / key_len;
    assert!(key_len.is_multiple_of(S::LANES) && value_len.is_multiple_of(S::LANES));
    assert!(head.key.end <= head.width && head.value.end <= head.width);
    assert_eq!(out.len(), heads * value_len);

    let softmax = &mut [Softmax { max: f32::NEG_INFINITY, total: 0.0 }; MAX_HEADS][..heads];
    out.fill(0.0);
    let Range { start, end } = head.history.positions;
    for base in (start / PAGE_TOKENS * PAGE_TOKENS..end).step_by(PAGE_TOKENS) {
        let rows =
            &head.cache[head.history.cache_row(base) * head.width..][..PAGE_TOKENS * head.width];
        let seen = start.saturating_sub(base)..PAGE_TOKENS.min(end - base);
        let page = Page { simd, head, rows, seen, scale };
        let mut first = 0;
        while first < heads {
            let (queries, out) = (&queries[first * key_len..], &mut out[first * value_len..]);
            first += match heads - first {
                1 => page.fold::<1>(queries, &mut softmax[first..], out),
                2 | 4 => page.fold::<2>(queries, &mut softmax[first..], out),
                _ => page.fold::<3>(queries, &mut softmax[first..], out),
            };
        }
    }
    for (out, softmax) in out.chunks_exact_mut(value_len).zip(softmax) {
        let inverse = 1.0 / softmax.total;
        out.iter_mut().for_each(|x| *x *= inverse);
    }
}

struct Page<'a, S> {
    simd: S,
    head: &'a CachedHead<'a>,
    /// `[PAGE_TOKENS, width]`; those outside `seen` hold leftovers.
    rows: &'a [f16],
    seen: Range<usize>,
    scale: f32,
}

impl<S: Simd> Page<'_, S> {
    /// Takes this page into the first `HEADS` heads, and returns `HEADS`.
    #[inline(always)]
    fn fold<const HEADS: usize>(
        &self,
        queries: &[f32],
        softmax: &mut [Softmax],
        out: &mut [f32],
    ) -> usize {
        let mut weights = self.scores::<HEADS>(queries);
        let mut decays = [0.0; HEADS];
        for h in 0..HEADS {
            let (weights, softmax) = (&mut weights[h], &mut softmax[h]);
            for (token, weight) in weights.iter_mut().enumerate() {
                *weight = if self.seen.contains(&token) {
                    *weight * self.scale
                } else {
                    f32::NEG_INFINITY
                };
            }
            let max = softmax.max.max(reduce(*weights, |a, b| if a > b { a } else { b }));
            for weight in weights.iter_mut() {
                *weight = exp(*weight - max);
            }
            decays[h] = exp(softmax.max - max);
            *softmax =
                Softmax { max, total: softmax.total * decays[h] + reduce(*weights, |a, b| a + b) };
        }
        let (mut column, value_len) = (0, self.head.value.len());
        while column < value_len {
            column += if value_len - column >= 4 * S::LANES {
                self.add_values::<HEADS, 4>(&weights, decays, column, out)
            } else {
                self.add_values::<HEADS, 1>(&weights, decays, column, out)
            };
        }
        HEADS
    }

    #[inline(always)]
    fn scores<const HEADS: usize>(&self, queries: &[f32]) -> [[f32; PAGE_TOKENS]; HEADS] {
        let (s, width, key_len) = (self.simd, self.head.width, self.head.key.len());
        let queries = queries[..HEADS * key_len].as_ptr();
        let mut scores = [[0.0; PAGE_TOKENS]; HEADS];
        for first in (0..self.seen.end).step_by(4) {
            let keys = self.rows[first * width..][..4 * width][self.head.key.start..].as_ptr();
            let mut sums = [[s.splat(0.0); 4]; HEADS];
            for vector in 0..key_len / S::LANES {
                let column = vector * S::LANES;
                for token in 0..4 {
                    // SAFETY: `attend` checked that the key is whole vectors inside a row.
                    let key = unsafe { s.load_f16(keys.add(token * width + column).cast()) };
                    for h in 0..HEADS {
                        // SAFETY: `queries` was sliced to `HEADS` keys' length.
                        let query = unsafe { s.load(queries.add(h * key_len + column)) };
                        sums[h][token] = s.mul_add(query, key, sums[h][token]);
                    }
                }
            }
            for h in 0..HEADS {
                scores[h][first..first + 4].copy_from_slice(&s.sum_lanes(sums[h]));
            }
        }
        scores
    }

    /// `out = out * decay + weights · values` for some vectors' columns, whose number it returns.
    #[inline(always)]
    fn add_values<const HEADS: usize, const VECTORS: usize>(
        &self,
        weights: &[[f32; PAGE_TOKENS]; HEADS],
        decays: [f32; HEADS],
        column: usize,
        out: &mut [f32],
    ) -> usize {
        let (s, value_len) = (self.simd, self.head.value.len());
        assert!(column + VECTORS * S::LANES <= value_len && self.seen.end <= PAGE_TOKENS);
        let out = out[..HEADS * value_len][column..].as_mut_ptr();
        let values = self.rows[self.head.value.start + column..].as_ptr();
        let mut sums = [[s.splat(0.0); VECTORS]; HEADS];
        // SAFETY: the columns lie inside the value, for each head of `out` and row of the page.
        unsafe {
            for h in 0..HEADS {
                for v in 0..VECTORS {
                    sums[h][v] =
                        s.mul(s.load(out.add(h * value_len + v * S::LANES)), s.splat(decays[h]));
                }
            }
            for token in self.seen.clone() {
                for v in 0..VECTORS {
                    let value =
                        s.load_f16(values.add(token * self.head.width + v * S::LANES).cast());
                    for h in 0..HEADS {
                        sums[h][v] = s.mul_add(s.splat(weights[h][token]), value, sums[h][v]);
                    }
                }
            }
            for h in 0..HEADS {
                for v in 0..VECTORS {
                    s.store(out.add(h * value_len + v * S::LANES), sums[h][v]);
                }
            }
        }
        VECTORS * S::LANES
    }
}

/// Combines by halves, which vectorises.
#[inline(always)]
fn reduce(mut x: [f32; PAGE_TOKENS], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for level in (0..PAGE_TOKENS.ilog2()).rev() {
        for i in 0..1 << level {
            x[i] = combine(x[i], x[i + (1 << level)]);
        }
    }
    x[0]
}
