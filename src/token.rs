//! Token ids, and the shortlist of a row's highest logits that a back end hands to the sampler.

/// An index into the model's vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TokenId(pub u32);

impl TokenId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// An encoder's input, which may be a pair of texts.
#[derive(Clone)]
pub struct TypedTokens {
    pub tokens: Vec<TokenId>,
    /// The tokens from this position on have the second token type.
    pub second_text: usize,
}

impl From<Vec<TokenId>> for TypedTokens {
    fn from(tokens: Vec<TokenId>) -> Self {
        Self { second_text: tokens.len(), tokens }
    }
}

/// Every logit of a row that lies above `floor`: at least one, and usually about a hundred. Most
/// sampler chains need no more than these, and so need not scan the whole vocabulary.
#[derive(Debug)]
pub struct Shortlist {
    /// Sorted by token id.
    pub entries: Vec<(TokenId, f32)>,
    pub floor: f32,
    /// Only if it was requested, and the back end finds it worth computing.
    pub tail: Option<Tail>,
}

/// Asks for a [`Tail`], and says what the sampler will have done to the logits before it needs that.
#[cfg_attr(not(any(feature = "cuda", test)), expect(dead_code, reason = "only a GPU reads it"))]
pub struct TailRequest {
    /// The tokens that get the repeat penalty. They may be listed twice.
    pub penalized: Vec<TokenId>,
    /// What it multiplies their logit by: if that is at most 0, and if it is more.
    pub factors: [f32; 2],
    /// One over the temperature.
    pub scale: f32,
}

/// Sums over the logits that a shortlist leaves out. For each, `d` is the logit after any penalty, less
/// the floor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tail {
    pub count: usize,
    /// Of `e^(d * scale)`.
    pub weight: f64,
    /// Of `d`.
    pub sum: f64,
    /// Of `d²`.
    pub squares: f64,
}

impl Shortlist {
    pub const RUNS: usize = 1024;

    /// `None` if there are no entries.
    pub fn new(mut entries: Vec<(TokenId, f32)>, floor: f32) -> Option<Self> {
        entries.sort_unstable_by_key(|&(token, _)| token);
        (!entries.is_empty()).then_some(Self { entries, floor, tail: None })
    }

    /// Splits the row into up to `RUNS` runs and finds the maximum of each. The 101st largest maximum
    /// becomes the floor, so only the runs that peak above it are read a second time.
    pub fn of(logits: &[f32]) -> Option<Self> {
        let mut peaks = [0.0; Self::RUNS];
        Self::find_peaks(logits, 0, &mut peaks);
        Self::of_peaks(logits, &peaks)
    }

    /// The first half of `of`, which threads can share: the maxima of the runs from `first` on.
    pub fn find_peaks(logits: &[f32], first: usize, peaks: &mut [f32]) {
        let higher = |a: f32, b: f32| if b > a { b } else { a };
        for (peak, run) in
            peaks.iter_mut().zip(logits.chunks(logits.len().div_ceil(Self::RUNS)).skip(first))
        {
            let mut lanes = [f32::NEG_INFINITY; 8];
            let (vectors, rest) = run.as_chunks::<8>();
            for vector in vectors {
                lanes.iter_mut().zip(vector).for_each(|(lane, &x)| *lane = higher(*lane, x));
            }
            *peak = lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, higher);
        }
    }

    /// The second half of `of`.
    pub fn of_peaks(logits: &[f32], peaks: &[f32]) -> Option<Self> {
        const PEAKS_KEPT: usize = 100;
        let run_len = logits.len().div_ceil(Self::RUNS);
        let peaks = &peaks[..logits.len().div_ceil(run_len)];
        let kept = PEAKS_KEPT.min(peaks.len() - 1);
        let floor = *peaks.to_vec().select_nth_unstable_by(kept, |a, b| b.total_cmp(a)).1;
        let runs = logits.chunks(run_len).zip((0..).step_by(run_len)).zip(peaks);
        let entries = (runs.filter(|&(_, &peak)| peak > floor))
            .flat_map(|((run, first), _)| (first..).map(TokenId).zip(run.iter().copied()))
            .filter(|&(_, logit)| logit > floor);
        Self::new(entries.collect(), floor)
    }
}

/// The argmax. A tie goes to the lowest id.
pub fn best_token(logits: &[f32]) -> TokenId {
    let higher =
        |best: (TokenId, f32), entry: (TokenId, f32)| if entry.1 > best.1 { entry } else { best };
    let none = (TokenId(0), f32::NEG_INFINITY);
    match Shortlist::of(logits) {
        Some(shortlist) => shortlist.entries.into_iter().fold(none, higher).0,
        None => (0..).map(TokenId).zip(logits.iter().copied()).fold(none, higher).0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortlist_has_every_logit_above_its_floor() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in [2, 99, 768, 5000, 131_072] {
            let logits = Vec::from_iter((0..len).map(|_| rng.u16(..20_000).into()));
            let Shortlist { entries, floor, .. } = Shortlist::of(&logits).unwrap();
            let all = (0..).map(TokenId).zip(logits);
            assert_eq!(entries, Vec::from_iter(all.filter(|&(_, logit)| logit > floor)));
            assert!((80.min(len - 1)..150).contains(&entries.len()), "{len}");
        }
        assert!(Shortlist::of(&[f32::NAN; 9]).is_none() && Shortlist::of(&[1.0; 9]).is_none());
    }
}
