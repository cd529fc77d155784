//! The ops that work on one row and need no matrix: RMSNorm, RoPE, the convolution,
//! hyper-connection gates and MoE routing. They take a small share of the time, so the CPU back end
//! and the reference share this plain code, apart from what is in `cpu/kernels/residual.rs`. Functions
//! marked `#[inline(always)]` are compiled again for each instruction set.

use std::array::from_fn;

use super::{
    memory::Memory,
    operands::{
        BiasAndNorm, Groups, HyperRule, MAX_CHOSEN_EXPERTS, MAX_EXPERT_GROUPS, MAX_STREAMS, Norm,
        Pairing, Rope, Routing, TAPS,
    },
    ops::{Backend, HyperConnection},
};

/// Loops over the streams are compiled separately for this count, so that they unroll into registers.
pub const USUAL_STREAMS: usize = 4;

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// `out += weight * x`
#[inline(always)]
pub fn add_scaled(out: &mut [f32], weight: f32, x: &[f32]) {
    out.iter_mut().zip(x).for_each(|(out, x)| *out += weight * x);
}

#[inline(always)]
pub fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    // Separate sums let the compiler use vectors without reordering anything.
    let mut sums = [0.0; 32];
    let (chunks, rest) = x.as_chunks::<32>();
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, x)| *sum += x * x);
    }
    let squares = sums.iter().sum::<f32>() + rest.iter().map(|x| x * x).sum::<f32>();
    1.0 / (squares / x.len() as f32 + epsilon).sqrt()
}

impl<M: Memory<Vector = Vec<f32>>> Norm<M> {
    pub(super) fn apply_in_place(&self, x: &mut [f32]) {
        let scale = inverse_rms(x, self.epsilon);
        x.iter_mut().zip(&self.weight).for_each(|(x, weight)| *x *= scale * weight);
    }

    pub(super) fn apply(&self, x: &[f32], out: &mut [f32]) {
        out.copy_from_slice(x);
        self.apply_in_place(out);
    }
}

impl<M: Memory<Vector = Vec<f32>>> BiasAndNorm<M> {
    pub(super) fn apply(&self, heads: &mut [f32]) {
        if let Some(bias) = &self.bias {
            add_scaled(heads, 1.0, bias);
        }
        if let Some(norm) = &self.norm {
            heads.chunks_exact_mut(norm.weight.len()).for_each(|head| norm.apply_in_place(head));
        }
    }
}

impl<M: Memory<Vector = Vec<f32>>> Rope<M> {
    /// How many values of a head are rotated.
    pub(super) fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The width of a head that starts with its rotated values.
    pub(super) fn reach(&self) -> usize {
        self.width() + self.unrotated_tail
    }

    /// The sine and the cosine of each pair's angle, times the magnitude.
    pub(super) fn turns(&self, position: usize) -> impl Iterator<Item = [f32; 2]> {
        self.frequencies.iter().map(move |frequency| {
            <[f32; 2]>::from((position as f32 * frequency).sin_cos()).map(|x| x * self.magnitude)
        })
    }

    /// Applies RoPE to each head in `heads`.
    pub(super) fn rotate(&self, heads: &mut [f32], head_width: usize, position: usize) {
        self.turn(heads, head_width, &Vec::from_iter(self.turns(position)));
    }

    /// Like `rotate`, with the position's `turns` given.
    pub(super) fn turn(&self, heads: &mut [f32], head_width: usize, turns: &[[f32; 2]]) {
        let turn = |a: &mut f32, b: &mut f32, &[sin, cos]: &[f32; 2]| {
            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        };
        for head in heads.chunks_exact_mut(head_width) {
            let rotated = &mut head[head_width - self.reach()..][..self.width()];
            match self.pairing {
                Pairing::Adjacent => {
                    let pairs = rotated.as_chunks_mut().0.iter_mut();
                    pairs.zip(turns).for_each(|([a, b], by)| turn(a, b, by));
                }
                Pairing::Halves => {
                    let (firsts, seconds) = rotated.split_at_mut(turns.len());
                    let pairs = firsts.iter_mut().zip(seconds);
                    pairs.zip(turns).for_each(|((a, b), by)| turn(a, b, by));
                }
            }
        }
    }
}

