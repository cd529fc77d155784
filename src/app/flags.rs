//! The command line. Names, variables and meanings are llama-server's.

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use anyhow::{anyhow, bail, ensure};
use clap::{ArgAction, Parser, ValueEnum, builder::PossibleValue};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    byte_size,
    logs::LogFormat,
    overrides::OverrideFlags,
    placement_flags::PlacementFlags,
    switch::{switch, switch_or_auto},
};
use crate::{
    api::ReasoningFormat,
    pooling::Pooling,
    sampler_fields::{SamplerFields, unescape},
    token::TokenId,
};

/// `default` and `auto` leave it to the template.
const EFFORTS: [&str; 9] =
    ["default", "auto", "none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// An OpenAI-compatible inference server for Xing4.0, Qwen, Llama, Mistral, DeepSeek, GLM, BERT and their relatives.
#[derive(Parser)]
#[command(
    version,
    allow_negative_numbers = true,
    args_override_self = true,
    after_help = "`xingserve pull OWNER/REPO` downloads a model, and `xingserve list` shows those in the cache. `xingserve inspect MODEL` describes a model, and `xingserve bench -m MODEL` measures its speed."
)]
pub struct Flags {
    /// A TOML file whose keys are these flags' names. Flags, environment variables and later files override it
    #[arg(long, env = "XINGSERVE_CONFIG", value_name = "FILE")]
    config: Vec<PathBuf>,

