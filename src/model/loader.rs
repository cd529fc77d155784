//! Moves tensors from a checkpoint to a back end. A tensor is asked for by its *role*, which is its
//! GGUF name without `blk.N.` and `.weight`, and with the shape that it must have.

use anyhow::{Context, Result};

use super::config::ModelConfig;
use crate::{
    backend::{Backend, ExpertsPlace, Norm},
    weights::{Checkpoint, HostMatrix, LowRankChange},
};

pub struct Loader<'a, B> {
    pub backend: &'a B,
    pub checkpoint: &'a Checkpoint,
    pub config: &'a ModelConfig,
    /// `None` for the tensors outside all layers.
    pub layer: Option<usize>,
    /// The layers below this one keep their routed experts in host memory.
    pub host_expert_layers: usize,
}

impl<'a, B: Backend> Loader<'a, B> {
    /// For the tensors outside all layers.
    pub fn new(backend: &'a B, checkpoint: &'a Checkpoint, config: &'a ModelConfig) -> Self {
        Self { backend, checkpoint, config, layer: None, host_expert_layers: 0 }
    }

    pub fn in_layer(&self, layer: usize) -> Self {
        Self { layer: Some(layer), ..*self }
    }

    pub fn experts_place(&self) -> ExpertsPlace {
        match self.layer.filter(|&layer| layer < self.host_expert_layers) {
            None => ExpertsPlace::Device,
            Some(layer) if layer < self.config.layers.len() => ExpertsPlace::Streamed,
            // An MTP head has no bulk rows.
            Some(_) => ExpertsPlace::Host,
        }
    }

    fn full_name(&self, role: &str) -> String {
        let suffix = if role.ends_with(".bias") { "" } else { ".weight" };
        self.layer.map_or_else(
            || format!("{role}{suffix}"),
            |layer| format!("blk.{layer}.{role}{suffix}"),
        )
    }

    pub fn has(&self, role: &str) -> bool {
        self.checkpoint.has(&self.full_name(role))
    }

    pub fn host_matrix(&self, role: &str, shape: [usize; 2]) -> Result<HostMatrix> {
        self.checkpoint.matrix(&self.full_name(role), shape)
    }

    pub fn host_stack(&self, role: &str, shape: [usize; 3]) -> Result<Vec<HostMatrix>> {
        self.checkpoint.stack(&self.full_name(role), shape)
    }

    pub fn upload(&self, role: &str, stack: &[HostMatrix]) -> Result<B::Matrix> {
        let matrix = self.backend.load_matrix(&self.checkpoint.for_device(stack));
        matrix.with_context(|| format!("tensor {}", self.full_name(role)))
    }

    pub fn matrix(&self, role: &str, shape: [usize; 2]) -> Result<B::Matrix> {
        self.upload(role, &[self.host_matrix(role, shape)?])
    }

    /// What LoRA adapters add to a matrix.
    pub fn changes(&self, role: &str, shape: [usize; 2]) -> Result<Vec<LowRankChange>> {
        self.checkpoint.changes(&self.full_name(role), shape)
    }

    /// A router or a hyper-connection's projection, which is never quantised at load.
    pub fn gate(&self, role: &str, shape: [usize; 2]) -> Result<B::Matrix> {
        let gate = self.backend.load_gate(self.host_matrix(role, shape)?);
        gate.with_context(|| format!("tensor {}", self.full_name(role)))
    }

    pub fn host_vector(&self, role: &str, len: usize) -> Result<Vec<f32>> {
        self.checkpoint.vector(&self.full_name(role), len)
    }

    pub fn vector(&self, role: &str, len: usize) -> Result<B::Vector> {
        Ok(self.backend.load_vector(self.host_vector(role, len)?))
    }

    pub fn norm_over(&self, role: &str, len: usize, epsilon: f32) -> Result<Norm<B>> {
        Ok(Norm { weight: self.vector(role, len)?, epsilon })
    }

    /// A norm over the hidden width.
    pub fn norm(&self, role: &str) -> Result<Norm<B>> {
        self.norm_over(role, self.config.hidden, self.config.norm_epsilon)
    }
}
