//! Decides what fits in memory. These are pure functions of sizes, so tests can try any machine.

use anyhow::{Result, bail, ensure};

use super::{
    engine_options::{DEFAULT_SLOTS, EngineOptions},
    machine::{MemoryBudget, gigabytes},
};
use crate::{
    backend::PAGE_TOKENS,
    model::{Footprint, KvCacheBytes, KvCacheSize, ModelConfig},
};

/// A KV cache that is sized to the free memory gets this many tokens even if less is free.
const FEWEST_AUTOMATIC_TOKENS: usize = 1024;

pub struct KvCachePlan {
    pub size: KvCacheSize,
    pub tokens: usize,
    pub bytes: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// Set if the flags ask for more than fits in the memory that is free now.
    pub warning: Option<String>,
}

/// `memory` is what the weights have left, and `each` is what a page and a ring take.
pub fn plan_kv_cache(
    options: EngineOptions,
    config: &ModelConfig,
    each: KvCacheBytes,
    memory: MemoryBudget,
) -> Result<KvCachePlan> {
    let size = options.kv_cache_size(config);
    let (ring_bytes, longest) = (size.rings * each.ring, options.max_model_len.min(config.context));
    let memory = memory.without(ring_bytes);
    let tokens = options.kv_tokens.unwrap_or_else(|| {
        let tokens_in = |bytes: usize| (bytes / each.page).max(1) * PAGE_TOKENS;
        let fewest = FEWEST_AUTOMATIC_TOKENS.min(tokens_in(memory.total / 2));
        // The cap is a full context for each slot, but for at least `DEFAULT_SLOTS`: with fewer slots,
        // the extra room serves as prefix cache.
        tokens_in(memory.spare).max(fewest).min(options.slots.max(DEFAULT_SLOTS) * longest)
    });
    let pages = tokens.div_ceil(PAGE_TOKENS);
    let (page_bytes, mut warning) = (pages.saturating_mul(each.page), None);
    if options.kv_tokens.is_some() {
        let needs = format!("-c {tokens} needs {} of KV cache", gigabytes(page_bytes));
        ensure!(
            page_bytes <= memory.total,
            "{needs}, but there is only {} of memory",
            gigabytes(memory.total)
        );
        warning = (page_bytes > memory.free)
            .then(|| format!("{needs} when full, but only {} is free", gigabytes(memory.free)));
    } else if options.max_model_len != usize::MAX && tokens < longest {
        warning = Some(format!(
            "--max-model-len {longest} is cut to {tokens}, which is what fits in the free memory"
        ));
    }
    Ok(KvCachePlan {
        size: KvCacheSize { pages, ..size },
        tokens,
        bytes: page_bytes + ring_bytes,
        context: longest.min(tokens),
        warning,
    })
}

/// In bytes.
pub struct GpuPlan {
    /// The routed experts that stay in host memory.
    pub on_host: usize,
    /// What the KV cache must leave free for a step.
    pub working: usize,
    /// Whether smaller steps would serve better. That is so if their activations crowd out the KV cache,
    /// and with experts on the host, where a large step would stall the streams for seconds.
    pub wants_smaller_steps: bool,
}

