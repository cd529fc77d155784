//! The chain's settings, with llama-server's defaults. `docs/api.md` describes each.

use std::sync::Arc;

use super::{breakers::Breakers, logprobs::Report};
use crate::token::TokenId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Penalties,
    Dry,
    TopNSigma,
    TopK,
    Typical,
    TopP,
    MinP,
    Xtc,
    Temperature,
    AdaptiveP,
    Infill,
}

/// Each stage's letter in llama.cpp's `--sampler-seq`, and its names in `--samplers`, the usual
/// name first. The order is that of [`Stage`].
const SPELLINGS: [(Stage, char, &[&str]); 11] = [
    (Stage::Penalties, 'e', &["penalties"]),
    (Stage::Dry, 'd', &["dry"]),
    (Stage::TopNSigma, 's', &["top_n_sigma", "topnsigma"]),
    (Stage::TopK, 'k', &["top_k", "topk"]),
    (Stage::Typical, 'y', &["typ_p", "typp", "typ", "typical", "typical_p"]),
    (Stage::TopP, 'p', &["top_p", "topp", "nucleus"]),
    (Stage::MinP, 'm', &["min_p", "minp"]),
    (Stage::Xtc, 'x', &["xtc"]),
    (Stage::Temperature, 't', &["temperature", "temp"]),
    (Stage::AdaptiveP, 'a', &["adaptive_p", "adaptivep"]),
    (Stage::Infill, 'i', &["infill"]),
];

impl Stage {
    pub fn from_letter(letter: char) -> Option<Self> {
        SPELLINGS.iter().find(|spelling| spelling.1 == letter).map(|spelling| spelling.0)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let name = name.trim().to_lowercase().replace('-', "_");
        SPELLINGS.iter().find(|spelling| spelling.2.contains(&&*name)).map(|spelling| spelling.0)
    }

    pub fn all_names() -> String {
        SPELLINGS.map(|spelling| spelling.0.name()).join(", ")
    }

    pub fn name(self) -> &'static str {
        SPELLINGS[self as usize].2[0]
    }
}

/// The texts of a vocabulary's tokens.
pub trait Spelling: Send + Sync {
    fn bytes(&self, token: TokenId) -> &[u8];
}

#[derive(Clone)]
pub struct SamplerSettings {
    pub stages: Vec<Stage>,
    pub logit_bias: Vec<(TokenId, f32)>,
    /// The tokens that end a generation. They are banned until `min_tokens` have been emitted.
    pub end_tokens: Vec<TokenId>,
    pub min_tokens: usize,
    pub report: Option<Report>,
    /// Only the stage for infill reads it, and is off without it.
    pub spelling: Option<Arc<dyn Spelling>>,

    pub temperature: f32,
    pub dynatemp_range: f32,
    pub dynatemp_exponent: f32,
    pub top_n_sigma: f32,
    /// 0 turns top-k off.
    pub top_k: usize,
    pub typical_p: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub min_keep: usize,
    pub xtc_probability: f32,
    pub xtc_threshold: f32,

    pub repeat_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub repeat_last_n: usize,
    /// As at OpenAI, the frequency and presence penalties count the whole output and none of the
    /// prompt. Otherwise they share the repeat penalty's window, as in llama.cpp.
    pub counts_output_only: bool,
    pub dry_multiplier: f32,
    pub dry_base: f32,
    pub dry_allowed_length: usize,
    pub dry_penalty_last_n: usize,
    pub dry_breakers: Breakers,

    pub mirostat: u8,
    pub mirostat_tau: f32,
    pub mirostat_eta: f32,
    pub adaptive_target: f32,
    pub adaptive_decay: f32,
}

impl SamplerSettings {
    /// The stages that these settings do not turn off. Mirostat replaces all of them.
    pub(super) fn active_stages(&self) -> impl Iterator<Item = Stage> {
        self.stages.iter().copied().filter(|stage| match stage {
            _ if self.mirostat != 0 => false,
            Stage::Penalties => {
                (self.repeat_penalty, self.frequency_penalty, self.presence_penalty)
                    != (1.0, 0.0, 0.0)
            }
            Stage::Dry => self.dry_multiplier != 0.0,
            Stage::TopNSigma => self.top_n_sigma > 0.0,
            Stage::TopK => self.top_k > 0,
            Stage::Typical => self.typical_p < 1.0,
            Stage::TopP => self.top_p < 1.0,
            Stage::MinP => self.min_p > 0.0,
            Stage::Xtc => self.xtc_probability > 0.0 && self.xtc_threshold <= 0.5,
            Stage::Temperature => true,
            Stage::AdaptiveP => false,
            Stage::Infill => self.spelling.is_some(),
        })
    }
}

impl Default for SamplerSettings {
    fn default() -> Self {
        Self {
            stages: "edskypmxt".chars().filter_map(Stage::from_letter).collect(),
            logit_bias: Vec::new(),
            end_tokens: Vec::new(),
            min_tokens: 0,
            report: None,
            spelling: None,
            temperature: 0.8,
            dynatemp_range: 0.0,
            dynatemp_exponent: 1.0,
            top_n_sigma: -1.0,
            top_k: 40,
            typical_p: 1.0,
            top_p: 0.95,
            min_p: 0.05,
            min_keep: 0,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            repeat_last_n: 64,
            counts_output_only: false,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_penalty_last_n: 64,
            dry_breakers: Breakers::default(),
            mirostat: 0,
            mirostat_tau: 5.0,
            mirostat_eta: 0.1,
            adaptive_target: -1.0,
            adaptive_decay: 0.9,
        }
    }
}
