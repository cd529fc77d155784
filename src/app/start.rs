//! Starts the engine: plans the placement, loads the weights as planned, and allocates the KV cache.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};

use super::{
    devices::Devices,
    engine_options::EngineOptions,
    fit::Plan,
    flags::{Flags, Kernels, Speculation, positive},
    gpu::Gpu,
    machine::{default_threads, gigabytes},
    model::Model,
    prompt_cache, tensor_patterns,
};
use crate::{
    backend::{
        Backend, PAGE_TOKENS,
        cpu::{Cpu, InstructionSet, Profiler},
        reference::Reference,
    },
    engine::{Engine, EngineConfig, KvCacheCapacity, SchedulerConfig, SpeculationConfig},
    model::{KvCacheSize, Placement, RowCost, Weights},
    progress,
    worker::{DraftModel, ModelWorker, StepLimits},
};

/// The CPU's default for `SchedulerConfig::shared_prompt_rows`. A full chunk through all layers takes
/// seconds there, and would stall every other request for as long.
const CPU_SHARED_PROMPT_ROWS: usize = 128;
/// An estimate of how many rows a GPU computes in the time that the CPU takes for one row's experts.
const HOST_EXPERTS_COST: usize = 8;

/// The profiler of the devices in use, for `xingserve bench`.
pub enum Meter {
    Gpus(Vec<Gpu>),
    Host(Profiler),
}

pub struct Started {
    pub engine: Engine,
    pub meter: Option<Meter>,
    /// One line for the log.
    pub summary: String,
}

/// What is to be started, on whichever devices.
struct Startup<'a> {
    flags: &'a Flags,
    model: &'a Model,
    options: EngineOptions,
    plan: Plan,
}

pub fn start(flags: &Flags, model: &Model, devices: Devices) -> Result<Started> {
    let plan = devices.plan(flags, model)?.context(model.typed.clone())?;
    let Devices { mut gpus, notice } = devices;
    gpus.retain(|gpu| plan.gpus.iter().any(|share| share.number == gpu.number()));
    let startup = Startup { flags, model, options: EngineOptions::of(flags), plan };
    let started = if gpus.is_empty() { startup.on_host() } else { startup.on_gpus(gpus) }?;
    // Notices are logged only after loading, so that a failed load prints just its error.
    if let Some(reason) = notice {
        tracing::info!("running on the CPU: {reason:#}");
    }
    tracing::info!("placed {}", startup.plan);
    if let Some(warning) = &startup.plan.warning {
        tracing::warn!("{warning}");
    }
    startup.log_unused_flags();
    Ok(started)
}

pub fn cpu(flags: &Flags) -> Result<Cpu> {
    let instructions = match flags.cpu_kernels {
        Kernels::Auto | Kernels::Reference => None,
        Kernels::Avx512Vnni => Some(InstructionSet::Avx512Vnni),
        Kernels::Avx512 => Some(InstructionSet::Avx512),
        Kernels::AvxVnni => Some(InstructionSet::AvxVnni),
        Kernels::Avx2 => Some(InstructionSet::Avx2),
        Kernels::Neon => Some(InstructionSet::Neon),
        Kernels::Portable => Some(InstructionSet::Portable),
    };
    Cpu::new(positive(flags.threads).unwrap_or_else(default_threads), instructions)
}

fn load<B: Backend>(model: &Model, placement: Placement<B>) -> Result<Weights<B>> {
    let Model { typed, checkpoint, config, .. } = model;
    let bar = progress::begin("reading layers", config.layers.len() as u64, "{pos}/{len}");
    let mut weights =
        Weights::load(placement, config, checkpoint, || bar.inc(1)).context(typed.clone())?;
    if let Some(mtp) = model.mtp() {
        weights.load_mtp(&mtp.checkpoint, checkpoint).context(mtp.typed.clone())?;
    }
    Ok(weights)
}