    /// A GGUF file, a folder with one, or a Hugging Face model folder
    #[arg(short, long, env = "LLAMA_ARG_MODEL", help_heading = "Model")]
    pub model: Option<PathBuf>,
    /// (-hf) Download from Hugging Face
    #[arg(
        long,
        env = "LLAMA_ARG_HF_REPO",
        value_name = "OWNER/REPO[:QUANT]",
        help_heading = "Model"
    )]
    pub hf_repo: Option<String>,
    /// (-hff) The GGUF file to take from that repository
    #[arg(long, env = "LLAMA_ARG_HF_FILE", help_heading = "Model")]
    pub hf_file: Option<String>,
    /// (-hft) An access token, for private and gated repositories
    #[arg(long, env = "HF_TOKEN", hide_env_values = true, help_heading = "Model")]
    pub hf_token: Option<String>,
    /// Use the cached download, and do not contact Hugging Face
    #[arg(long, env = "HF_HUB_OFFLINE", value_parser = switch, help_heading = "Model")]
    pub offline: bool,
    /// Quantise 16-bit and FP8 weights to this type at load: less memory and faster, but less exact
    #[arg(
        long,
        env = "XINGSERVE_QUANTIZE",
        value_enum,
        ignore_case = true,
        help_heading = "Model"
    )]
    pub quantize: Option<Quantization>,
    /// The model name in replies; a comma-separated list adds aliases
    #[arg(
        short,
        long,
        alias = "served-model-name",
        env = "LLAMA_ARG_ALIAS",
        value_delimiter = ',',
        help_heading = "Model"
    )]
    pub alias: Vec<String>,

    /// Serve each GGUF file and model folder in this folder, under its name
    #[arg(long, env = "LLAMA_ARG_MODELS_DIR", value_name = "DIR", help_heading = "Several models")]
    pub models_dir: Option<PathBuf>,
    /// llama-server's INI file, with a section of settings for each model
    #[arg(
        long,
        env = "LLAMA_ARG_MODELS_PRESET",
        value_name = "FILE",
        help_heading = "Several models"
    )]
    pub models_preset: Option<PathBuf>,
    /// Most models that are loaded at once; 0 for no limit
    #[arg(
        long,
        env = "LLAMA_ARG_MODELS_MAX",
        default_value_t = 4,
        value_name = "N",
        help_heading = "Several models"
    )]
    pub models_max: u16,
    /// Load a model when a request names it, as is the default; --no-models-autoload leaves that to POST /models/load
    #[arg(long, env = "LLAMA_ARG_MODELS_AUTOLOAD", value_parser = switch, action = ArgAction::Set, num_args = 0..=1, default_value = "on", default_missing_value = "on", help_heading = "Several models")]
    pub models_autoload: bool,
    /// Load the model at start, and not on first use
    #[arg(long, value_parser = switch, help_heading = "Several models")]
    pub load_on_startup: bool,
    /// The `[models.NAME]` tables of the configuration files, as JSON
    #[arg(long = "listed-model", hide = true, value_parser = |text: &str| serde_json::from_str::<ListedModel>(text))]
    pub models: Vec<ListedModel>,
    /// Run the model of this name for a parent that has several
    #[arg(long, hide = true)]
    pub as_child: Option<String>,

    /// Let a model that was made to generate text give embeddings too
    #[arg(long, alias = "embedding", env = "LLAMA_ARG_EMBEDDINGS", value_parser = switch, help_heading = "Embeddings")]
    pub embeddings: bool,
    /// Require a reranker; the same as --pooling rank
    #[arg(long, alias = "rerank", env = "LLAMA_ARG_RERANKING", value_parser = switch, help_heading = "Embeddings")]
    pub reranking: bool,
    /// How tokens' vectors become one [default: the model's, or else mean for an encoder and last for a decoder]
    #[arg(
        long,
        env = "LLAMA_ARG_POOLING",
        value_enum,
        ignore_case = true,
        help_heading = "Embeddings"
    )]
    pub pooling: Option<Pooling>,
    /// The p-norm to divide an embedding by; -1 for none [default: 2, unless the model's files say not to normalise]
    #[arg(long, value_name = "P", help_heading = "Embeddings")]
    pub embd_normalize: Option<i32>,

    /// The address to listen on, or several with commas between them
    #[arg(long, env = "LLAMA_ARG_HOST", default_value = "127.0.0.1", help_heading = "Server")]
    pub host: String,
    #[arg(long, env = "LLAMA_ARG_PORT", default_value_t = 8080, help_heading = "Server")]
    pub port: u16,
    /// Share the port, so that a new server can take over from a running one without a failed request
    #[arg(long, env = "LLAMA_ARG_REUSE_PORT", value_parser = switch, help_heading = "Server")]
    pub reuse_port: bool,
    /// Require one of these comma-separated keys
    #[arg(
        long,
        env = "LLAMA_API_KEY",
        hide_env_values = true,
        value_delimiter = ',',
        num_args = 1..,
        help_heading = "Server"
    )]
    pub api_key: Vec<String>,
    /// A file of API keys, with `KEY # name` on each line; SIGHUP rereads it
    #[arg(long, env = "LLAMA_ARG_API_KEY_FILE", help_heading = "Server")]
    pub api_key_file: Option<PathBuf>,
    /// Origins that browsers may call from besides local ones, comma-separated, or *
    #[arg(long, env = "LLAMA_ARG_CORS_ORIGINS", value_delimiter = ',', help_heading = "Server")]
    pub cors_origins: Vec<String>,
    /// Serve all routes under this path, such as /llm
    #[arg(long, env = "LLAMA_ARG_API_PREFIX", value_parser = prefix, help_heading = "Server")]
    pub api_prefix: Option<String>,
    /// Do not serve the chat page
    #[arg(long, alias = "no-ui", env = "LLAMA_ARG_NO_WEBUI", value_parser = switch, help_heading = "Server")]
    pub no_webui: bool,
    #[arg(
        long,
        env = "XINGSERVE_LOG_FORMAT",
        value_enum,
        ignore_case = true,
        default_value = "text",
        help_heading = "Server"
    )]
    pub log_format: LogFormat,
    /// Append the log to this file, besides writing it to standard error
    #[arg(long, env = "LLAMA_ARG_LOG_FILE", value_name = "FILE", help_heading = "Server")]
    pub log_file: Option<PathBuf>,
    /// Most sequences that may wait in the queue; further requests get a 503
    #[arg(long, env = "XINGSERVE_MAX_QUEUE", default_value_t = 1024, help_heading = "Server")]
    pub max_queue: u16,
    /// (-to) Seconds that a client may take to send a request, or go without reading its reply; 0 for no limit
    #[arg(long, env = "LLAMA_ARG_TIMEOUT", default_value_t = 120, help_heading = "Server")]
    pub timeout: i32,
    /// Seconds that running requests get to finish after SIGTERM
    #[arg(
        long,
        env = "XINGSERVE_SHUTDOWN_TIMEOUT",
        default_value_t = 300,
        help_heading = "Server"
    )]
    pub shutdown_timeout: u32,
    /// /health fails once a forward pass has run for this many seconds; 0 for no limit
    #[arg(long, env = "XINGSERVE_STALL_TIMEOUT", default_value_t = 600, help_heading = "Server")]
    pub stall_timeout: i32,
    /// Seconds between the SSE comments that keep a silent stream open; 0 or less sends none
    #[arg(
        long,
        env = "LLAMA_ARG_SSE_PING_INTERVAL",
        default_value_t = 30,
        help_heading = "Server"
    )]
    pub sse_ping_interval: i32,
    /// Most memory for stored responses; 0 stores none. With --prompt-cache-dir, they take as much disk space again
    #[arg(long, env = "XINGSERVE_RESPONSES_SIZE", default_value = "256MB", value_parser = byte_size::parse_or_zero, value_name = "SIZE", help_heading = "Server")]
    pub responses_size: u64,
    /// Serve /metrics, as is the default
    #[arg(long, env = "LLAMA_ARG_ENDPOINT_METRICS", value_parser = switch, action = ArgAction::Set, num_args = 0..=1, default_value = "on", default_missing_value = "on", help_heading = "Server")]
    pub metrics: bool,
    /// Serve /slots, as is the default
    #[arg(long, env = "LLAMA_ARG_ENDPOINT_SLOTS", value_parser = switch, action = ArgAction::Set, num_args = 0..=1, default_value = "on", default_missing_value = "on", help_heading = "Server")]
    pub slots: bool,
    #[arg(long, hide = true)]
    pub no_slots: bool,
    /// Read only to warn that slots cannot be saved
    #[arg(long, env = "LLAMA_ARG_SLOT_SAVE_PATH", hide = true)]
    pub slot_save_path: Option<PathBuf>,

    /// Tokens of KV cache, shared by all requests; 0 sizes it to the free memory
    #[arg(short, long, env = "LLAMA_ARG_CTX_SIZE", default_value_t = 0, help_heading = "Engine")]
    pub ctx_size: i32,
    /// (-ctk) The KV cache's type, for both keys and values; q8_0 takes about half the memory, with a small error
    #[arg(
        long,
        env = "LLAMA_ARG_CACHE_TYPE_K",
        value_enum,
        ignore_case = true,
        default_value = "f16",
        help_heading = "Engine"
    )]
    pub cache_type_k: CacheType,
    /// Most tokens in one request [default: the model's context, or the KV cache if that is smaller]
    #[arg(long, aliases = ["context-length", "kv-unified-per-slot"], env = "LLAMA_ARG_KV_UNIFIED_PER_SLOT", help_heading = "Engine")]
    pub max_model_len: Option<NonZeroU32>,
    /// (-np) Sequences that run at once; -1 means 16
    #[arg(long, alias = "max-num-seqs", env = "LLAMA_ARG_N_PARALLEL", default_value_t = -1, help_heading = "Engine")]
    pub parallel: i32,
    /// CPU threads; -1 means one for each physical core
    #[arg(short, long, env = "LLAMA_ARG_THREADS", default_value_t = -1, help_heading = "Engine")]
    pub threads: i16,
    /// Most tokens in a step (one forward pass); the smaller of this and --ubatch-size applies
    #[arg(short, long, env = "LLAMA_ARG_BATCH", default_value = "2048", help_heading = "Engine")]
    pub batch_size: NonZeroU32,
    /// (-ub) Most tokens in a step, like --batch-size. More makes prefill a little faster, and takes more
    /// memory [default: 1024 on the CPU and 2048 on a GPU, or less if memory is short]
    #[arg(long, env = "LLAMA_ARG_UBATCH", help_heading = "Engine")]
    pub ubatch_size: Option<NonZeroU32>,
    /// Most prefill work in a step, as that of so many tokens through all layers. A smaller number shortens
    /// other requests' pauses, but slows prefill [default: 128 on the CPU; no limit on a GPU]
    #[arg(long, env = "XINGSERVE_SHARED_UBATCH", help_heading = "Engine")]
    pub shared_ubatch_size: Option<NonZeroU32>,
    /// Reuse cached prefixes, as is the default; --no-cache-prompt turns it off
    #[arg(long, env = "LLAMA_ARG_CACHE_PROMPT", value_parser = switch, action = ArgAction::Set, num_args = 0..=1, default_value = "on", default_missing_value = "on", help_heading = "Engine")]
    pub cache_prompt: bool,
    #[arg(long, hide = true)]
    pub no_cache_prompt: bool,
    /// Keep cached prefixes and stored responses in this folder too, so that they outlive restarts. Its files reveal what users wrote
    #[arg(long, env = "XINGSERVE_PROMPT_CACHE_DIR", value_name = "DIR", help_heading = "Engine")]
    pub prompt_cache_dir: Option<PathBuf>,
    /// Most disk space for --prompt-cache-dir, such as 500MB or 20GiB; the least recently used prefixes go first
    #[arg(long, env = "XINGSERVE_PROMPT_CACHE_SIZE", default_value = "20GB", value_parser = byte_size::parse, value_name = "SIZE", help_heading = "Engine")]
    pub prompt_cache_size: u64,

    #[command(flatten, next_help_heading = "Device")]
    pub placement: PlacementFlags,
    /// Launch each kernel by itself, without CUDA graphs
    #[arg(long, help_heading = "Device")]
    pub no_cuda_graphs: bool,
    /// Tile sizes and thresholds of the CUDA kernels; see docs/cuda.md
    #[cfg(feature = "cuda")]
    #[arg(long, value_name = "NAME=VALUE,...", help_heading = "Device")]
    pub cuda_tuning: Option<crate::backend::cuda::Tuning>,
    #[arg(long, value_enum, default_value_t = Kernels::Auto, help_heading = "Device")]
    pub cpu_kernels: Kernels,

    /// Kinds of speculative decoding, comma-separated or repeated [default: all that the model supports]
    #[arg(
        long,
        env = "LLAMA_ARG_SPEC_TYPE",
        value_enum,
        value_delimiter = ',',
        help_heading = "Speculation"
    )]
    pub spec_type: Vec<Speculation>,
    /// (-md) A small model with the same vocabulary, which drafts for this one; or a file with this model's MTP head
    #[arg(
        long,
        alias = "model-draft",
        env = "LLAMA_ARG_SPEC_DRAFT_MODEL",
        help_heading = "Speculation"
    )]
    pub spec_draft_model: Option<PathBuf>,
    /// (-hfd) Like -md, downloaded from Hugging Face
    #[arg(
        long,
        alias = "hf-repo-draft",
        env = "LLAMA_ARG_SPEC_DRAFT_HF_REPO",
        value_name = "OWNER/REPO[:QUANT]",
        help_heading = "Speculation"
    )]
    pub spec_draft_hf: Option<String>,
    /// Most tokens drafted in a step [default: 3 with MTP or a draft model, 7 with prompt lookup]
    #[arg(long, aliases = ["draft", "draft-max", "draft-n"], env = "LLAMA_ARG_SPEC_DRAFT_N_MAX", help_heading = "Speculation")]
    pub spec_draft_n_max: Option<u8>,
    /// Fewest tokens that MTP or a draft model drafts in a step; set it equal to --spec-draft-n-max to fix the depth
    #[arg(long, aliases = ["draft-min", "draft-n-min"], env = "LLAMA_ARG_SPEC_DRAFT_N_MIN", default_value_t = 0, help_heading = "Speculation")]
    pub spec_draft_n_min: u8,

    /// Jinja source, or chatml or xing4_0, to use in place of the model's template
    #[arg(long, env = "LLAMA_ARG_CHAT_TEMPLATE", help_heading = "Chat")]
    pub chat_template: Option<String>,
    /// Like --chat-template, from a file
    #[arg(long, env = "LLAMA_ARG_CHAT_TEMPLATE_FILE", help_heading = "Chat")]
    pub chat_template_file: Option<PathBuf>,
    /// Variables for the template, as a JSON object
    #[arg(long, env = "LLAMA_ARG_CHAT_TEMPLATE_KWARGS", value_parser = json_object, help_heading = "Chat")]
    pub chat_template_kwargs: Option<Map<String, Value>>,
    /// (-rea) Whether the model reasons before it answers; with auto, a model that can reason does so
    #[arg(long, env = "LLAMA_ARG_REASONING", default_value = "auto", value_parser = switch_or_auto, value_name = "on|off|auto", help_heading = "Chat")]
    pub reasoning: std::option::Option<bool>,
    #[arg(
        long,
        env = "LLAMA_ARG_THINK",
        value_enum,
        default_value = "auto",
        help_heading = "Chat"
    )]
    pub reasoning_format: ReasoningFormat,
    /// The effort for a request that names none, which sets its budget and goes to the template; none turns reasoning off
    #[arg(long, env = "LLAMA_ARG_REASONING_EFFORT", default_value = "default", value_parser = EFFORTS, value_name = "LEVEL", help_heading = "Chat")]
    pub reasoning_effort: String,
    /// Whether the chat template keeps the reasoning of earlier turns, if it has such a choice
    #[arg(long, env = "LLAMA_ARG_REASONING_PRESERVE", value_parser = switch, value_name = "on|off", num_args = 0..=1, default_missing_value = "on", help_heading = "Chat")]
    pub reasoning_preserve: Option<bool>,
    /// Most tokens of reasoning, unless a request gives a number; 0 turns reasoning off, and -1 does not limit it
    #[arg(long, env = "LLAMA_ARG_THINK_BUDGET", default_value_t = -1, value_parser = clap::value_parser!(i32).range(-1..), help_heading = "Chat")]
    pub reasoning_budget: i32,
    /// Encode a control token's text in a message, such as `<_end>`, as that token, as the model's own tokenizer does
    #[arg(long, env = "XINGSERVE_PARSE_SPECIAL", value_parser = switch, help_heading = "Chat")]
    pub parse_special: bool,
    /// Take the model's output from this JSON script, and do not run its weights; see docs/clients.md
    #[cfg(feature = "scripted")]
    #[arg(long, help_heading = "Chat")]
    pub script: Option<PathBuf>,

    /// Most tokens to generate for a request that sets no limit; -1 for none
    #[arg(short, long, alias = "predict", env = "LLAMA_ARG_N_PREDICT", default_value_t = -1, help_heading = "Request defaults")]
    pub n_predict: i64,
    /// Most tokens that any request may generate for each choice, whatever it asks for
    #[arg(
        long,
        env = "XINGSERVE_MAX_OUTPUT_TOKENS",
        value_name = "N",
        help_heading = "Request defaults"
    )]
    pub max_output_tokens: Option<NonZeroU32>,
    /// A stop string, for a request that has no `stop`; may be repeated
    #[arg(short, long, value_name = "TEXT", value_parser = unescape, help_heading = "Request defaults")]
    pub reverse_prompt: Vec<String>,
    /// Never end a reply before its length limit, unless the request has ignore_eos: false
    #[arg(long, help_heading = "Request defaults")]
    pub ignore_eos: bool,
    /// (-sp) Show control tokens in replies, unless the request has skip_special_tokens: true
    #[arg(long, help_heading = "Request defaults")]
    pub special: bool,
    /// Raise or lower a token's logit for a request that has no logit_bias, as in 15043+1 or 15043-inf
    #[arg(short, long, value_name = "ID+BIAS", value_parser = logit_bias, help_heading = "Request defaults")]
    pub logit_bias: Vec<(TokenId, f32)>,
    #[command(flatten, next_help_heading = "Request defaults")]
    pub sampler: SamplerFields,

    #[command(flatten, next_help_heading = "Overrides of the model's settings")]
    pub overrides: OverrideFlags,
}

