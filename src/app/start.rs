//! From flags to a running engine: the model, its device, its draft block and its cache.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::{
    card::Card,
    flags::{DeviceChoice, Flags, Kernels, Speculation, positive},
    machine::{Memory, default_threads, gigabytes},
};
use crate::{
    backend::{
        Backend, PAGE_TOKENS,
        cpu::{Cpu, InstructionSet, Stopwatch},
        reference::Reference,
    },
    engine::{Capacity, Engine},
    model::{Blueprint, Footprint, Weights},
    weights::{Checkpoint, hub},
    worker::ModelWorker,
};

const DEFAULT_SLOTS: usize = 16;

/// An opened model, and what the user called it.
pub struct Model {
    pub typed: String,
    pub checkpoint: Checkpoint,
    pub blueprint: Blueprint,
}

impl Model {
    pub fn open(flags: &Flags) -> Result<Self> {
        match &flags.model_and_repository() {
            (Some(path), None) => Self::at(path, path.display().to_string()),
            (None, Some(name)) => {
                let (file, token) = (flags.hf_file.as_deref(), flags.hf_token.as_deref());
                let path = hub::fetch(hub::Wanted { name, file, token, offline: flags.offline });
                Self::at(&path.context(name.clone())?, name.clone())
            }
            (Some(_), Some(_)) => bail!("give either -m or -hf, not both"),
            (None, None) => bail!("no model: give -m PATH or -hf OWNER/REPO (see --help)"),
        }
    }

    fn at(path: &Path, typed: String) -> Result<Self> {
        Self::new(Checkpoint::open(path).context(typed.clone())?, typed)
    }

    pub fn new(checkpoint: Checkpoint, typed: String) -> Result<Self> {
        Ok(Self {
            blueprint: Blueprint::of(&checkpoint).context(typed.clone())?,
            typed,
            checkpoint,
        })
    }
}

/// What can time a device's ops.
pub enum Meter {
    Card(Card),
    Host(Stopwatch),
}

pub struct Started {
    pub engine: Engine,
    pub capacity: Capacity,
    pub footprint: Footprint,
    pub meter: Option<Meter>,
    pub can_draft: bool,
    pub summary: String,
}

/// What is to be loaded, on whichever device.
pub struct Plan<'a> {
    pub flags: &'a Flags,
    pub model: &'a Model,
    draft: Option<&'a Model>,
    pub footprint: Footprint,
    pub step_rows: usize,
}

pub fn start(flags: &Flags, model: &Model) -> Result<Started> {
    let wants_drafts = flags.spec_type != Some(Speculation::None) && flags.spec_draft_n_max > 0;
    let separate = flags.spec_draft_model.as_ref().filter(|_| wants_drafts);
    let separate = separate.map(|path| Model::at(path, path.display().to_string())).transpose()?;
    let own = (wants_drafts && model.blueprint.has_draft_block(&model.checkpoint)).then_some(model);
    let draft = separate.as_ref().or(own);
    let footprint =
        Footprint::of(&model.blueprint, &model.checkpoint, draft.map(|draft| &draft.checkpoint));
    let step_rows = flags.batch_size.min(flags.ubatch_size).get() as usize;
    let plan = Plan { flags, model, draft, footprint, step_rows };

    let wants_cpu =
        flags.n_gpu_layers.as_deref() == Some("0") || flags.cpu_kernels == Kernels::Reference;
    let card = match flags.device {
        DeviceChoice::Cuda(_) if wants_cpu => {
            bail!("--device cuda cannot go with -ngl 0 or the reference kernels")
        }
        DeviceChoice::Cuda(index) => Ok(Some(Card::open(index, flags).context("--device cuda")?)),
        DeviceChoice::Auto if !wants_cpu => Card::open(0, flags).map(Some),
        DeviceChoice::Auto | DeviceChoice::Cpu => Ok(None),
    };
    let started = match &card {
        Ok(Some(card)) => card.start(&plan),
        _ => start_on_host(&plan),
    }?;
    // Only now, so that a model that does not load gives just its one line.
    if let Err(reason) = &card {
        tracing::info!("running on the CPU: {reason:#}");
    }
    if wants_drafts && flags.spec_type.is_some() && draft.is_none() {
        tracing::warn!("{} has no draft block, so speculation is off", model.typed);
    }
    Ok(Started { meter: card.ok().flatten().map(Meter::Card).or(started.meter), ..started })
}