impl Startup<'_> {
    fn on_host(&self) -> Result<Started> {
        if self.flags.cpu_kernels == Kernels::Reference {
            return self.run(
                Placement::on(Reference),
                || Reference,
                "reference kernels",
                "reference",
            );
        }
        let cpu = cpu(self.flags)?;
        let (device, arithmetic) = (cpu.describe(), cpu.arithmetic());
        let meter = Some(Meter::Host(cpu.profiler()));
        let sibling = cpu.sibling();
        Ok(Started { meter, ..self.run(Placement::on(cpu), || sibling, &device, &arithmetic)? })
    }

    /// `gpus` are those of the plan.
    fn on_gpus(&self, gpus: Vec<Gpu>) -> Result<Started> {
        let (plan, for_experts) = (&self.plan, cpu(self.flags)?);
        let names = Vec::from_iter(gpus.iter().map(Gpu::name));
        let mut device = format!("CUDA on {}", names.join(" and "));
        // Like GPUs give the bits of one, so only a change of kind is noted.
        let mut arithmetic = Vec::from_iter(
            gpus.iter().zip(&plan.gpus).map(|(gpu, share)| (share.layers.start, gpu.arithmetic())),
        );
        arithmetic.dedup_by(|a, b| a.1 == b.1);
        if plan.host_bytes > 0 {
            let parts = if plan.cpu_layers > 0 { "layers" } else { "experts" };
            device += &format!(" with some {parts} on the CPU ({})", for_experts.describe());
            arithmetic.push((plan.split_layers().end, for_experts.arithmetic()));
        }

        let (for_experts, host_expert_layers) =
            (Arc::new(Mutex::new(for_experts)), plan.host_expert_layers);
        let (last, earlier) = gpus.split_last().context("the plan has no GPU")?;
        let mut placement =
            Placement { host_expert_layers, ..Placement::on(last.backend(&for_experts, None)) };
        if plan.cpu_layers > 0 {
            placement = placement.with_stage(cpu(self.flags)?, plan.cpu_layers);
        }
        let model = &self.model.config;
        let residual_bytes =
            size_of::<f32>() * plan.step_rows * model.residual_streams() * model.hidden;
        for (gpu, share) in earlier.iter().zip(&plan.gpus) {
            placement = placement
                .with_stage(gpu.backend(&for_experts, Some(residual_bytes)), share.layers.len());
        }
        let for_drafts = || last.backend(&for_experts, None);
        let started = self.run(placement, for_drafts, &device, &format!("{arithmetic:?}"))?;
        Ok(Started { meter: Some(Meter::Gpus(gpus)), ..started })
    }

    /// `arithmetic` names all that determines how the devices round. A draft model runs on the last
    /// device, with the back end from `for_drafts`.
    fn run<B: Backend>(
        &self,
        placement: Placement<B>,
        for_drafts: impl FnOnce() -> B,
        device: &str,
        arithmetic: &str,
    ) -> Result<Started> {
        let (plan, options, model) = (&self.plan, self.options, &self.model.config);
        let pages = plan.kv_cache_tokens.div_ceil(PAGE_TOKENS);
        let size = KvCacheSize { pages, ..options.kv_cache_size(model, plan.step_rows) };
        let ring_bytes = size.bytes(model, 0..model.layers.len(), B::CACHE_FORMAT).ring;
        let kind = format!("{arithmetic}, Q8_0 {}, rings of {ring_bytes}", size.is_q8_0);
        let disk = prompt_cache::open(self.flags, self.model, &kind)?;
        let decoder = load(self.model, placement)?.with_kv_cache(size)?;
        let draft_model = self.model.draft_model().map(|draft| -> Result<_> {
            let weights = load(draft, Placement::on(for_drafts()))?;
            let decoder = weights.with_kv_cache(size).context(draft.typed.clone())?;
            Ok(DraftModel::new(decoder, pages, model.vocabulary))
        });
        let (has_mtp, has_draft_model) = (self.model.mtp().is_some(), draft_model.is_some());
        let mut worker = ModelWorker::new(decoder).with_draft_model(draft_model.transpose()?);
        if B::HAS_DRY_RUN {
            let (rows, sequences, context) = (plan.step_rows, options.slots, plan.context);
            worker.allocate_for(StepLimits { rows, sequences, context }).with_context(|| {
                format!("cannot make room for steps of {rows} tokens; try a smaller -ub, -np or -c")
            })?;
        }
        let config = EngineConfig {
            scheduler: self.scheduler(),
            kv_cache: KvCacheCapacity { pages, rings: size.rings },
            speculation: options.speculation(model, has_mtp, has_draft_model),
        };
        let summary = self.summary(device, &config.speculation);
        Ok(Started { engine: Engine::start(Box::new(worker), config, disk)?, meter: None, summary })
    }

    /// Steps must stay short, and what makes them long is the work on the CPU.
    fn scheduler(&self) -> SchedulerConfig {
        let (Plan { cpu_layers, step_rows, context, .. }, model) = (&self.plan, &self.model.config);
        let layers = model.layers.len();
        let (shared_prompt_rows, row_cost) = if *cpu_layers > 0 {
            (CPU_SHARED_PROMPT_ROWS * layers / cpu_layers, RowCost::of(model))
        } else {
            let per_other_row =
                (HOST_EXPERTS_COST * self.plan.split_layers().len()).div_ceil(layers) as f64;
            (*step_rows, RowCost { per_other_row, ..RowCost::FLAT })
        };
        SchedulerConfig {
            slots: self.options.slots,
            step_rows: *step_rows,
            shared_prompt_rows: self.options.shared_prompt_rows.unwrap_or(shared_prompt_rows),
            context: *context,
            // A whole chunk is quick on a GPU, and suspending it would copy its residual to the host.
            layers: if self.plan.gpus.is_empty() { layers } else { 1 },
            row_cost,
        }
    }

    fn summary(&self, device: &str, speculation: &SpeculationConfig) -> String {
        let source = self.model.draft_model().map_or("MTP", |draft| &draft.typed);
        let (fewest, most) = speculation.depth.clone().into_inner();
        let by_model = format!("{source} with {fewest} to {most} drafts");
        let drafts = match (speculation.uses_model(), speculation.most_looked_up > 0) {
            (true, true) => by_model + " and prompt lookup",
            (true, false) => by_model,
            (false, true) => "prompt lookup".to_owned(),
            (false, false) => "no speculation".to_owned(),
        };
        format!(
            "{}, {device}, {} slots, {} tokens of {}KV cache ({}), {} per request, {drafts}",
            self.model.family.name,
            self.options.slots,
            self.plan.kv_cache_tokens,
            if self.options.is_kv_q8_0 { "Q8_0 " } else { "" },
            gigabytes(self.plan.kv_cache_bytes),
            self.plan.context,
        )
    }

    fn log_unused_flags(&self) {
        let Self { flags, model, options, .. } = *self;
        let has_file = flags.spec_draft_model.is_some() || flags.spec_draft_hf.is_some();
        if has_file && options.most_model_drafts == 0 {
            tracing::warn!("MTP and draft models are off, so -md and -hfd are not used");
        }
        let is_named = |kind| !flags.spec_type.is_empty() && flags.most_drafts(kind) > 0;
        if is_named(Speculation::DraftMtp) && model.mtp().is_none() {
            tracing::warn!("{} has no MTP head, so MTP is off", model.typed);
        }
        if is_named(Speculation::DraftSimple) && !has_file {
            tracing::warn!("--spec-type draft-simple needs a draft model, from -md or -hfd");
        }
        if flags.spec_type.contains(&Speculation::Unsupported) {
            tracing::warn!(
                "--spec-type: only draft-mtp, draft-simple and the ngram types are used"
            );
        }
        let (patterns, experts) =
            (&flags.placement.override_tensor, model.sizes().footprint().expert_bytes());
        match tensor_patterns::host_expert_layers(patterns, &experts) {
            _ if patterns.is_empty() => {}
            0 => tracing::warn!("-ot has no effect: it can only keep routed experts on the CPU"),
            layers if experts[layers..].iter().all(|&bytes| bytes == 0) => {
                tracing::info!("-ot is read as --cpu-moe")
            }
            layers => tracing::info!("-ot is read as --n-cpu-moe {layers}"),
        }
        if flags.slot_save_path.is_some() {
            tracing::warn!("--slot-save-path has no effect: slots cannot be saved or restored");
        }
    }
}