/// One of several models, with its own settings as arguments.
#[derive(Clone, Deserialize, Serialize)]
pub struct ListedModel {
    pub name: String,
    pub arguments: Vec<String>,
}

impl Flags {
    pub fn has_several_models(&self) -> bool {
        self.as_child.is_none()
            && (self.models_dir.is_some()
                || self.models_preset.is_some()
                || !self.models.is_empty())
    }

    /// Finds the mistakes that show without the model, so that they cost no download.
    pub fn check(&self) -> anyhow::Result<()> {
        self.sampler.check_as_flags().map_err(|error| anyhow!("the sampler flags: {error}"))?;
        self.placement.check()?;
        // In llama-server, -2 means until the context is full, which is where -1 ends here.
        ensure!(self.n_predict >= -2, "--n-predict must be at least 0, or -1 for no limit");
        if let (Some(tokens), Some(longest)) = (positive(self.ctx_size), self.max_model_len)
            && longest.get() as usize > tokens
        {
            bail!(
                "--max-model-len {longest} does not fit in the KV cache of -c {tokens}; raise -c"
            );
        }
        Ok(())
    }

    /// Most drafts in a step from this source; 0 if it is off.
    pub fn most_drafts(&self, source: Speculation) -> usize {
        let types = &self.spec_type;
        let mut since_none = types.iter().rev().take_while(|&&kind| kind != Speculation::None);
        let is_on = types.is_empty() || since_none.any(|&kind| kind == source);
        let default = if source == Speculation::NgramSimple { 7 } else { 3 };
        if is_on { self.spec_draft_n_max.unwrap_or(default).into() } else { 0 }
    }

