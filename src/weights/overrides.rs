//! What the user sets in place of a model's own settings.

use serde_json::Value;

/// A key of a GGUF or of a folder's JSON files, and its new value.
pub type KeyOverride = (String, Value);

/// llama-server's RoPE flags. Each is `None` where the model decides.
#[derive(Clone, Copy, Debug, Default)]
pub struct RopeOverrides {
    /// `none`, `linear` or `yarn`.
    pub kind: Option<&'static str>,
    pub factor: Option<f64>,
    pub theta: Option<f64>,
    pub original_context: Option<f64>,
    /// YaRN's `ext_factor`: how far the high frequencies are left unscaled. It is 0 in linear scaling.
    pub extrapolation: Option<f64>,
    /// Multiplies the sines and cosines.
    pub magnitude: Option<f64>,
    pub beta_fast: Option<f64>,
    pub beta_slow: Option<f64>,
}
