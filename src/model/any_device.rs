//! Loads a stage onto a device whose kind is hidden, so that one model can begin on the CPU and end on a GPU.

use std::ops::Range;

use anyhow::Result;

use super::{
    config::ModelConfig,
    kv_cache::KvCacheSize,
    loader::Loader,
    stage::{AnyStage, Stage},
    trunk::Layers,
};
use crate::{backend::Backend, weights::Checkpoint};

/// A back end that has yet to get its layers.
pub trait AnyDevice {
    fn load(
        self: Box<Self>,
        source: LayerSource,
        layers: Range<usize>,
    ) -> Result<Box<dyn LoadedStage>>;
}

/// What loading layers needs, besides a device.
#[derive(Clone, Copy)]
pub struct LayerSource<'a> {
    pub checkpoint: &'a Checkpoint,
    pub config: &'a ModelConfig,
    pub host_expert_layers: usize,
    pub after_layer: &'a dyn Fn(),
}

impl<'a> LayerSource<'a> {
    pub fn loader<B: Backend>(self, backend: &'a B) -> Loader<'a, B> {
        let host_expert_layers = self.host_expert_layers;
        Loader { host_expert_layers, ..Loader::new(backend, self.checkpoint, self.config) }
    }
}

impl<B: Backend> AnyDevice for B {
    fn load(
        self: Box<Self>,
        source: LayerSource,
        layers: Range<usize>,
    ) -> Result<Box<dyn LoadedStage>> {
        let layers = Layers::load(&source.loader(&*self), layers, source.after_layer)?;
        Ok(Box::new((*self, layers)))
    }
}

/// A back end with its layers, and no KV cache yet.
pub trait LoadedStage {
    fn with_kv_cache(
        self: Box<Self>,
        config: &ModelConfig,
        size: KvCacheSize,
    ) -> Result<Box<dyn AnyStage>>;
}

impl<B: Backend> LoadedStage for (B, Layers<B>) {
    fn with_kv_cache(
        self: Box<Self>,
        config: &ModelConfig,
        size: KvCacheSize,
    ) -> Result<Box<dyn AnyStage>> {
        Ok(Box::new(Stage::new(self.0, self.1, config, size)?))
    }
}