fn start_on_host(plan: &Plan) -> Result<Started> {
    plan.check_host_memory(plan.footprint.fixed + plan.footprint.experts.iter().sum::<usize>())?;
    if plan.flags.cpu_kernels == Kernels::Reference {
        return plan.run_on(Reference, "reference kernels", Memory::measure);
    }
    let cpu = cpu(plan.flags)?;
    let (device, meter) = (cpu.describe(), Some(Meter::Host(cpu.stopwatch())));
    Ok(Started { meter, ..plan.run_on(cpu, &device, Memory::measure)? })
}

pub fn cpu(flags: &Flags) -> Result<Cpu> {
    let instructions = match flags.cpu_kernels {
        Kernels::Auto | Kernels::Reference => None,
        Kernels::Avx512 => Some(InstructionSet::Avx512),
        Kernels::Avx2 => Some(InstructionSet::Avx2),
        Kernels::Portable => Some(InstructionSet::Portable),
    };
    Cpu::new(positive(flags.threads).unwrap_or_else(default_threads), instructions)
}

impl Plan<'_> {
    pub fn check_host_memory(&self, weights: usize) -> Result<()> {
        let (typed, memory) = (&self.model.typed, Memory::measure()?.total);
        ensure!(
            weights <= memory,
            "{typed}: the weights need {}, but there is only {} of memory",
            gigabytes(weights),
            gigabytes(memory)
        );
        Ok(())
    }

    /// `memory` is asked what there is for the cache, once the weights are in.
    pub fn run_on<B: Backend>(
        &self,
        backend: B,
        device: &str,
        memory: impl FnOnce() -> Result<Memory>,
    ) -> Result<Started> {
        let (flags, Model { typed, checkpoint, blueprint }) = (self.flags, self.model);
        let mut weights = Weights::load(backend, blueprint, checkpoint).context(typed.clone())?;
        let (mut depths, mut speculation) = (0..=0, "no speculation".to_owned());
        if let Some(draft) = self.draft {
            weights.load_draft(&draft.checkpoint, checkpoint).context(draft.typed.clone())?;
            depths = flags.spec_draft_n_min.min(flags.spec_draft_n_max).into()
                ..=flags.spec_draft_n_max.into();
            speculation = format!("MTP with {} to {} drafts", depths.start(), depths.end());
        }

        let slots = positive(flags.parallel).unwrap_or(DEFAULT_SLOTS);
        let longest =
            flags.max_model_len.map_or(usize::MAX, |len| len.get() as usize).min(blueprint.context);
        let useful = slots.max(DEFAULT_SLOTS) * longest;
        let tokens =
            memory()?.cache_tokens(positive(flags.ctx_size), useful, weights.page_bytes())?;
        let (pages, context) = (tokens.div_ceil(PAGE_TOKENS), longest.min(tokens));
        let summary = format!(
            "{}, {device}, {slots} slots, {tokens} tokens of cache ({}), {context} per request, {speculation}",
            blueprint.family,
            gigabytes(pages * weights.page_bytes()),
        );
        let capacity = Capacity { slots, pages, step_rows: self.step_rows, context };
        let engine = Engine::start(
            Box::new(ModelWorker::new(weights.with_cache(pages)?)),
            capacity,
            depths,
        )?;
        Ok(Started {
            engine,
            capacity,
            footprint: self.footprint.clone(),
            meter: None,
            can_draft: self.draft.is_some(),
            summary,
        })
    }
}
