//! RoPE's frequencies, and the schemes that stretch them over a longer context.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use crate::backend::Pairing;

#[derive(Clone)]
pub struct RopeShape {
    pub frequencies: Vec<f32>,
    pub pairing: Pairing,
    /// Scales the sines and cosines.
    pub magnitude: f32,
    /// Scales the scores of latent attention.
    pub score_gain: f32,
}

#[derive(Deserialize)]
pub struct RopeSettings {
    rope_theta: Option<f64>,
    rope_scaling: Option<Scaling>,
    /// Transformers 5's name for both of the above.
    rope_parameters: Option<Scaling>,
}

#[derive(Default, Deserialize)]
struct Scaling {
    r#type: Option<String>,
    rope_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
}

impl RopeSettings {
    /// Every scheme divides each frequency by `factor` to some degree between 0 and 1: fast pairs
    /// keep theirs, since they tell neighbours apart, and slow ones are stretched in full.
    pub fn shape(self, width: usize, pairing: Pairing) -> Result<RopeShape> {
        let scaling = self.rope_scaling.or(self.rope_parameters).unwrap_or_default();
        let theta = scaling.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        let factor = scaling.factor.unwrap_or(1.0);
        let original = scaling.original_max_position_embeddings;
        let original = original.context("RoPE scaling lacks the original context length");
        let frequency = |pair: usize| theta.powf(-2.0 * pair as f64 / width as f64);
        let stretched = |degree: &dyn Fn(usize) -> f64| RopeShape {
            frequencies: (0..width / 2)
                .map(|pair| {
                    (frequency(pair) * (1.0 - degree(pair).clamp(0.0, 1.0) * (1.0 - 1.0 / factor)))
                        as f32
                })
                .collect(),
            pairing,
            magnitude: 1.0,
            score_gain: 1.0,
        };
        Ok(match scaling.rope_type.or(scaling.r#type).as_deref() {
            None | Some("default" | "none") => stretched(&|_| 0.0),
            Some("linear") => stretched(&|_| 1.0),
            Some("llama3") => {
                let (original, few) = (original?, scaling.low_freq_factor.unwrap_or(1.0));
                let many = scaling.high_freq_factor.unwrap_or(4.0);
                stretched(&|pair| (many - original * frequency(pair) / TAU) / (many - few))
            }
            Some("yarn") => {
                let original = original?;
                let pair_that_turns =
                    |turns: f64| width as f64 / 2.0 * (original / (TAU * turns)).log(theta);
                let low = pair_that_turns(scaling.beta_fast.unwrap_or(32.0)).floor().max(0.0);
                let high = pair_that_turns(scaling.beta_slow.unwrap_or(1.0))
                    .ceil()
                    .min(width as f64 - 1.0);
                let gain = |weight: f64| (1.0 + 0.1 * weight * factor.max(1.0).ln()) as f32;
                let on_scores = gain(scaling.mscale_all_dim.unwrap_or(0.0));
                RopeShape {
                    magnitude: gain(scaling.mscale.unwrap_or(1.0)) / on_scores,
                    score_gain: on_scores * on_scores,
                    ..stretched(&|pair| (pair as f64 - low) / (high - low).max(1e-3))
                }
            }
            Some(other) => bail!("RoPE scaling of type {other:?} is not supported"),
        })
    }
}
