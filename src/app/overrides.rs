//! The flags that take the place of a model's own settings, with llama-server's meanings.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::Value;

use crate::weights::{KeyOverride, RopeOverrides};

#[derive(Args)]
pub struct OverrideFlags {
    /// Replace settings of the model, as in xing4_0.context_length=int:524288. The types are int, float, bool and str
    #[arg(long, value_name = "KEY=TYPE:VALUE,...", value_parser = key_overrides)]
    override_kv: Vec<KeyOverrides>,
    /// LoRA adapters to apply: PEFT folders or GGUF files
    #[arg(long, env = "LLAMA_ARG_LORA", value_name = "PATH,...", value_delimiter = ',')]
    lora: Vec<PathBuf>,
    /// LoRA adapters, each with the factor by which to scale it
    #[arg(long, value_name = "PATH:SCALE,...", value_delimiter = ',', value_parser = scaled_path)]
    lora_scaled: Vec<(PathBuf, f32)>,
    /// The RoPE scaling method, for a longer context [default: the model's, or linear]
    #[arg(long, env = "LLAMA_ARG_ROPE_SCALING_TYPE", value_enum)]
    rope_scaling: Option<Scaling>,
    /// The RoPE scaling factor, which makes the context N times as long
    #[arg(long, env = "LLAMA_ARG_ROPE_SCALE", value_name = "N", value_parser = at_least_zero, overrides_with = "rope_freq_scale")]
    rope_scale: Option<f64>,
    /// The inverse of --rope-scale: 0.25 means --rope-scale 4
    #[arg(long, env = "LLAMA_ARG_ROPE_FREQ_SCALE", value_name = "N", value_parser = at_least_zero)]
    rope_freq_scale: Option<f64>,
    /// RoPE's base frequency; 0 for the model's
    #[arg(long, env = "LLAMA_ARG_ROPE_FREQ_BASE", value_name = "N", value_parser = at_least_zero)]
    rope_freq_base: Option<f64>,
    /// The context size before RoPE scaling; 0 for the model's
    #[arg(long, env = "LLAMA_ARG_YARN_ORIG_CTX", value_name = "N")]
    yarn_orig_ctx: Option<u32>,
    /// YaRN's extrapolation mix, from 1 (full YaRN) to 0 (linear scaling); -1 for the model's
    #[arg(long, env = "LLAMA_ARG_YARN_EXT_FACTOR", value_name = "N", value_parser = finite)]
    yarn_ext_factor: Option<f64>,
    /// Multiplies the magnitude of rotated queries and keys; -1 for the model's
    #[arg(long, env = "LLAMA_ARG_YARN_ATTN_FACTOR", value_name = "N", value_parser = finite)]
    yarn_attn_factor: Option<f64>,
    /// YaRN does not scale frequencies with more than N rotations over the original context; -1 for the model's
    #[arg(long, env = "LLAMA_ARG_YARN_BETA_FAST", value_name = "N", value_parser = finite)]
    yarn_beta_fast: Option<f64>,
    /// YaRN fully scales frequencies with fewer than N rotations over the original context; -1 for the model's
    #[arg(long, env = "LLAMA_ARG_YARN_BETA_SLOW", value_name = "N", value_parser = finite)]
    yarn_beta_slow: Option<f64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scaling {
    None,
    Linear,
    Yarn,
}

/// The overrides in one `--override-kv` argument.
#[derive(Clone)]
struct KeyOverrides(Vec<KeyOverride>);

fn scaled_path(text: &str) -> Result<(PathBuf, f32), &'static str> {
    let parse =
        |(path, scale): (&str, &str)| Some((path.into(), scale.trim().parse::<f32>().ok()?));
    let parsed = text.rsplit_once(':').and_then(parse);
    parsed.filter(|(_, scale)| scale.is_finite()).ok_or("expected PATH:SCALE, as in style.gguf:0.5")
}

impl OverrideFlags {
    pub fn keys(&self) -> Vec<KeyOverride> {
        self.override_kv.iter().flat_map(|argument| argument.0.clone()).collect()
    }

    /// Each LoRA adapter with its scale.
    pub fn adapters(&self) -> impl Iterator<Item = (&Path, f32)> {
        let scaled = self.lora_scaled.iter().map(|(path, scale)| (&**path, *scale));
        self.lora.iter().map(|path| (&**path, 1.0)).chain(scaled)
    }

    pub fn rope(&self) -> RopeOverrides {
        let above_zero = |number: Option<f64>| number.filter(|&number| number > 0.0);
        let not_negative = |number: Option<f64>| number.filter(|&number| number >= 0.0);
        RopeOverrides {
            kind: self.rope_scaling.map(|kind| match kind {
                Scaling::None => "none",
                Scaling::Linear => "linear",
                Scaling::Yarn => "yarn",
            }),
            factor: above_zero(self.rope_scale)
                .or(above_zero(self.rope_freq_scale).map(f64::recip)),
            theta: above_zero(self.rope_freq_base),
            original_context: above_zero(self.yarn_orig_ctx.map(f64::from)),
            extrapolation: not_negative(self.yarn_ext_factor),
            magnitude: not_negative(self.yarn_attn_factor),
            beta_fast: above_zero(self.yarn_beta_fast),
            beta_slow: above_zero(self.yarn_beta_slow),
        }
    }
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a number")
}

fn at_least_zero(text: &str) -> Result<f64, &'static str> {
    finite(text).ok().filter(|&number| number >= 0.0).ok_or("expected a number, not below 0")
}

/// Commas separate the items, except between double quotes.
fn key_overrides(argument: &str) -> Result<KeyOverrides, String> {
    let mut is_quoted = false;
    let items = argument.split(|c| {
        is_quoted ^= c == '"';
        c == ',' && !is_quoted
    });
    let unquoted = |item: &str| {
        let inside = item.strip_prefix('"').and_then(|item| item.strip_suffix('"'));
        inside.map_or(item.to_owned(), |inside| inside.replace("\"\"", "\""))
    };
    let read = |item| {
        key_override(&unquoted(item)).ok_or(format!(
            "{item:?} is not KEY=int:1, KEY=float:0.5, KEY=bool:true or KEY=str:text"
        ))
    };
    items.map(read).collect::<Result<_, _>>().map(KeyOverrides)
}

fn key_override(item: &str) -> Option<KeyOverride> {
    let (key, typed) = item.split_once('=').filter(|(key, _)| !key.is_empty())?;
    let value = match typed.split_once(':')? {
        ("int", text) => Value::from(text.parse::<i64>().ok()?),
        ("float", text) => finite(text).ok()?.into(),
        ("bool", text) => text.parse::<bool>().ok()?.into(),
        ("str", text) => text.into(),
        _ => return None,
    };
    Some((key.to_owned(), value))
}
