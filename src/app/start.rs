//! Starts the engine: chooses a device, loads the weights, and sizes the KV cache to what is left.

use anyhow::{Context, Result, bail, ensure};

use super::{
    engine_options::EngineOptions,
    flags::{DeviceChoice, Flags, Kernels, Speculation, positive},
    gpu::Gpu,
    machine::{MemoryBudget, default_threads, gigabytes},
    memory_plan::{KvCachePlan, plan_gpu, plan_kv_cache},
    model::Model,
    prompt_cache, tensor_patterns,
};
use crate::{
    backend::{
        Backend,
        cpu::{Cpu, InstructionSet, Profiler},
        reference::Reference,
    },
    engine::{Engine, EngineConfig, KvCacheCapacity, SchedulerConfig, SpeculationConfig},
    model::{Footprint, Placement, RowCost, Weights},
    progress,
    prompt_cache::DiskCache,
    worker::{ModelWorker, StepLimits},
};

/// The CPU's default for `SchedulerConfig::shared_prompt_rows`. A full chunk through all layers takes
/// seconds there, and would stall every other request for as long.
const CPU_SHARED_PROMPT_ROWS: usize = 128;

/// How steps are run on a device. `SchedulerConfig` explains the first three fields.
struct Pacing {
    shared_prompt_rows: usize,
    layers: usize,
    row_cost: RowCost,
    /// Whether the largest step's memory is allocated at start.
    allocates_early: bool,
}

/// The profiler of the device in use, for `xingserve bench`.
pub enum Meter {
    Gpu(Gpu),
    Host(Profiler),
}

pub struct Started {
    pub engine: Engine,
    pub meter: Option<Meter>,
    /// One line for the log.
    pub summary: String,
}

/// What is to be started, on whichever device.
struct Startup<'a> {
    model: &'a Model,
    /// The file that the MTP heads come from, if MTP is on.
    mtp: Option<&'a Model>,
    options: EngineOptions,
    footprint: Footprint,
}