    /// The same for MTP or a draft model, whichever is on.
    pub fn most_model_drafts(&self) -> usize {
        self.most_drafts(Speculation::DraftMtp).max(self.most_drafts(Speculation::DraftSimple))
    }
}

impl ValueEnum for ReasoningFormat {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Auto, Self::Deepseek, Self::Vllm, Self::None]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        // llama-server treats its legacy form as `deepseek`, whatever its help says.
        let legacy = (*self == Self::Deepseek).then_some("deepseek-legacy");
        let (name, help) = match self {
            Self::Auto => ("auto", "Reasoning goes to `reasoning_content`"),
            Self::Deepseek => ("deepseek", "The same"),
            Self::Vllm => ("vllm", "Reasoning goes to `reasoning`"),
            Self::None => ("none", "Reasoning stays in `content`, tags and all"),
        };
        Some(PossibleValue::new(name).help(help).aliases(legacy))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kernels {
    /// The fastest that the processor has
    Auto,
    Avx512Vnni,
    Avx512,
    AvxVnni,
    Avx2,
    Neon,
    Portable,
    /// Plain f32 on one thread, for checking the others
    Reference,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Speculation {
    /// Turns off the kinds that are named before it
    None,
    #[value(alias = "mtp")]
    DraftMtp,
    /// The small model of -md or -hfd
    #[value(alias = "draft")]
    DraftSimple,
    /// Prompt lookup. llama-server's other ngram types are read as this one
    #[value(aliases = ["ngram", "ngram-mod", "ngram-cache", "ngram-map-k", "ngram-map-k4v"])]
    NgramSimple,
    /// llama-server's other kinds of draft model, which are skipped with a warning
    #[value(name = "draft-eagle3", hide = true, aliases = ["draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"])]
    Unsupported,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Quantization {
    #[value(name = "q8_0")]
    Q8_0,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum CacheType {
    /// llama-server's f32 and bf16 are read as f16
    #[value(aliases = ["f32", "bf16"])]
    F16,
    /// llama-server's 4-bit and 5-bit types are read as q8_0
    #[value(name = "q8_0", aliases = ["q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"])]
    Q8_0,
}

/// llama-server's way to ask for a default is 0 or -1.
pub fn positive(number: impl TryInto<usize>) -> Option<usize> {
    number.try_into().ok().filter(|&number| number > 0)
}

pub fn seconds(count: i32) -> Option<Duration> {
    positive(count).map(|count| Duration::from_secs(count as u64))
}

/// The prefix starts with a slash and does not end with one, or else is empty.
fn prefix(text: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-_.~".contains(c);
    if !text.chars().all(is_plain) {
        return Err("expected a path of letters, digits and - _ . ~".to_owned());
    }
    Ok(text.split('/').filter(|part| !part.is_empty()).flat_map(|part| ["/", part]).collect())
}

fn logit_bias(text: &str) -> Result<(TokenId, f32), &'static str> {
    let (id, bias) = text.split_at(text.find(['+', '-']).unwrap_or(0));
    let bias = bias.parse().ok().filter(|bias: &f32| !bias.is_nan());
    id.parse().ok().map(TokenId).zip(bias).ok_or("expected a token's id, + or -, and a number")
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}
