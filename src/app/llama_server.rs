//! What becomes of each flag and variable of llama-server that clap does not read as a field of
//! `Flags`. A flag and its variable share one line here, and so one fate.

use Fate::{Ignored, Means, Refused};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// It is another spelling of this flag of ours, or of this flag with this value.
    Means(&'static str),
    /// No result depends on it, so the log only lists it.
    Ignored,
    /// Results or safety would differ without it. The text tells the user what to do instead.
    Refused(&'static str),
}

/// One setting on each line: its flags, a `<value>` for each value or a `[switch]` for an optional
/// on or off, and its variables.
///
/// Where on and off have different fates, they have a line each, and the line for off has the
/// variable's negative form, `LLAMA_ARG_NO_…`.
#[rustfmt::skip]
const SETTINGS: &[(Fate, &str)] = &[
    (Means("--hf-repo"), "-hf -hfr <value>"),
    (Means("--hf-file"), "-hff <value>"),
    (Means("--hf-token"), "-hft <value>"),
    (Means("--spec-draft-model"), "-md <value>"),
    (Means("--spec-draft-hf"), "-hfd -hfrd <value>"),
    (Means("--device"), "-dev <value>"),
    (Means("--n-gpu-layers"), "-ngl <value>"),
    (Means("--tensor-split"), "-ts <value>"),
    (Means("--split-mode"), "-sm <value>"),
    (Means("--main-gpu"), "-mg <value>"),
    (Means("--fit"), "-fit [switch]"),
    (Means("--fit-target"), "-fitt <value>"),
    (Means("--fit-ctx"), "-fitc <value>"),
    (Means("--cpu-moe"), "-cmoe"),
    (Means("--n-cpu-moe"), "-ncmoe <value>"),
    (Means("--override-tensor"), "-ot <value>"),
    (Means("--cache-type-k"), "-ctk <value>"),
    (Means("--parallel"), "-np <value>"),
    (Means("--ubatch-size"), "-ub <value>"),
    (Means("--timeout"), "-to <value>"),
    (Means("--reasoning"), "-rea <value>"),
    (Means("--special"), "-sp"),
    (Means("--help"), "--usage"),
    (Means("--api-key"), "<value> LLAMA_ARG_API_KEY VLLM_API_KEY"),
    (Means("--spec-draft-n-max"), "<value> LLAMA_ARG_DRAFT_MAX"),
    (Means("--spec-draft-n-min"), "<value> LLAMA_ARG_DRAFT_MIN"),
    (Means("--offline=on"), "LLAMA_ARG_OFFLINE"),
    (Means("--offline=off"), "LLAMA_ARG_NO_OFFLINE"),
    (Means("--no-webui=on"), "LLAMA_ARG_NO_UI LLAMA_ARG_NO_WEBUI"),
    (Means("--slots=off"), "LLAMA_ARG_NO_ENDPOINT_SLOTS"),
    (Means("--metrics=off"), "LLAMA_ARG_NO_ENDPOINT_METRICS"),
    (Means("--cache-prompt=off"), "LLAMA_ARG_NO_CACHE_PROMPT"),
    (Means("--reasoning-preserve=off"), "--no-reasoning-preserve LLAMA_ARG_NO_REASONING_PRESERVE"),
    (Means("--models-autoload=off"), "--no-models-autoload LLAMA_ARG_NO_MODELS_AUTOLOAD"),
    (Means("--log-format=json"), "--log-jsonl LLAMA_ARG_LOG_JSONL"),
    (Means("--log-format=text"), "--no-log-jsonl LLAMA_ARG_NO_LOG_JSONL"),
    // Threads, and where they run.
    (
        Ignored,
        "-tb --threads-batch <value>
         -C --cpu-mask <value>
         -Cr --cpu-range <value>
         --cpu-strict <value>
         --prio <value>
         --poll <value>
         -Cb --cpu-mask-batch <value>
         -Crb --cpu-range-batch <value>
         --cpu-strict-batch <value>
         --prio-batch <value>
         --poll-batch <value>
         --numa <value> LLAMA_ARG_NUMA
         --threads-http <value> LLAMA_ARG_THREADS_HTTP",
    ),
    // How weights are loaded and placed. The last three are from earlier versions of llama-server.
    (
        Ignored,
        "-lm --load-mode <value> LLAMA_ARG_LOAD_MODE
         -lzm --lazy-mode <value> LLAMA_ARG_LAZY_MODE
         --repack -nr --no-repack LLAMA_ARG_REPACK
         --no-host LLAMA_ARG_NO_HOST
         --check-tensors
         --warmup --no-warmup
         -fa --flash-attn [switch] LLAMA_ARG_FLASH_ATTN
         -kvo --kv-offload -nkvo --no-kv-offload LLAMA_ARG_KV_OFFLOAD
         --op-offload --no-op-offload
         -bs --backend-sampling LLAMA_ARG_BACKEND_SAMPLING
         -ncffn --n-cpu-ffn <value> LLAMA_ARG_N_CPU_FFN
         --moe-cache-mib <value> LLAMA_ARG_MOE_CACHE_MIB
         --moe-cache-cpu-share <value> LLAMA_ARG_MOE_CACHE_CPU_SHARE
         --rpc <value> LLAMA_ARG_RPC
         --sleep-idle-seconds <value>
         --mlock LLAMA_ARG_MLOCK
         --mmap --no-mmap LLAMA_ARG_MMAP
         -dio --direct-io -ndio --no-direct-io LLAMA_ARG_DIO",
    ),
    // The KV cache and batching. The last three are from earlier versions.
    (
        Ignored,
        "-kvu --kv-unified -no-kvu --no-kv-unified LLAMA_ARG_KV_UNIFIED
         -ctv --cache-type-v <value> LLAMA_ARG_CACHE_TYPE_V
         -cb --cont-batching -nocb --no-cont-batching LLAMA_ARG_CONT_BATCHING
         --swa-full LLAMA_ARG_SWA_FULL
         -ctxcp --ctx-checkpoints --swa-checkpoints <value> LLAMA_ARG_CTX_CHECKPOINTS
         -cms --checkpoint-min-step <value> LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT
         -cram --cache-ram <value> LLAMA_ARG_CACHE_RAM
         --cache-idle-slots --no-cache-idle-slots LLAMA_ARG_CACHE_IDLE_SLOTS
         --cache-reuse <value> LLAMA_ARG_CACHE_REUSE
         -sps --slot-prompt-similarity <value>
         --keep <value>
         --no-context-shift LLAMA_ARG_NO_CONTEXT_SHIFT
         -dt --defrag-thold <value> LLAMA_ARG_DEFRAG_THOLD
         -cpent --checkpoint-every-n-tokens <value> LLAMA_ARG_CHECKPOINT_EVERY_NT
         --clear-idle --no-clear-idle LLAMA_ARG_CLEAR_IDLE",
    ),
    // Speculation changes only speed. The last two are from earlier versions.
    (
        Ignored,
        "--spec-default
         -lcs --lookup-cache-static <value>
         -lcd --lookup-cache-dynamic <value>
         --spec-draft-threads -td --threads-draft <value>
         --spec-draft-threads-batch -tbd --threads-batch-draft <value>
         --spec-draft-cpu-mask -Cd --cpu-mask-draft <value>
         --spec-draft-cpu-range -Crd --cpu-range-draft <value>
         --spec-draft-cpu-strict --cpu-strict-draft <value>
         --spec-draft-prio --prio-draft <value>
         --spec-draft-poll --poll-draft <value>
         --spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft <value>
         --spec-draft-cpu-strict-batch --cpu-strict-batch-draft <value>
         --spec-draft-prio-batch --prio-batch-draft <value>
         --spec-draft-poll-batch --poll-batch-draft <value>
         --spec-draft-type-k -ctkd --cache-type-k-draft <value> LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K
         --spec-draft-type-v -ctvd --cache-type-v-draft <value> LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V
         --spec-draft-override-tensor -otd --override-tensor-draft <value>
         --spec-draft-cpu-moe -cmoed --cpu-moe-draft LLAMA_ARG_SPEC_DRAFT_CPU_MOE
         --spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft <value> LLAMA_ARG_SPEC_DRAFT_N_CPU_MOE
         --spec-draft-n-ubatch <value> LLAMA_ARG_SPEC_DRAFT_N_UBATCH
         --spec-draft-p-split --draft-p-split <value> LLAMA_ARG_SPEC_DRAFT_P_SPLIT
         --spec-draft-p-min --draft-p-min <value> LLAMA_ARG_SPEC_DRAFT_P_MIN
         --spec-draft-backend-sampling --no-spec-draft-backend-sampling LLAMA_ARG_SPEC_DRAFT_BACKEND_SAMPLING
         --spec-draft-sampling <value> LLAMA_ARG_SPEC_DRAFT_SAMPLING
         --spec-draft-device -devd --device-draft <value>
         --spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft <value> LLAMA_ARG_N_GPU_LAYERS_DRAFT
         --spec-ngram-mod-n-min <value>
         --spec-ngram-mod-n-max <value>
         --spec-ngram-mod-n-match <value>
         --spec-ngram-simple-size-n <value>
         --spec-ngram-simple-size-m <value>
         --spec-ngram-simple-min-hits <value>
         --spec-ngram-map-k-size-n <value>
         --spec-ngram-map-k-size-m <value>
         --spec-ngram-map-k-min-hits <value>
         --spec-ngram-map-k4v-size-n <value>
         --spec-ngram-map-k4v-size-m <value>
         --spec-ngram-map-k4v-min-hits <value>
         --spec-ngram-size-n <value>
         --spec-ngram-size-m <value>
         --spec-ngram-min-hits <value>
         -cd --ctx-size-draft <value> LLAMA_ARG_CTX_SIZE_DRAFT
         --spec-replace <value> <value>",
    ),
    // Logs, and llama-server's own chat app.
    (
        Ignored,
        "--log-disable
         --log-colors [switch] LLAMA_ARG_LOG_COLORS
         -v --verbose --log-verbose
         -lv --verbosity --log-verbosity <value> LLAMA_ARG_LOG_VERBOSITY
         --log-prefix --no-log-prefix LLAMA_ARG_LOG_PREFIX
         --log-timestamps --no-log-timestamps LLAMA_ARG_LOG_TIMESTAMPS
         --log-prompts-dir <value>
         --perf --no-perf LLAMA_ARG_PERF
         --props LLAMA_ARG_ENDPOINT_PROPS
         --tags <value> LLAMA_ARG_TAGS
         --path <value> LLAMA_ARG_STATIC_PATH
         --ui-config --webui-config <value> LLAMA_ARG_UI_CONFIG
         --ui-config-file --webui-config-file <value> LLAMA_ARG_UI_CONFIG_FILE
         --ui-mcp-proxy --webui-mcp-proxy --no-ui-mcp-proxy --no-webui-mcp-proxy LLAMA_ARG_UI_MCP_PROXY
         --ui-mcp-proxy-allow-private-urls LLAMA_ARG_UI_MCP_PROXY_ALLOW_PRIVATE_URLS
         --ui --webui LLAMA_ARG_UI LLAMA_ARG_WEBUI",
    ),
    // What this server does anyway. It renders every template with Jinja.
    (
        Ignored,
        "--jinja --no-jinja LLAMA_ARG_JINJA
         -e --escape
         --prefill-assistant LLAMA_ARG_PREFILL_ASSISTANT
         --no-skip-chat-parsing LLAMA_ARG_NO_SKIP_CHAT_PARSING
         --cors-credentials LLAMA_ARG_CORS_CREDENTIALS
         -no-ag --no-agent LLAMA_ARG_NO_AGENT",
    ),
    // Settings of features that are refused below, or for which a request gets an error.
    (
        Ignored,
        "--mmproj-auto --no-mmproj --no-mmproj-auto LLAMA_ARG_MMPROJ_AUTO
         --mmproj-offload --no-mmproj-offload LLAMA_ARG_MMPROJ_OFFLOAD
         -mmdev --mmproj-device <value> MTMD_BACKEND_DEVICE
         --image-min-tokens <value> LLAMA_ARG_IMAGE_MIN_TOKENS
         --image-max-tokens <value> LLAMA_ARG_IMAGE_MAX_TOKENS
         --mtmd-batch-max-tokens <value> LLAMA_ARG_MTMD_BATCH_MAX_TOKENS
         --video-fps <value> LLAMA_ARG_VIDEO_FPS
         --video-timestamp-interval <value> LLAMA_ARG_VIDEO_TIMESTAMP_INTERVAL
         --video-ffmpeg-dir <value> LLAMA_ARG_VIDEO_FFMPEG_DIR
         --media-path <value>
         --media-allow-private-urls LLAMA_ARG_MEDIA_ALLOW_PRIVATE_URLS
         --tts-lang <value>
         --tts-voice <value>
         --control-vector-layer-range <value> <value>
         --models-memory-margin <value> LLAMA_ARG_MODELS_MEMORY_MARGIN
         --tools-runtime <value> LLAMA_ARG_TOOLS_RUNTIME
         --allow-unauthenticated-tools LLAMA_ARG_ALLOW_UNAUTHENTICATED_TOOLS
         --connect-code <value> LLAMA_ARG_CONNECT_CODE",
    ),
    (
        Refused("the server speaks plain HTTP, so put a proxy in front for TLS"),
        "--ssl-key-file <value> LLAMA_ARG_SSL_KEY_FILE
         --ssl-cert-file <value> LLAMA_ARG_SSL_CERT_FILE
         --ssl-keyfile --ssl-certfile <value>",
    ),
    (
        Refused("limit browsers with --cors-origins, and require an --api-key"),
        "--cors-methods <value> LLAMA_ARG_CORS_METHODS
         --cors-headers <value> LLAMA_ARG_CORS_HEADERS
         --no-cors-credentials LLAMA_ARG_NO_CORS_CREDENTIALS",
    ),
    (
        Refused("adapters cannot be switched while the server runs, so leave out those that you do not want"),
        "--lora-init-without-apply",
    ),
    (
        Refused("merge the vector into the weights first"),
        "--control-vector <value>
         --control-vector-scaled <value>",
    ),
    (
        Refused("the server reads and generates only text"),
        "-mm --mmproj <value> LLAMA_ARG_MMPROJ
         -mmu --mmproj-url <value> LLAMA_ARG_MMPROJ_URL",
    ),
    (Refused("a reply ends when the context is full; -c sets its size"), "--context-shift LLAMA_ARG_CONTEXT_SHIFT"),
    (
        Refused("give -m PATH, -hf OWNER/REPO or --models-dir DIR"),
        "-mu --model-url <value> LLAMA_ARG_MODEL_URL
         -dr --docker-repo <value> LLAMA_ARG_DOCKER_REPO
         --ple --shard <value> LLAMA_ARG_SHARD
         --embd-gemma-default
         --fim-qwen-1.5b-default
         --fim-qwen-3b-default
         --fim-qwen-7b-default
         --fim-qwen-7b-spec
         --fim-qwen-14b-spec
         --fim-qwen-30b-default
         --gpt-oss-20b-default
         --gpt-oss-120b-default
         --vision-gemma-4b-default
         --vision-gemma-12b-default",
    ),
    (
        Refused("the server runs no tools; let the client run them"),
        "--tools <value> LLAMA_ARG_TOOLS
         --mcp-servers-config <value> LLAMA_ARG_MCP_SERVERS_CONFIG
         --mcp-servers-json <value> LLAMA_ARG_MCP_SERVERS_JSON
         -ag --agent LLAMA_ARG_AGENT",
    ),
    (Refused("the server opens no tunnel; use --host, with an --api-key"), "--connect LLAMA_ARG_CONNECT"),
    (
        Refused("send `grammar` or `json_schema` in the request"),
        "--grammar <value>
         --grammar-file <value>
         -j --json-schema <value>
         -jf --json-schema-file <value>",
    ),
    (Refused("use --reasoning-format none, or send the prompt to /completion"), "--skip-chat-parsing LLAMA_ARG_SKIP_CHAT_PARSING"),
    (Refused("send `add_generation_prompt: true` in the request"), "--no-prefill-assistant LLAMA_ARG_NO_PREFILL_ASSISTANT"),
    (Refused("reasoning that reaches its budget is closed without a message"), "--reasoning-budget-message <value> LLAMA_ARG_THINK_BUDGET_MESSAGE"),
    (Refused("infill always puts the prefix before the suffix"), "--spm-infill"),
    (Refused("run `xingserve list`"), "-cl --cache-list"),
    (Refused("write a backslash twice"), "--no-escape"),
    (
        Refused("a draft is accepted only if the sampler draws it"),
        "--spec-synth-len <value> LLAMA_ARG_SPEC_SYNTH_LEN
         --spec-synth-rates <value> LLAMA_ARG_SPEC_SYNTH_RATES",
    ),
    (
        Refused("see --help for what the server can do"),
        "--list-devices
         --completion-bash",
    ),
];

#[derive(Clone, Copy)]
pub struct Setting {
    pub fate: Fate,
    line: &'static str,
}

impl Setting {
    pub fn all() -> impl Iterator<Item = Self> {
        SETTINGS
            .iter()
            .flat_map(|&(fate, lines)| lines.lines().map(move |line| Self { fate, line }))
    }

    /// By the name of a flag or a variable.
    pub fn find(name: &str) -> Option<Self> {
        Self::all().find(|setting| setting.names().any(|known| known == name))
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.line.split_whitespace().filter(|word| !word.starts_with(['<', '[']))
    }

    /// How many values must follow the flag.
    pub fn values(self) -> usize {
        self.line.matches("<value>").count()
    }

    /// Whether on, off or auto may follow the flag. Earlier versions of llama-server took none.
    pub fn may_take_switch(self) -> bool {
        self.line.contains("[switch]")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use clap::CommandFactory;

    use super::*;
    use crate::app::flags::Flags;

    #[test]
    fn every_name_has_one_fate_and_every_other_spelling_has_its_flag() {
        let (mut command, mut names) = (Flags::command(), HashSet::new());
        command.build();
        for flag in command.get_arguments() {
            let longs =
                flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
            names.extend(longs.map(|long| format!("--{long}")));
            names.extend(flag.get_short().map(|short| format!("-{short}")));
            names.extend(flag.get_env().map(|name| name.display().to_string()));
        }
        // It is listed so that its opposite, `LLAMA_ARG_WEBUI=0`, is found.
        names.remove("LLAMA_ARG_NO_WEBUI");
        for setting in Setting::all() {
            if let Means(ours) = setting.fate {
                assert!(names.contains(ours.split('=').next().unwrap()), "{ours}");
            }
            setting.names().for_each(|name| assert!(names.insert(name.to_owned()), "{name}"));
        }
    }
}
