//! Loads a model onto its devices: first the weights, and then the KV cache.

use anyhow::{Result, ensure};

use super::{
    any_device::{AnyDevice, LayerSource, LoadedStage},
    config::ModelConfig,
    decoder::Decoder,
    kv_cache::KvCacheSize,
    layers::layer::check_limits,
    loader::Loader,
    mtp::{MtpHead, MtpWeights},
    stage::Stage,
    trunk::{Layers, LmHead, token_matrices},
    unread::check_tensors,
};
use crate::{
    backend::Backend,
    weights::{Checkpoint, Embedding},
};

/// Which device runs which layers.
pub struct Placement<B> {
    /// A device for each stage but the last, with how many layers it takes.
    pub earlier: Vec<(Box<dyn AnyDevice>, usize)>,
    /// Takes the remaining layers, the LM head and the MTP heads.
    pub last: B,
    /// The layers below this one keep their routed experts in host memory.
    pub host_expert_layers: usize,
}

impl<B> Placement<B> {
    /// The whole model as one stage.
    pub fn on(backend: B) -> Self {
        Self { earlier: Vec::new(), last: backend, host_expert_layers: 0 }
    }

    /// Adds a stage with so many `layers`, just before the last.
    pub fn with_stage(mut self, backend: impl Backend, layers: usize) -> Self {
        self.earlier.push((Box::new(backend), layers));
        self
    }
}

/// A model on its devices, with no KV cache yet.
pub struct Weights<B: Backend> {
    config: ModelConfig,
    host_expert_layers: usize,
    embedding: Embedding,
    earlier: Vec<Box<dyn LoadedStage>>,
    last: (B, Layers<B>),
    lm_head: LmHead<B>,
    mtp_heads: Vec<MtpWeights<B>>,
    draft_embedding: Option<B::Embedding>,
}

impl<B: Backend> Weights<B> {
    pub fn load(
        placement: Placement<B>,
        config: &ModelConfig,
        checkpoint: &Checkpoint,
        after_layer: impl Fn(),
    ) -> Result<Self> {
        check_tensors(config, checkpoint)?;
        config.layers.iter().try_for_each(check_limits::<B>)?;
        let host_expert_layers = placement.host_expert_layers;
        let source =
            LayerSource { checkpoint, config, host_expert_layers, after_layer: &after_layer };
        let (mut earlier, mut first, layers) = (Vec::new(), 0, config.layers.len());
        for (backend, count) in placement.earlier {
            ensure!(count > 0 && first + count < layers, "each stage needs at least one layer");
            earlier.push(backend.load(source, first..first + count)?);
            first += count;
        }
        let top = source.loader(&placement.last);
        let [embedding, _] = token_matrices(&top)?;
        let (last, lm_head) =
            (Layers::load(&top, first..layers, &after_layer)?, LmHead::load(&top)?);
        Ok(Self {
            config: config.clone(),
            embedding: Embedding::new(embedding)?,
            host_expert_layers,
            earlier,
            last: (placement.last, last),
            lm_head,
            mtp_heads: Vec::new(),
            draft_embedding: None,
        })
    }

    /// Adds the MTP heads of `source`, which may be the same checkpoint as `trunk`.
    pub fn load_mtp(&mut self, source: &Checkpoint, trunk: &Checkpoint) -> Result<()> {
        let Self { ref config, host_expert_layers, last: (ref backend, _), .. } = *self;
        ensure!(
            config.has_mtp(source),
            "there is no MTP head for a model of {} layers",
            config.layers.len()
        );
        config.mtp_heads.iter().try_for_each(check_limits::<B>)?;
        ensure!(
            config.is_mtp_chained || config.mtp_heads.iter().all(|head| head.attention.is_plain()),
            "a single MTP head with a window, an indexer or convolutions is not supported"
        );
        let [source, trunk] = [source, trunk].map(|checkpoint| Loader {
            host_expert_layers,
            ..Loader::new(backend, checkpoint, config)
        });
        let load = |head| MtpWeights::load(&source, &trunk, head);
        self.mtp_heads = (0..config.mtp_heads.len()).map(load).collect::<Result<_>>()?;
        if !self.mtp_heads.iter().all(MtpWeights::has_own_embedding) {
            let [embedding, _] = token_matrices(&trunk)?;
            self.draft_embedding = Some(backend.load_embedding(embedding)?);
        }
        Ok(())
    }

    pub fn with_kv_cache(self, size: KvCacheSize) -> Result<Decoder<B>> {
        let Self { config, embedding, earlier, last, lm_head, mtp_heads, draft_embedding, .. } =
            self;
        let earlier = earlier.into_iter().map(|stage| stage.with_kv_cache(&config, size));
        let earlier_stages = earlier.collect::<Result<_>>()?;
        let mut last_stage = Stage::new(last.0, last.1, &config, size)?;
        let head = |weights| MtpHead::new(weights, &mut last_stage.workspace, size);
        let mtp_heads = mtp_heads.into_iter().map(head).collect::<Result<_>>()?;
        let mut decoder = Decoder {
            config,
            embedding,
            earlier_stages,
            last_stage,
            lm_head,
            mtp_heads,
            draft_embedding,
        };
        decoder.synchronize().map(|()| decoder)
    }
}
