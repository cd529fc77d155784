//! The models that the operator offers: those of `--models-dir`, of `--models-preset` and of the
//! configuration files. Each becomes a command line for its own process.

use std::{
    collections::{BTreeMap, HashSet},
    ffi::OsString,
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{CommandFactory, FromArgMatches};
use rayon::prelude::*;

use super::{
    embedding_flags::task_of,
    flags::{Flags, ListedModel},
    hints, presets,
};
use crate::{
    api::Offer,
    weights::{models_in, read_text},
};

/// These belong to the port. An API key among one model's settings would protect nothing.
const OF_THE_SERVER: [&str; 5] =
    ["--api-key", "--models-", "--listed-model", "--as-child", "--config"];

/// `arguments` are the server's own, which apply to every model and beat its settings, as in llama-server.
pub fn offers(flags: &Flags, arguments: &[OsString]) -> Result<Vec<Offer>> {
    ensure!(
        flags.model.is_none() && flags.hf_repo.is_none(),
        "give either one model, with -m or -hf, or several, with --models-dir, --models-preset or [models]"
    );
    let mut models = BTreeMap::<String, Vec<OsString>>::new();
    if let Some(folder) = &flags.models_dir {
        for (name, path) in
            models_in(folder).with_context(|| format!("--models-dir {}", folder.display()))?
        {
            models.insert(name, vec!["--model".into(), path.into()]);
        }
    }
    let mut listed = flags.models.clone();
    if let Some(path) = &flags.models_preset {
        let names =
            Vec::from_iter(models.keys().chain(listed.iter().map(|model| &model.name)).cloned());
        let read = read_text(path).and_then(|text| presets::read(&text, &names));
        listed.extend(read.with_context(|| path.display().to_string())?);
    }
    for ListedModel { name, arguments } in listed {
        let own = models.entry(name).or_default();
        if arguments.iter().any(|argument| argument.starts_with("--hf-repo=")) {
            own.clear();
        }
        own.extend(arguments.into_iter().map(OsString::from));
    }
    ensure!(
        !models.is_empty(),
        "there is no model: --models-dir needs GGUF files or model folders"
    );
    let offer = |(name, own): (String, _)| {
        offer(&name, own, arguments).with_context(|| format!("model {name}"))
    };
    let offers: Vec<Offer> = models.into_par_iter().map(offer).collect::<Result<_>>()?;
    let mut names = HashSet::new();
    for name in offers.iter().flat_map(|offer| offer.aliases.iter().chain([&offer.name])) {
        ensure!(names.insert(name), "two models are called {name}");
    }
    Ok(offers)
}

fn offer(name: &str, mut own: Vec<OsString>, common: &[OsString]) -> Result<Offer> {
    for flag in own.iter().filter_map(|argument| argument.to_str()?.split('=').next()) {
        let is_misplaced = OF_THE_SERVER.iter().any(|start| flag.starts_with(start));
        ensure!(!is_misplaced, "{flag} is a setting of the whole server, and not of one model");
    }
    let alone = parse(&own)?;
    if alone.model.is_none() && alone.hf_repo.is_none() {
        ensure!(
            hints::is_like_repository(Path::new(name)),
            "it is not in --models-dir, and has no model or hf-repo"
        );
        own.push(format!("--hf-repo={name}").into());
    }
    let arguments = [vec![format!("--as-child={name}").into()], own, common.to_vec()].concat();
    let flags = parse(&arguments)?;
    let mut aliases = alone.alias;
    aliases.retain(|alias| !alias.is_empty() && alias != name);
    let (name, task, loads_at_start) = (name.to_owned(), task_of(&flags), flags.load_on_startup);
    Ok(Offer { name, aliases, task, arguments, loads_at_start })
}

/// Without the environment's variables.
fn parse(arguments: &[OsString]) -> Result<Flags> {
    let command = Flags::command().no_binary_name(true).mut_args(|flag| flag.env(None));
    let matches = command.try_get_matches_from(arguments).map_err(|error| {
        anyhow!(
            "{}",
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
        )
    })?;
    Ok(Flags::from_arg_matches(&matches)?)
}