/// One row of `Backend::convolve`. `inputs` is `[cache rows, channels]`, and `rows` comes from
/// `Batch::taps`.
pub fn convolve(
    x: &mut [f32],
    taps: &[f32],
    inputs: &mut [f32],
    rows: (Option<[usize; 2]>, usize),
) {
    let (channels, (earlier, own)) = (taps.len() / TAPS, rows);
    let (x, place) = (&mut x[..channels], |row: usize| row * channels..(row + 1) * channels);
    inputs[place(own)].copy_from_slice(x);
    let Some([first, second]) = earlier else { return };
    for (taps, row) in taps.chunks_exact(channels).zip([first, second, own]) {
        for ((x, tap), input) in x.iter_mut().zip(taps).zip(&inputs[place(row)]) {
            *x += tap * input;
        }
    }
}

pub fn mean_of_streams(streams: &[f32], out: &mut [f32]) {
    let weight = out.len() as f32 / streams.len() as f32;
    out.fill(0.0);
    streams.chunks_exact(out.len()).for_each(|stream| add_scaled(out, weight, stream));
}

/// A hyper-connection's parameters, apart from its projection.
pub struct HyperGates<'a> {
    base: &'a [f32],
    scale: &'a [f32],
    rule: HyperRule,
    norm_epsilon: f32,
}

impl<'a> HyperGates<'a> {
    pub fn of<B: Backend<Vector = Vec<f32>>>(
        hyper: &'a HyperConnection<B>,
        norm: &Norm<B>,
    ) -> Self {
        Self {
            base: &hyper.base,
            scale: &hyper.scale,
            rule: hyper.rule,
            norm_epsilon: norm.epsilon,
        }
    }

    /// Computes one row's gates. Returns `pre`, padded with zeros, and writes `[post | comb]` to
    /// `mixing`, for the next boundary.
    ///
    /// The gates are defined on the streams after RMSNorm, but `projected` comes from the raw
    /// streams. That norm has no weights, and only scales the row, so it is applied to `projected`
    /// here.
    #[inline(always)]
    pub fn compute(
        &self,
        streams: &[f32],
        projected: &[f32],
        mixing: &mut [f32],
    ) -> [f32; MAX_STREAMS] {
        let count = self.rule.streams;
        let norm = inverse_rms(streams, self.norm_epsilon);
        let logit = |part: usize, i: usize| {
            let at = part * count + i;
            self.scale[part] * (projected[at] * norm) + self.base[at]
        };
        let (post, comb) = mixing.split_at_mut(count);
        for (i, post) in post.iter_mut().enumerate() {
            *post = 2.0 * sigmoid(logit(1, i));
        }
        for (i, comb) in comb.iter_mut().enumerate() {
            *comb = logit(2, i).max(self.rule.clamp.0).min(self.rule.clamp.1);
        }
        match count {
            USUAL_STREAMS => sinkhorn(comb, USUAL_STREAMS, self.rule),
            _ => sinkhorn(comb, count, self.rule),
        }
        for i in 0..if self.rule.is_transposed { count } else { 0 } {
            (0..i).for_each(|j| comb.swap(i * count + j, j * count + i));
        }
        from_fn(|i| if i < count { sigmoid(logit(0, i)) + self.rule.floor } else { 0.0 })
    }
}

