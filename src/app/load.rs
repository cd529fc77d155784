//! Builds the service from the flags: model, tokenizer, template and engine.
//! An error names the file as it was typed.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, ensure};

use super::{
    defaults,
    devices::Devices,
    embedding_flags,
    encoder::EncoderModel,
    engine_options::EngineOptions,
    find_model::{Found, find_model},
    flags::{Flags, seconds},
    model::Model,
    start::{Started, start},
};
use crate::{
    api::{ModelCard, ModelFacts, Queue, Runner, Service, Task},
    engine::{Limits, SchedulerConfig},
    model::FAMILIES,
    text::{CHATML, ChatTemplate, Grammars},
    weights::{Checkpoint, read_text},
};

pub fn load(flags: &Flags) -> Result<Service> {
    let devices = Devices::open(flags)?;
    match find_model(flags, &devices)? {
        Found::Decoder(model) => load_decoder(flags, &model, devices),
        Found::Encoder(model) => load_encoder(flags, &model),
    }
}

fn load_decoder(flags: &Flags, model: &Model, devices: Devices) -> Result<Service> {
    let Model { typed, checkpoint, family, config, .. } = model;
    let assets = checkpoint.text().context(typed.clone())?;
    let template = match template_override(flags)? {
        Some((origin, source)) => ChatTemplate::new(assets, Some(&source)).context(origin),
        None => {
            let built_in = family.chat_template.filter(|_| assets.chat_template.is_none());
            ChatTemplate::new(assets, built_in).context(typed.clone())
        }
    }?;
    let defaults = defaults::for_requests(flags, Some(model))?;
    let tokenizer = Arc::new(model.tokenizer()?);
    let pooling = embedding_flags::pooling(flags, checkpoint, None).context(typed.clone())?;
    let is_for_embeddings = checkpoint.sentences()?.pooling.is_some();

    let Started { engine, summary, .. } = start_engine(flags, model, devices)?;
    let SchedulerConfig { slots, context, .. } = engine.config.scheduler;
    tracing::info!("loaded {typed}: {summary}");
    if assets.chat_template.is_none()
        && flags.chat_template.is_none()
        && flags.chat_template_file.is_none()
        && !is_for_embeddings
    {
        tracing::warn!("the model has no chat template; using a built-in one");
    }
    // The engine keeps one position of every sequence for the answer.
    let rules =
        |pooling| embedding_flags::rules(flags, checkpoint, pooling, [config.hidden, context - 1]);
    let facts = facts(checkpoint, [context, config.context, config.vocabulary, config.hidden]);
    Ok(Service {
        runner: Runner::Decoder(engine),
        generates: model.generates,
        embedding: pooling.map(rules).transpose()?,
        queue: Queue::new(slots + usize::from(flags.max_queue)),
        choice_metrics: Arc::default(),
        stall_timeout: seconds(flags.stall_timeout),
        grammars: Grammars::new(Arc::clone(&tokenizer)),
        tokenizer,
        template,
        limits: Limits { context, vocabulary: config.vocabulary },
        card: card(flags, typed, Task::of(pooling.filter(|_| is_for_embeddings)), facts),
        model_path: typed.clone(),
        defaults,
    })
}

fn load_encoder(flags: &Flags, model: &EncoderModel) -> Result<Service> {
    let EncoderModel { typed, checkpoint, config, pooling } = model;
    let (tokenizer, context) = (Arc::new(model.tokenizer()?), model.context(flags));
    let rules = embedding_flags::rules(flags, checkpoint, *pooling, [config.hidden, context])
        .context(typed.clone())?;
    let (worker, summary) = model.start(flags)?;
    tracing::info!("loaded {typed}: {summary}");
    let facts = facts(checkpoint, [context, config.context, config.vocabulary, config.hidden]);
    Ok(Service {
        runner: Runner::Encoder(worker),
        generates: false,
        embedding: Some(rules),
        queue: Queue::new(EngineOptions::of(flags).slots + usize::from(flags.max_queue)),
        choice_metrics: Arc::default(),
        stall_timeout: seconds(flags.stall_timeout),
        grammars: Grammars::new(Arc::clone(&tokenizer)),
        tokenizer,
        template: ChatTemplate::new(checkpoint.text()?, Some(CHATML))?,
        limits: Limits { context, vocabulary: config.vocabulary },
        card: card(flags, typed, Task::of(Some(*pooling)), facts),
        model_path: typed.clone(),
        defaults: defaults::for_requests(flags, None)?,
    })
}

fn facts(checkpoint: &Checkpoint, [n_ctx, n_ctx_train, n_vocab, n_embd]: [usize; 4]) -> ModelFacts {
    ModelFacts {
        n_ctx,
        n_ctx_train,
        n_vocab,
        n_embd,
        n_params: checkpoint.parameters(),
        size: checkpoint.bytes(),
    }
}

fn card(flags: &Flags, typed: &str, task: Task, facts: ModelFacts) -> ModelCard {
    let file_name = flags.model.as_ref().and_then(|path| path.file_name());
    let name =
        file_name.map_or_else(|| typed.to_owned(), |name| name.to_string_lossy().into_owned());
    let id = flags.alias.iter().find(|alias| !alias.is_empty()).cloned().unwrap_or(name);
    ModelCard::new(id, flags.alias.clone(), task, facts)
}

fn start_engine(flags: &Flags, model: &Model, devices: Devices) -> Result<Started> {
    #[cfg(feature = "scripted")]
    if let Some(script) = flags.script.clone() {
        return super::scripted::start(script, flags, model);
    }
    start(flags, model, devices)
}

/// A template from the flags, and what to call it.
fn template_override(flags: &Flags) -> Result<Option<(String, String)>> {
    if let Some(path) = &flags.chat_template_file {
        let origin = path.display().to_string();
        return Ok(Some((origin.clone(), read_text(path).context(origin)?)));
    }
    let Some(given) = flags.chat_template.as_deref() else { return Ok(None) };
    let of_families =
        FAMILIES.iter().filter_map(|family| Some((family.name, family.chat_template?)));
    let built_in = BTreeMap::from_iter(of_families.chain([("chatml", CHATML)]));
    let source = built_in.get(given).copied().unwrap_or(given);
    ensure!(
        source.contains('{'),
        "--chat-template takes Jinja source, or one of the names {}",
        Vec::from_iter(built_in.into_keys()).join(" and ")
    );
    Ok(Some(("--chat-template".to_owned(), source.to_owned())))
}
