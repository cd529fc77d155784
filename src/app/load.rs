//! From flags to a running engine. An error names the file as it was typed.

use std::{fmt::Display, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish};

use super::{
    flags::{Flags, Kernels, Speculation},
    machine::{Memory, default_threads, gigabytes},
};
use crate::{
    api::{
        ApiError, Body, Defaults, ModelCard, ModelFacts, ReasoningFormat, SamplerChoices, Service,
    },
    backend::{
        Backend, PAGE_TOKENS,
        cpu::{Cpu, InstructionSet},
        reference::Reference,
    },
    engine::{Capacity, Engine, Limits},
    model::{Blueprint, Weights},
    text::{ChatTemplate, Tokenizer},
    weights::{Checkpoint, hub, read_text},
    worker::ModelWorker,
};

const DEFAULT_SLOTS: usize = 16;

/// An opened model, and what the user called it.
struct Model {
    typed: String,
    checkpoint: Checkpoint,
    blueprint: Blueprint,
}

pub fn load(flags: &Flags) -> Result<Service> {
    let (typed, path) = locate(flags)?;
    let checkpoint = Checkpoint::open(&path).context(typed.clone())?;
    let model =
        Model { blueprint: Blueprint::of(&checkpoint).context(typed.clone())?, typed, checkpoint };
    let Model { typed, checkpoint, blueprint } = &model;
    let assets = checkpoint.text().context(typed.clone())?;
    let template = match template_override(flags)? {
        Some((origin, source)) => ChatTemplate::new(assets, Some(&source)).context(origin),
        None => ChatTemplate::new(assets, None).context(typed.clone()),
    }?;
    let defaults = request_defaults(flags, &model)?;

    let spinner = ProgressBar::new_spinner().with_message(format!("loading {typed}"));
    let spinner = spinner.with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(200));
    let Started { engine, capacity, summary } = start_on_chosen_backend(flags, &model)?;
    // After the weights, whose shapes vouch for the size of the vocabulary.
    let tokenizer = Tokenizer::new(assets, blueprint.vocabulary).context(typed.clone())?;
    drop(spinner);
    tracing::info!("loaded {typed}: {summary}");
    if assets.chat_template.is_none()
        && flags.chat_template.is_none()
        && flags.chat_template_file.is_none()
    {
        tracing::warn!("the model has no chat template; using ChatML");
    }

    let facts = ModelFacts {
        n_ctx: capacity.context,
        n_ctx_train: blueprint.context,
        n_vocab: blueprint.vocabulary,
        n_embd: blueprint.hidden,
        n_params: checkpoint.parameters(),
        size: checkpoint.bytes(),
    };
    let file_name = flags.model.as_ref().and_then(|path| path.file_name());
    let name = file_name.map_or_else(|| typed.clone(), |name| name.to_string_lossy().into_owned());
    let id = flags.alias.iter().find(|alias| !alias.is_empty()).cloned().unwrap_or(name);
    Ok(Service {
        engine,
        tokenizer: Arc::new(tokenizer),
        template,
        limits: Limits { context: capacity.context, vocabulary: blueprint.vocabulary },
        pool_pages: capacity.pages,
        card: ModelCard::new(id, flags.alias.clone(), facts),
        defaults,
    })
}

fn locate(flags: &Flags) -> Result<(String, PathBuf)> {
    match (&flags.model, &flags.hf_repo) {
        (Some(path), None) => Ok((path.display().to_string(), path.clone())),
        (None, Some(name)) => {
            let (file, token) = (flags.hf_file.as_deref(), flags.hf_token.as_deref());
            let path = hub::fetch(hub::Wanted { name, file, token, offline: flags.offline });
            Ok((name.clone(), path.context(name.clone())?))
        }
        (Some(_), Some(_)) => bail!("give either -m or -hf, not both"),
        (None, None) => bail!("no model: give -m PATH or -hf OWNER/REPO (see --help)"),
    }
}

/// A template from the flags, and what to call it.
fn template_override(flags: &Flags) -> Result<Option<(String, String)>> {
    if let Some(path) = &flags.chat_template_file {
        let origin = path.display().to_string();
        return Ok(Some((origin.clone(), read_text(path).context(origin)?)));
    }
    let source = flags.chat_template.clone();
    ensure!(
        source.as_ref().is_none_or(|source| source.contains('{')),
        "--chat-template takes Jinja source, not a name"
    );
    Ok(source.map(|source| ("--chat-template".to_owned(), source)))
}