/// `overhead` is what the back end takes for itself. If the model does not fit in the GPU's `free`
/// bytes, the error gives the numbers and the flags that would help.
pub fn plan_gpu(
    options: EngineOptions,
    footprint: &Footprint,
    overhead: usize,
    free: usize,
) -> Result<GpuPlan> {
    let host_layers = options.host_expert_layers.min(footprint.experts.len());
    let (tokens, token_bytes) =
        (options.kv_tokens.unwrap_or(FEWEST_AUTOMATIC_TOKENS), footprint.kv_per_token);
    let activations = options.step_rows * footprint.per_row;
    let working = overhead + activations;
    let copies = footprint.up_projections + footprint.draft_embedding;
    // The driver rounds each allocation up, which wastes a little of the weights' size.
    let rest = working + copies + footprint.rings + footprint.weights() / 64;
    let on_host = |layers: usize| footprint.experts[..layers].iter().sum::<usize>();
    let on_gpu = |layers: usize| footprint.weights() - on_host(layers);
    let fits = |layers: usize| on_gpu(layers) + tokens * token_bytes + rest <= free;
    if fits(host_layers) {
        let (on_host, for_kv_cache) = (on_host(host_layers), free - on_gpu(host_layers) - rest);
        let is_crowded = options.kv_tokens.is_none() && for_kv_cache < 3 * activations;
        return Ok(GpuPlan { on_host, working, wants_smaller_steps: is_crowded || on_host > 0 });
    }
    let fewer_tokens = free.saturating_sub(on_gpu(host_layers) + rest) / token_bytes / 1024 * 1024;
    let more_layers = (host_layers..=footprint.experts.len()).find(|&layers| fits(layers));
    let remedies = [
        (fewer_tokens > 0).then(|| format!("-c {fewer_tokens}")),
        more_layers.map(|layers| format!("--n-cpu-moe {layers}")),
        Some("--device cpu".to_owned()),
    ];
    bail!(
        "{} of weights, {} for {tokens} tokens of KV cache and {} to work in, but {} is free; try {}",
        gigabytes(on_gpu(host_layers)),
        gigabytes(tokens * token_bytes),
        gigabytes(rest),
        gigabytes(free),
        Vec::from_iter(remedies.into_iter().flatten()).join(", or ")
    )
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::{
        app::{flags::Flags, synthetic},
        fixtures::{XING, fixture},
        model::{open_checkpoint, read_config},
    };

    const MIB: usize = 1 << 20;

    fn options(line: &str) -> EngineOptions {
        EngineOptions::of(&Flags::parse_from(
            ["xingserve"].into_iter().chain(line.split_whitespace()),
        ))
    }

    /// With pages of 1 MiB, for a model that has a very long context.
    fn plan(line: &str, [total, free, spare]: [usize; 3]) -> Result<KvCachePlan> {
        let config = read_config(&open_checkpoint(&fixture(XING), &[])?)?;
        let memory = MemoryBudget { total: total * MIB, free: free * MIB, spare: spare * MIB };
        plan_kv_cache(
            options(line),
            &ModelConfig { context: 1 << 30, ..config },
            KvCacheBytes { page: MIB, ring: 0 },
            memory,
        )
    }

    #[test]
    fn the_kv_cache_fits_the_spare_memory_unless_its_size_is_given() {
        let plan = |line| {
            plan(line, [16_384, 5120, 3840])
                .map(|plan| (plan.tokens, plan.context, plan.warning.is_some()))
        };
        assert_eq!(plan("").unwrap(), (3840 * PAGE_TOKENS, 3840 * PAGE_TOKENS, false));
        assert_eq!(plan("--max-model-len 128").unwrap(), (2048, 128, false));
        assert_eq!(plan("--max-model-len 100000").unwrap(), (61_440, 61_440, true));
        assert_eq!(plan("-c 100000").unwrap(), (100_000, 100_000, true));
        assert_eq!(
            plan("-c 1048576").unwrap_err().to_string(),
            "-c 1048576 needs 68.7 GB of KV cache, but there is only 17.2 GB of memory"
        );
    }

    #[test]
    fn the_smallest_automatic_kv_cache_gives_way_to_a_hard_limit() {
        assert_eq!(plan("", [4096, 20, 0]).unwrap().tokens, FEWEST_AUTOMATIC_TOKENS);
        assert_eq!(plan("", [20, 20, 0]).unwrap().tokens, 10 * PAGE_TOKENS);
    }

    #[test]
    fn the_published_model_fits_a_small_gpu_only_with_experts_on_the_host() {
        let checkpoint = synthetic::checkpoint(40);
        let config = read_config(&checkpoint).unwrap();
        let footprint = Footprint::of(
            &config,
            &checkpoint,
            Some(&checkpoint),
            options("").kv_cache_size(&config),
        );
        // With the activations, 1 GB to work in.
        let overhead = 1_000_000_000 - 512 * footprint.per_row;
        let check = |line, free: usize| {
            let plan = plan_gpu(options(line), &footprint, overhead, free * 1_000_000_000);
            plan.map(|plan| gigabytes(plan.on_host)).map_err(|error| error.to_string())
        };
        assert_eq!(check("-c 8192", 24).unwrap(), "0.0 GB");
        assert_eq!(
            check("-c 8192 --ubatch-size 512", 12).unwrap_err(),
            "18.6 GB of weights, 0.4 GB for 8192 tokens of KV cache and 1.9 GB to work in, \
             but 12.0 GB is free; try --n-cpu-moe 25, or --device cpu"
        );
        assert_eq!(check("-c 8192 --ubatch-size 512 --n-cpu-moe 25", 12).unwrap(), "9.1 GB");
        assert!(check("-c 8192 --ubatch-size 512 --n-cpu-moe 24", 12).is_err());
        assert!(
            check("-c 200000 --ubatch-size 512", 24)
                .unwrap_err()
                .contains("try -c 72704, or --n-cpu-moe")
        );

        let wants_smaller_steps = |line, free: usize| {
            plan_gpu(options(line), &footprint, overhead, free * 1_000_000_000)
                .unwrap()
                .wants_smaller_steps
        };
        assert!(wants_smaller_steps("", 25) && !wants_smaller_steps("--ubatch-size 1024", 25));
        assert!(!wants_smaller_steps("", 32) && !wants_smaller_steps("-c 8192", 25));
        assert!(wants_smaller_steps("--cpu-moe", 32));
    }
}
