//! What a model's files say about turning its hidden states into embeddings.

use anyhow::{Result, bail};

use crate::pooling::Pooling;

/// `None` where the files say nothing.
#[derive(Clone, Copy, Default)]
pub struct SentenceSettings {
    pub pooling: Option<Pooling>,
    pub is_normalized: Option<bool>,
    /// Whether text is put in lower case before the tokenizer sees it.
    pub lowercases: bool,
}

impl SentenceSettings {
    /// From a GGUF's `pooling_type`.
    pub(super) fn of_code(code: Option<i64>) -> Result<Self> {
        let pooling = match code {
            None | Some(..=0) => None,
            Some(1) => Some(Pooling::Mean),
            Some(2) => Some(Pooling::Cls),
            Some(3) => Some(Pooling::Last),
            Some(4) => Some(Pooling::Rank),
            Some(other) => bail!("pooling_type {other} is not supported"),
        };
        Ok(Self { pooling, ..Self::default() })
    }
}
