//! Passes over a row of logits, written so that the compiler vectorises them even for SSE2.
//!
//! The order of every sum is spelled out, so no result depends on the instruction set.

/// Four SSE2 vectors, so that no addition waits for the one before it.
const LANES: usize = 16;
/// A sum is taken in f32 within a run of this many values, and in f64 across runs.
pub const RUN: usize = 256;

/// One instruction, unlike `f32::max`. It ignores a NaN in `b`.
fn higher(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// `combine` with `neutral` must change nothing.
fn fold(values: &[f32], neutral: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [neutral; LANES];
    let (vectors, rest) = values.as_chunks::<LANES>();
    for vector in vectors {
        lanes.iter_mut().zip(vector).for_each(|(lane, &x)| *lane = combine(*lane, x));
    }
    let quarter = |lanes: &[f32]| combine(combine(lanes[0], lanes[1]), combine(lanes[2], lanes[3]));
    lanes.chunks(4).map(quarter).chain(rest.iter().copied()).fold(neutral, &combine)
}

pub fn max(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, higher)
}

pub fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    sum_of_runs(values.chunks(RUN), term)
}

/// No run may be longer than `RUN`.
pub fn sum_of_runs<'a>(runs: impl Iterator<Item = &'a [f32]>, term: impl Fn(f32) -> f32) -> f64 {
    // The terms get a loop of their own, since the compiler vectorises a combined one badly.
    let mut terms = [0.0; RUN];
    let sum_of = |run: &[f32]| {
        terms.iter_mut().zip(run).for_each(|(out, &x)| *out = term(x));
        f64::from(fold(&terms[..run.len()], 0.0, |a, b| a + b))
    };
    runs.map(sum_of).sum()
}

pub fn count(values: &[f32], is_counted: impl Fn(f32) -> bool) -> usize {
    values.iter().map(|&x| u32::from(is_counted(x))).sum::<u32>() as usize
}

/// Calls `visit` with the index of each wanted value, in order. It is fastest if few are wanted.
pub fn for_each_index(
    values: &[f32],
    is_wanted: impl Fn(f32) -> bool,
    mut visit: impl FnMut(usize),
) {
    // The product has the low bit of each of the eight bytes in its top byte.
    let pack = |flags: [u8; 8]| u64::from_le_bytes(flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    let (blocks, rest) = values.as_chunks::<64>();
    for (block, first) in blocks.iter().zip((0..).step_by(64)) {
        let flags = block.map(|x| u8::from(is_wanted(x)));
        let eights = flags.as_chunks().0.iter().enumerate();
        let mut wanted = eights.fold(0, |bits, (i, &eight)| bits | pack(eight) << (8 * i));
        while wanted != 0 {
            visit(first + wanted.trailing_zeros() as usize);
            wanted &= wanted - 1;
        }
    }
    (values.len() - rest.len()..values.len()).filter(|&i| is_wanted(values[i])).for_each(visit);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pass_equals_a_plain_loop() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in (0..140).chain([255, 256, 257, 1000]) {
            // Sums of small integers are exact in any order.
            let values = Vec::from_iter((0..len).map(|_| f32::from(rng.i8(..))));
            let line = f32::from(rng.i8(..));
            assert_eq!(max(&values), values.iter().copied().fold(f32::NEG_INFINITY, f32::max));
            assert_eq!(
                sum(&values, |x| x * x),
                values.iter().map(|&x| f64::from(x * x)).sum::<f64>()
            );
            let mut found = Vec::new();
            for_each_index(&values, |x| x > line, |index| found.push(index));
            assert_eq!(found, Vec::from_iter((0..len).filter(|&index| values[index] > line)));
            assert_eq!(count(&values, |x| x > line), found.len());
        }
    }
}