fn request_defaults(flags: &Flags, model: &Model) -> Result<Defaults> {
    fn blame(origin: impl Display) -> impl FnOnce(ApiError) -> anyhow::Error {
        move |error| anyhow!("{origin}: {}", error.error.message)
    }
    let publishers = Body::new(model.checkpoint.sampling.clone()).read();
    let sampler = publishers
        .and_then(|fields| SamplerChoices::default().overlay(fields))
        .map_err(blame(&model.typed))?;
    let mut template_variables = flags.chat_template_kwargs.clone().unwrap_or_default();
    if let Some(thinks) = flags.reasoning.or((flags.reasoning_budget == 0).then_some(false)) {
        template_variables.insert("enable_thinking".to_owned(), thinks.into());
    }
    Ok(Defaults {
        sampler: sampler.overlay(flags.sampler.clone()).map_err(blame("the sampler flags"))?,
        max_tokens: flags.n_predict.try_into().unwrap_or(usize::MAX),
        template_variables,
        split_reasoning: flags.reasoning_format != ReasoningFormat::None,
        reuse_prefix: !flags.no_cache_prompt,
        keep_alive: positive(flags.sse_ping_interval)
            .map(|seconds| Duration::from_secs(seconds as u64)),
    })
}

/// llama-server's way to ask for a default is 0 or -1.
fn positive(number: impl TryInto<usize>) -> Option<usize> {
    number.try_into().ok().filter(|&number| number > 0)
}

struct Started {
    engine: Engine,
    capacity: Capacity,
    summary: String,
}

fn start_on_chosen_backend(flags: &Flags, model: &Model) -> Result<Started> {
    let instructions = match flags.cpu_kernels {
        Kernels::Reference => return start(Reference, "reference kernels", flags, model),
        Kernels::Auto => None,
        Kernels::Avx512 => Some(InstructionSet::Avx512),
        Kernels::Avx2 => Some(InstructionSet::Avx2),
        Kernels::Portable => Some(InstructionSet::Portable),
    };
    let cpu = Cpu::new(positive(flags.threads).unwrap_or_else(default_threads), instructions)?;
    let device = cpu.describe();
    start(cpu, &device, flags, model)
}

fn start<B: Backend>(backend: B, device: &str, flags: &Flags, model: &Model) -> Result<Started> {
    let Model { typed, checkpoint, blueprint } = model;
    let (size, memory) = (checkpoint.bytes(), Memory::measure()?.total);
    ensure!(
        size <= memory,
        "{typed}: the weights need {}, but there is only {} of memory",
        gigabytes(size),
        gigabytes(memory)
    );
    let wants_drafts = flags.spec_type != Some(Speculation::None) && flags.spec_draft_n_max > 0;
    let separate = flags.spec_draft_model.as_ref().filter(|_| wants_drafts).map(|path| {
        let typed = path.display().to_string();
        Checkpoint::open(path).context(typed.clone()).map(|checkpoint| (typed, checkpoint))
    });
    let separate = separate.transpose()?;
    let own =
        (wants_drafts && blueprint.has_draft_block(checkpoint)).then_some((typed, checkpoint));
    let draft = separate.as_ref().map(|(typed, checkpoint)| (typed, checkpoint)).or(own);

    let mut weights = Weights::load(backend, blueprint, checkpoint).context(typed.clone())?;
    let mut depths = 0..=0;
    if let Some((typed, source)) = draft {
        weights.load_draft(source, checkpoint).context(typed.clone())?;
        depths = flags.spec_draft_n_min.min(flags.spec_draft_n_max).into()
            ..=flags.spec_draft_n_max.into();
    } else if wants_drafts && flags.spec_type.is_some() {
        tracing::warn!("{typed} has no draft block, so speculation is off");
    }

    let capacity = capacity(flags, blueprint, weights.page_bytes())?;
    let summary = format!(
        "{}, {device}, {} slots, {} tokens of cache ({}), {} per request, {}",
        blueprint.family,
        capacity.slots,
        capacity.pages * PAGE_TOKENS,
        gigabytes(capacity.pages * weights.page_bytes()),
        capacity.context,
        if draft.is_some() {
            format!("MTP with {} to {} drafts", depths.start(), depths.end())
        } else {
            "no speculation".to_owned()
        },
    );
    let worker = ModelWorker::new(weights.with_cache(capacity.pages)?);
    Ok(Started { engine: Engine::start(Box::new(worker), capacity, depths)?, capacity, summary })
}

fn capacity(flags: &Flags, blueprint: &Blueprint, page_bytes: usize) -> Result<Capacity> {
    let slots = positive(flags.parallel).unwrap_or(DEFAULT_SLOTS);
    let context =
        flags.max_model_len.map_or(usize::MAX, |len| len.get() as usize).min(blueprint.context);
    let useful = slots.max(DEFAULT_SLOTS) * context;
    let tokens = Memory::measure()?.cache_tokens(positive(flags.ctx_size), useful, page_bytes)?;
    Ok(Capacity {
        slots,
        pages: tokens.div_ceil(PAGE_TOKENS),
        step_rows: flags.batch_size.min(flags.ubatch_size).get() as usize,
        context: context.min(tokens),
    })
}