pub fn start(flags: &Flags, model: &Model) -> Result<Started> {
    let (mut options, separate) = (EngineOptions::of(flags), Model::open_mtp_file(flags)?);
    let wants_cpu =
        flags.n_gpu_layers.as_deref() == Some("0") || flags.cpu_kernels == Kernels::Reference;
    let gpu = match flags.device {
        DeviceChoice::Cuda(_) if wants_cpu => {
            bail!("--device cuda cannot go with -ngl 0 or the reference kernels")
        }
        DeviceChoice::Cuda(index) => Some(Ok(Gpu::open(index, flags).context("--device cuda")?)),
        DeviceChoice::Auto if !wants_cpu => Some(Gpu::open(0, flags)),
        DeviceChoice::Auto | DeviceChoice::Cpu => None,
    };
    if !matches!(gpu, Some(Ok(_))) {
        options = options.for_cpu(flags);
    }
    if let Some(Err(reason)) = gpu.as_ref().filter(|_| Gpu::has_driver()) {
        // This cannot wait until the model has loaded: the user expects the GPU to be used.
        tracing::warn!("running on the CPU: {reason:#}");
    }
    let mtp = model.mtp_source(separate.as_ref(), flags);
    let measure = |options: EngineOptions| {
        let (mtp, size) = (mtp.map(|mtp| &mtp.checkpoint), options.kv_cache_size(&model.config));
        Footprint::of(&model.config, &model.checkpoint, mtp, size)
    };
    let by_pattern =
        tensor_patterns::host_expert_layers(&flags.override_tensor, &measure(options).experts);
    options.host_expert_layers = options.host_expert_layers.max(by_pattern);
    while let Some(Ok(gpu)) = &gpu
        && let Some(smaller) = options.with_smaller_steps(flags)
        && !plan_gpu(options, &measure(options), gpu.overhead_bytes(), gpu.free_bytes()?)
            .is_ok_and(|plan| !plan.wants_smaller_steps)
    {
        options = smaller;
    }
    let footprint = measure(options);
    let has_all_by_pattern = footprint.experts[by_pattern..].iter().all(|&bytes| bytes == 0);
    let startup = Startup { model, mtp, options, footprint };
    // Other notices are logged only after loading, so that a failed load prints just its error.
    let started = match gpu {
        Some(Ok(gpu)) => startup.on_gpu(gpu, flags),
        Some(Err(reason)) if !Gpu::has_driver() => {
            startup.on_host(flags).inspect(|_| tracing::info!("running on the CPU: {reason:#}"))
        }
        _ => startup.on_host(flags),
    }?;
    if flags.spec_draft_model.is_some() && options.most_mtp_drafts == 0 {
        tracing::warn!("MTP is off, so -md is not used");
    }
    if options.most_mtp_drafts > 0 && !flags.spec_type.is_empty() && mtp.is_none() {
        tracing::warn!("{} has no MTP head, so MTP is off", model.typed);
    }
    if flags.spec_type.contains(&Speculation::Unsupported) {
        tracing::warn!("--spec-type: only draft-mtp and the ngram types are supported and used");
    }
    match by_pattern {
        _ if flags.override_tensor.is_empty() => {}
        0 => tracing::warn!("-ot has no effect: it can only keep routed experts on the CPU"),
        _ if has_all_by_pattern => tracing::info!("-ot is read as --cpu-moe"),
        layers => tracing::info!("-ot is read as --n-cpu-moe {layers}"),
    }
    if flags.slot_save_path.is_some() {
        tracing::warn!("--slot-save-path has no effect: slots cannot be saved or restored");
    }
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

impl Startup<'_> {
    fn on_host(&self, flags: &Flags) -> Result<Started> {
        let (bytes, before) =
            (self.footprint.weights() + self.footprint.up_projections, MemoryBudget::measure()?);
        self.check_host_memory(bytes)?;
        let pacing = Pacing {
            shared_prompt_rows: CPU_SHARED_PROMPT_ROWS,
            layers: self.model.config.layers.len(),
            row_cost: RowCost::of(&self.model.config),
            allocates_early: false,
        };
        if flags.cpu_kernels == Kernels::Reference {
            let disk = self.open_disk(flags, "reference")?;
            let weights = self.load(Placement::on(Reference))?;
            return self.run(
                weights,
                before.after_loading(bytes)?,
                "reference kernels",
                pacing,
                disk,
            );
        }
        let cpu = cpu(flags)?;
        let (device, meter) = (cpu.describe(), Some(Meter::Host(cpu.profiler())));
        let disk = self.open_disk(flags, &cpu.arithmetic())?;
        let weights = self.load(Placement::on(cpu))?;
        Ok(Started {
            meter,
            ..self.run(weights, before.after_loading(bytes)?, &device, pacing, disk)?
        })
    }

    fn on_gpu(&self, gpu: Gpu, flags: &Flags) -> Result<Started> {
        let plan = plan_gpu(self.options, &self.footprint, gpu.overhead_bytes(), gpu.free_bytes()?)
            .with_context(|| format!("{} does not fit on {}", self.model.typed, gpu.name()))?;
        self.check_host_memory(plan.on_host)?;
        let (cpu, mut device) = (cpu(flags)?, format!("CUDA on {}", gpu.name()));
        if plan.on_host > 0 {
            device += &format!(
                " with {} of experts on the CPU ({})",
                gigabytes(plan.on_host),
                cpu.describe()
            );
        }
        let host_expert_layers = self.options.host_expert_layers;
        let host = (plan.on_host > 0).then(|| (plan.on_host, cpu.arithmetic()));
        let disk = self.open_disk(flags, &format!("{}, {host:?}", gpu.arithmetic()))?;
        let weights =
            self.load(Placement { host_expert_layers, ..Placement::on(gpu.backend(cpu)) })?;
        let spare = gpu.free_bytes()?.saturating_sub(plan.working);
        let memory = MemoryBudget { total: spare, free: spare, spare };
        // A whole chunk is quick on a GPU, and suspending it would copy its residual to the host.
        let pacing = Pacing {
            shared_prompt_rows: self.options.step_rows,
            layers: 1,
            row_cost: RowCost::FLAT,
            allocates_early: true,
        };
        let started = self.run(weights, memory, &device, pacing, disk)?;
        Ok(Started { meter: Some(Meter::Gpu(gpu)), ..started })
    }

    /// `arithmetic` names all that determines how the device rounds.
    fn open_disk(&self, flags: &Flags, arithmetic: &str) -> Result<Option<DiskCache>> {
        let size = self.options.kv_cache_size(&self.model.config);
        let ring_bytes = self.footprint.rings / size.rings.max(1);
        let device = format!("{arithmetic}, Q8_0 {}, rings of {ring_bytes}", size.is_q8_0);
        prompt_cache::open(flags, self.model, self.mtp, &device)
    }

    fn check_host_memory(&self, weights: usize) -> Result<()> {
        let (typed, memory) = (&self.model.typed, MemoryBudget::measure()?.total);
        ensure!(
            weights <= memory,
            "{typed}: the weights need {}, but this process can have only {} of memory",
            gigabytes(weights),
            gigabytes(memory)
        );
        Ok(())
    }

    fn load<B: Backend>(&self, placement: Placement<B>) -> Result<Weights<B>> {
        let Model { typed, checkpoint, config, .. } = self.model;
        let bar = progress::begin("reading layers", config.layers.len() as u64, "{pos}/{len}");
        let mut weights =
            Weights::load(placement, config, checkpoint, || bar.inc(1)).context(typed.clone())?;
        if let Some(mtp) = self.mtp {
            weights.load_mtp(&mtp.checkpoint, checkpoint).context(mtp.typed.clone())?;
        }
        Ok(weights)
    }

    /// `memory` is what the weights have left. `shared_prompt_rows` is the device's default.
    fn run<B: Backend>(
        &self,
        weights: Weights<B>,
        memory: MemoryBudget,
        device: &str,
        Pacing { shared_prompt_rows, layers, row_cost, allocates_early }: Pacing,
        disk: Option<DiskCache>,
    ) -> Result<Started> {
        let (options, model) = (self.options, &self.model.config);
        let kv = plan_kv_cache(
            options,
            model,
            weights.kv_cache_bytes(options.kv_cache_size(model)),
            memory,
        )?;
        if let Some(warning) = &kv.warning {
            tracing::warn!("{warning}");
        }
        let config = EngineConfig {
            scheduler: SchedulerConfig {
                slots: options.slots,
                step_rows: options.step_rows,
                shared_prompt_rows: options.shared_prompt_rows.unwrap_or(shared_prompt_rows),
                context: kv.context,
                layers,
                row_cost,
            },
            kv_cache: KvCacheCapacity { pages: kv.size.pages, rings: kv.size.rings },
            speculation: options.speculation(model, self.mtp.is_some()),
        };
        let summary = self.summary(device, &kv, &config.speculation);
        let mut worker = ModelWorker::new(weights.with_kv_cache(kv.size)?);
        if allocates_early {
            let (rows, sequences) = (options.step_rows, options.slots);
            worker.allocate_for(StepLimits { rows, sequences, context: kv.context }).with_context(
                || {
                    format!(
                        "cannot make room for steps of {rows} tokens; try a smaller -ub, -np or -c"
                    )
                },
            )?;
        }
        Ok(Started { engine: Engine::start(Box::new(worker), config, disk)?, meter: None, summary })
    }

    fn summary(&self, device: &str, kv: &KvCachePlan, speculation: &SpeculationConfig) -> String {
        let mtp =
            format!("MTP with {} to {} drafts", speculation.mtp.start(), speculation.mtp.end());
        let drafts = match (speculation.uses_mtp(), speculation.most_looked_up > 0) {
            (true, true) => mtp + " and prompt lookup",
            (true, false) => mtp,
            (false, true) => "prompt lookup".to_owned(),
            (false, false) => "no speculation".to_owned(),
        };
        format!(
            "{}, {device}, {} slots, {} tokens of {}KV cache ({}), {} per request, {drafts}",
            self.model.family.name,
            self.options.slots,
            kv.tokens,
            if kv.size.is_q8_0 { "Q8_0 " } else { "" },
            gigabytes(kv.bytes),
            kv.context,
        )
    }
}
