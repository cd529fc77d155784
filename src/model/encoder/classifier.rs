//! A reranker's head, from the first token's hidden state to a score. It is small, and runs on the host.

use anyhow::{Context, Result, ensure};

use super::config::EncoderConfig;
use crate::weights::Checkpoint;

pub struct Classifier {
    /// `[hidden, hidden]`
    pooler: Vec<f32>,
    pooler_bias: Vec<f32>,
    weights: Vec<f32>,
    bias: f32,
    has_sigmoid: bool,
}

impl Classifier {
    pub fn load(checkpoint: &Checkpoint, config: &EncoderConfig) -> Result<Self> {
        let hidden = config.hidden;
        ensure!(config.has_classifier, "this model is no reranker: it has no classifier tensor");
        let pooler = checkpoint.matrix("cls.weight", [hidden, hidden]).context(
            "the scores need the model's pooler, which llama.cpp's converter leaves out of a GGUF; \
             use the Hugging Face folder",
        )?;
        let weights = checkpoint.vector("cls.output.weight", hidden);
        Ok(Self {
            pooler: pooler.to_f32(),
            pooler_bias: checkpoint.vector("cls.bias", hidden)?,
            weights: weights.context("a reranker must have one label")?,
            bias: checkpoint.vector("cls.output.bias", 1)?[0],
            has_sigmoid: config.has_sigmoid,
        })
    }

    pub fn score(&self, state: &[f32]) -> f32 {
        let dot = |row: &[f32]| row.iter().zip(state).map(|(w, x)| w * x).sum::<f32>();
        let rows = self.pooler.chunks_exact(state.len()).zip(&self.pooler_bias);
        let pooled = rows.map(|(row, bias)| (dot(row) + bias).tanh());
        let logit = pooled.zip(&self.weights).map(|(x, w)| w * x).sum::<f32>() + self.bias;
        if self.has_sigmoid { 1.0 / (1.0 + (-logit).exp()) } else { logit }
    }
}