/// Sinkhorn's iteration: turns logits into a positive matrix whose rows and columns each sum to
/// about 1.
#[inline(always)]
fn sinkhorn(matrix: &mut [f32], n: usize, rule: HyperRule) {
    let matrix = &mut matrix[..n * n];
    for row in matrix.chunks_exact_mut(n) {
        let max = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        row.iter_mut().for_each(|x| *x = (*x - max).exp());
    }
    for round in 0..rule.sinkhorn_rounds {
        let floor = if round == 0 { rule.floor } else { 0.0 };
        for row in matrix.chunks_exact_mut(n) {
            let sum = row.iter().sum::<f32>() + rule.sinkhorn_epsilon;
            row.iter_mut().for_each(|x| *x = *x / sum + floor);
        }
        let mut sums = [0.0; MAX_STREAMS];
        for row in matrix.chunks_exact(n) {
            sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
        }
        for row in matrix.chunks_exact_mut(n) {
            row.iter_mut().zip(sums).for_each(|(x, sum)| *x /= sum + rule.sinkhorn_epsilon);
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct ExpertChoice {
    pub expert: usize,
    pub weight: f32,
}

/// One row's top-k experts with their weights, best first. Ties go to the lower number. Overwrites
/// the router's `logits`.
pub fn route(
    logits: &mut [f32],
    bias: &[f32],
    routing: Routing,
) -> impl Iterator<Item = ExpertChoice> + use<> {
    if routing.is_softmax {
        let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        logits.iter_mut().for_each(|logit| *logit = (*logit - max).exp());
        let total: f32 = logits.iter().sum();
        logits.iter_mut().for_each(|score| *score /= total);
    } else {
        logits.iter_mut().for_each(|logit| *logit = sigmoid(*logit));
    }
    if let Some(groups) = routing.groups {
        rule_out_groups(logits, bias, groups);
    }
    let mut choices = [ExpertChoice::default(); MAX_CHOSEN_EXPERTS];
    for choice in &mut choices[..routing.chosen] {
        let merit = |expert: usize| logits[expert] + bias[expert];
        let best =
            (1..logits.len()).fold(0, |best, e| if merit(e) > merit(best) { e } else { best });
        *choice = ExpertChoice { expert: best, weight: logits[best] };
        logits[best] = f32::NEG_INFINITY;
    }
    let total = choices.iter().map(|choice| choice.weight).sum::<f32>() + 1e-20;
    let scale = if routing.normalize { routing.scale / total } else { routing.scale };
    choices
        .into_iter()
        .take(routing.chosen)
        .map(move |c| ExpertChoice { weight: c.weight * scale, ..c })
}

/// Sets the scores of all experts outside the best `kept` groups to minus infinity.
fn rule_out_groups(scores: &mut [f32], bias: &[f32], Groups { count, kept, counts_two }: Groups) {
    let (size, mut merits) = (scores.len() / count, [0.0; MAX_EXPERT_GROUPS]);
    for ((merit, scores), bias) in merits.iter_mut().zip(scores.chunks(size)).zip(bias.chunks(size))
    {
        let two_best = |(a, b): (f32, f32), x: f32| (a.max(x), b.max(a.min(x)));
        let (best, second) = (scores.iter().zip(bias).map(|(score, bias)| score + bias))
            .fold((f32::NEG_INFINITY, f32::NEG_INFINITY), two_best);
        *merit = if counts_two { best + second } else { best };
    }
    for (group, scores) in scores.chunks_mut(size).enumerate() {
        let beats = |&other: &usize| (merits[other], group) > (merits[group], other);
        if (0..count).filter(beats).count() >= kept {
            scores.fill(f32::NEG_INFINITY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_judged_by_its_best_expert_or_by_its_two_best() {
        let choose = |counts_two| {
            let groups = Some(Groups { count: 2, kept: 1, counts_two });
            let routing =
                Routing { chosen: 2, is_softmax: true, groups, normalize: false, scale: 16.0 };
            let mut logits = [0.4f32, 0.05, 0.25, 0.3].map(f32::ln);
            Vec::from_iter(
                route(&mut logits, &[-1.0; 4], routing)
                    .map(|c| (c.expert, (c.weight * 10.0).round())),
            )
        };
        assert_eq!(choose(false), [(0, 64.0), (1, 8.0)]);
        assert_eq!(choose(true), [(3, 48.0), (2, 40.0)]);
    }
}
