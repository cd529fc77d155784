//! Whether a model embeds or reranks, and how. The flags beat the model's own files.

use anyhow::{Result, ensure};

use super::flags::Flags;
use crate::{
    api::{EmbeddingRules, Task},
    model::{EncoderConfig, open_checkpoint},
    pooling::{EUCLIDEAN, Pooling, UNNORMALIZED},
    weights::Checkpoint,
};

/// `None` if the model only generates. The defaults for files that say nothing are sentence-transformers'.
pub fn pooling(
    flags: &Flags,
    checkpoint: &Checkpoint,
    encoder: Option<&EncoderConfig>,
) -> Result<Option<Pooling>> {
    let given = flags.reranking.then_some(Pooling::Rank).or(flags.pooling);
    let pooling = match (given, encoder) {
        (Some(given), _) => Some(given),
        (None, Some(config)) if config.has_classifier => Some(Pooling::Rank),
        (None, Some(_)) => checkpoint.sentences()?.pooling.or(Some(Pooling::Mean)),
        (None, None) if flags.embeddings => checkpoint.sentences()?.pooling.or(Some(Pooling::Last)),
        // Pooling that is not supported must not keep a decoder from generating.
        (None, None) => checkpoint.sentences().ok().and_then(|files| files.pooling),
    };
    ensure!(
        encoder.is_some() || pooling != Some(Pooling::Rank),
        "reranking needs a BERT cross-encoder; with a decoder it is not supported"
    );
    Ok(pooling)
}

pub fn rules(
    flags: &Flags,
    checkpoint: &Checkpoint,
    pooling: Pooling,
    [width, context]: [usize; 2],
) -> Result<EmbeddingRules> {
    let files = checkpoint.sentences()?;
    let norm = if files.is_normalized == Some(false) { UNNORMALIZED } else { EUCLIDEAN };
    Ok(EmbeddingRules {
        pooling,
        width,
        context,
        norm: flags.embd_normalize.unwrap_or(norm),
        lowercases: files.lowercases,
    })
}

/// What a model that is not loaded yet is for, as far as its flags and a local file tell.
pub fn task_of(flags: &Flags) -> Task {
    let by_files = || {
        let checkpoint = open_checkpoint(flags.model.as_ref()?, &[]).ok()?;
        let encoder = EncoderConfig::of(&checkpoint).ok()?;
        let is_for_embeddings = encoder.is_some() || checkpoint.sentences().ok()?.pooling.is_some();
        let pooling = pooling(flags, &checkpoint, encoder.as_ref()).ok()?;
        Some(pooling.filter(|_| is_for_embeddings))
    };
    let by_flags = flags
        .reranking
        .then_some(Pooling::Rank)
        .or(flags.pooling)
        .or(flags.embeddings.then_some(Pooling::Mean));
    Task::of(by_files().unwrap_or(by_flags))
}
