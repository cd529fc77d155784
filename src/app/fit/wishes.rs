//! What the flags ask of a placement. Whatever is `None` here is left to the search.

use std::num::NonZeroU32;

use crate::{
    app::{
        engine_options::EngineOptions,
        flags::{Flags, Kernels, positive},
        tensor_patterns,
    },
    backend::{Backend, cpu::Cpu, reference::Reference},
    model::Footprint,
    quant::Format,
};

/// The context that a placement is chosen for. Coding agents open with up to 30,000 tokens.
pub const USUAL_TOKENS: usize = 32_768;
/// Takes the place of `--fit-ctx` under `--fit off`.
const FEWEST_TOKENS: usize = 1024;
/// The defaults for `--ubatch-size`, best first. MLA's expanded form and the experts gain from large
/// chunks, but those take memory.
const GPU_STEP_ROWS: &[usize] = &[2048, 1024, 512];
const CPU_STEP_ROWS: &[usize] = &[1024, 512];
/// With some layers on the CPU, a chunk is slow, and is not cut by layers as it is on the CPU alone.
const MIXED_STEP_ROWS: &[usize] = &[256];

#[derive(Clone)]
pub struct Wishes {
    pub options: EngineOptions,
    pub kv_format: Format,
    /// Whether layers and experts may be moved to make the model fit.
    pub may_fit: bool,
    /// The bytes to leave free on each GPU. The last goes for all further GPUs.
    pub margins: Option<Vec<usize>>,
    /// Whether all the machine's GPUs must be used.
    pub names_gpus: bool,
    /// Each GPU's share of the layers.
    pub shares: Option<Vec<f64>>,
    pub gpu_layers: Option<usize>,
    /// The layers below this one keep their routed experts in host memory.
    pub host_expert_layers: Option<usize>,
    pub kv_tokens: Option<usize>,
    pub fit_tokens: usize,
    /// Whether other models may want the memory that this one leaves.
    pub shares_machine: bool,
    pub step_rows: Option<usize>,
    pub most_step_rows: usize,
}

impl Wishes {
    pub fn of(flags: &Flags, footprint: &Footprint) -> Self {
        let placement = &flags.placement;
        let by_pattern = tensor_patterns::host_expert_layers(
            &placement.override_tensor,
            &footprint.expert_bytes(),
        );
        let by_flags = if placement.cpu_moe { Some(usize::MAX) } else { placement.n_cpu_moe };
        let margins = placement.fit_target.concat().into_iter().map(|mib| (mib as usize) << 20);
        let is_reference = flags.cpu_kernels == Kernels::Reference;
        Self {
            options: EngineOptions::of(flags),
            kv_format: if is_reference { Reference::CACHE_FORMAT } else { Cpu::CACHE_FORMAT },
            may_fit: placement.fit,
            margins: Some(Vec::from_iter(margins)).filter(|margins| !margins.is_empty()),
            names_gpus: !placement.named_gpus().is_empty(),
            shares: placement.shares(),
            gpu_layers: placement.n_gpu_layers,
            host_expert_layers: by_flags.max(positive(by_pattern)),
            kv_tokens: positive(flags.ctx_size),
            shares_machine: flags.as_child.is_some(),
            fit_tokens: placement.fit_ctx.max(1) as usize,
            step_rows: flags.ubatch_size.map(NonZeroU32::get).and_then(positive),
            most_step_rows: flags.batch_size.get() as usize,
        }
    }

    /// Whether running on the CPU alone would go against the flags.
    pub fn need_a_gpu(&self) -> bool {
        !self.may_fit
            || self.names_gpus
            || self.shares.is_some()
            || self.gpu_layers.or(self.host_expert_layers).is_some()
    }

    /// The fewest tokens of KV cache that will do, and as many as a placement should have room for.
    pub fn tokens(&self, model_context: usize) -> [usize; 2] {
        let longest = self.options.longest(model_context);
        let fewest = longest.min(if self.may_fit { self.fit_tokens } else { FEWEST_TOKENS });
        let wanted = if self.options.max_model_len.is_some() { longest } else { USUAL_TOKENS };
        self.kv_tokens.map_or([fewest, wanted.clamp(fewest, longest)], |tokens| [tokens; 2])
    }

    /// The sizes of step to try, best first, if so many of all `layers` are on the CPU.
    pub fn step_sizes(&self, cpu_layers: usize, layers: usize) -> Vec<usize> {
        let defaults = match cpu_layers {
            0 => GPU_STEP_ROWS,
            _ if cpu_layers == layers => CPU_STEP_ROWS,
            _ => MIXED_STEP_ROWS,
        };
        let sizes = self.step_rows.map_or(defaults.into(), |rows| vec![rows]);
        sizes.into_iter().map(|rows| rows.min(self.most_step_rows)).collect()
    }
}
