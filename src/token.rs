//! Tokens, as every layer knows them.

/// An index into the model's vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TokenId(pub u32);

impl TokenId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// All the logits of a row that lie above a floor. There is at least one.
#[derive(Debug)]
pub struct Shortlist {
    /// In order of id.
    pub entries: Vec<(TokenId, f32)>,
    pub floor: f32,
}

impl Shortlist {
    #[cfg(any(test, feature = "cuda"))]
    pub fn new(mut entries: Vec<(TokenId, f32)>, floor: f32) -> Option<Self> {
        entries.sort_unstable_by_key(|&(token, _)| token);
        (!entries.is_empty()).then_some(Self { entries, floor })
    }

    /// The first of the largest.
    pub fn best(&self) -> TokenId {
        self.entries
            .iter()
            .fold(self.entries[0], |best, &entry| if entry.1 > best.1 { entry } else { best })
            .0
    }
}
