//! RoPE's frequencies, and the schemes that stretch them over a longer context.

use std::{f64::consts::TAU, sync::Arc};

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::setting::{Width, size};
use crate::{
    backend::Pairing,
    weights::{Checkpoint, RopeOverrides},
};

/// Where a GGUF keeps Llama 3's scaling: a divisor for each frequency.
pub const DIVISORS: &str = "rope_freqs.weight";

pub struct RopeSpec {
    pub frequencies: Vec<f32>,
    pub pairing: Pairing,
    /// Scales the sines and cosines.
    pub magnitude: f32,
    /// Scales the scores of latent attention.
    pub score_gain: f32,
    /// The context length that the scaling reaches.
    pub context: usize,
}

#[derive(Deserialize)]
struct Settings {
    max_position_embeddings: Width,
    original_max_position_embeddings: Option<f64>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Scaling>,
    /// Transformers 5's name for both of the above.
    rope_parameters: Option<Scaling>,
}

#[derive(Default, Deserialize, PartialEq)]
struct Scaling {
    r#type: Option<String>,
    rope_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    /// The last three come only from a GGUF. The first two of them mean what `extrapolation` and
    /// `magnitude` mean in [`RopeOverrides`].
    yarn_ext_factor: Option<f64>,
    magnitude_factor: Option<f64>,
    /// llama.cpp scales latent attention's scores by the magnitude as well, and Transformers does not.
    magnifies_scores: Option<bool>,
}

impl RopeSpec {
    /// Linear scaling, YaRN and Llama 3's scaling all blend each frequency with itself divided by a factor.
    /// They differ in the blend. High frequencies tell neighbours apart, so YaRN and Llama 3 leave them
    /// alone, and divide only the low ones in full.
    pub fn of(checkpoint: &Checkpoint, width: usize, pairing: Pairing) -> Result<Arc<Self>> {
        let (settings, user): (Settings, RopeOverrides) = (checkpoint.config()?, checkpoint.rope);
        let own = settings.rope_scaling.filter(|scaling| *scaling != Scaling::default());
        let own = own.or(settings.rope_parameters).unwrap_or_default();
        let trained = size(settings.max_position_embeddings) as f64;
        let own_original = (settings.original_max_position_embeddings)
            .or(own.original_max_position_embeddings)
            .filter(|&positions| positions > 0.0)
            .unwrap_or(trained);
        let theta = user.theta.or(own.rope_theta).or(settings.rope_theta).unwrap_or(10_000.0);
        ensure!(theta > 1.0, "a rope_theta of {theta} is not supported");
        ensure!(own.factor.is_none_or(|factor| factor > 0.0), "RoPE's factor must be above 0");
        let pairs = 0..width / 2;
        let mut frequencies =
            Vec::from_iter(pairs.map(|pair| theta.powf(-2.0 * pair as f64 / width as f64)));

        let (own_kind, own_factor) = match own.rope_type.as_deref().or(own.r#type.as_deref()) {
            // Dynamic scaling begins only past the trained context, which no request can pass.
            None | Some("default" | "dynamic") => ("linear", 1.0),
            // A GGUF has Llama 3's scaling baked into `DIVISORS`, with the user's scaling applied on
            // top. A folder must give the same result, so its scaling is applied here, before the
            // user's.
            Some("llama3") => {
                let (few, many) =
                    (own.low_freq_factor.unwrap_or(1.0), own.high_freq_factor.unwrap_or(4.0));
                for frequency in &mut frequencies {
                    let degree = (many - own_original * *frequency / TAU) / (many - few);
                    stretch(frequency, own.factor.unwrap_or(1.0), degree.clamp(0.0, 1.0));
                }
                ("linear", 1.0)
            }
            Some(kind @ ("none" | "linear")) => (kind, own.factor.unwrap_or(1.0)),
            Some("yarn") => ("yarn", own.factor.unwrap_or(trained / own_original)),
            Some(other) => bail!("RoPE scaling of type {other:?} is not supported"),
        };
        let kind = user.kind.unwrap_or(own_kind);
        let factor = if kind == "none" { 1.0 } else { user.factor.unwrap_or(own_factor) };
        let is_llama3 =
            [&own.rope_type, &own.r#type].iter().any(|kind| kind.as_deref() == Some("llama3"));
        let original =
            user.original_context.unwrap_or(if is_llama3 { trained } else { own_original });
        let extrapolation =
            user.extrapolation.or(own.yarn_ext_factor.filter(|&share| share >= 0.0));
        let extrapolation = extrapolation.unwrap_or(f64::from(kind == "yarn"));

        let given = |number: Option<f64>| number.filter(|&number| number != 0.0);
        let pair_that_turns =
            |turns: f64| width as f64 / 2.0 * (original / (TAU * turns)).log(theta);
        let mut low = pair_that_turns(user.beta_fast.or(given(own.beta_fast)).unwrap_or(32.0));
        let mut high = pair_that_turns(user.beta_slow.or(given(own.beta_slow)).unwrap_or(1.0));
        if own.truncate != Some(false) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(width as f64 - 1.0));
        let span = if high == low { 1e-3 } else { high - low };
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let kept = 1.0 - ((pair as f64 - low) / span).clamp(0.0, 1.0);
            stretch(frequency, factor, 1.0 - extrapolation * kept);
        }

        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let usual = match given(own.mscale).zip(given(own.mscale_all_dim)) {
            Some((rotated, all)) if extrapolation != 0.0 => gain(rotated) / gain(all),
            _ => gain(1.0),
        };
        let multiplier = own.magnitude_factor.unwrap_or(1.0) * user.magnitude.unwrap_or(1.0);
        let magnitude =
            if extrapolation == 0.0 { 1.0 } else { own.attention_factor.unwrap_or(usual) };
        let on_scores = gain(own.mscale_all_dim.unwrap_or(0.0))
            * if own.magnifies_scores == Some(true) { usual * multiplier } else { 1.0 };

        let context = match kind {
            "none" => trained,
            _ if factor == own_factor => trained,
            "yarn" => original * factor,
            _ => trained.max(original * factor),
        };
        let mut spec = Self {
            frequencies: frequencies.into_iter().map(|frequency| frequency as f32).collect(),
            pairing,
            magnitude: (magnitude * multiplier) as f32,
            score_gain: (on_scores * on_scores) as f32,
            context: context.round().clamp(1.0, u32::MAX.into()) as usize,
        };
        ensure!(
            spec.frequencies
                .iter()
                .chain([&spec.magnitude, &spec.score_gain])
                .all(|x| x.is_finite()),
            "RoPE's settings are out of range"
        );
        if checkpoint.has(DIVISORS) {
            let divisors = checkpoint.vector(DIVISORS, width / 2)?;
            spec.frequencies.iter_mut().zip(divisors).for_each(|(frequency, by)| *frequency /= by);
        }
        Ok(Arc::new(spec))
    }
}

/// `degree` is 0 to leave the frequency alone, and 1 to divide it by `factor`.
fn stretch(frequency: &mut f64, factor: f64, degree: f64) {
    *frequency *= 1.0 - degree * (1.0 - 1.0 / factor);
}
