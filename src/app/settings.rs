//! Merges the settings: flags override environment variables, which override configuration files. A
//! file's keys are the flags' names, and its values go through the flags' own parsers.

use std::{
    collections::{HashMap, HashSet},
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, Command, Parser, ValueHint, parser::ValueSource};
use toml::{Table, Value};

use super::{flags::ListedModel, hints, variables};
use crate::weights::read_text;

/// Pairs of flags that decide the same thing. Once the first is set, a weaker source cannot set the
/// second: `-m` on the command line beats `hf_repo` in a file.
const DISPLACES: [(&str, &str); 21] = [
    ("models_dir", "model"),
    ("model", "models_dir"),
    ("models_dir", "hf_repo"),
    ("hf_repo", "models_dir"),
    ("models_preset", "model"),
    ("model", "models_preset"),
    ("models_preset", "hf_repo"),
    ("hf_repo", "models_preset"),
    ("model", "models"),
    ("hf_repo", "models"),
    ("rope_scale", "rope_freq_scale"),
    ("rope_freq_scale", "rope_scale"),
    ("model", "hf_repo"),
    ("hf_repo", "model"),
    ("chat_template", "chat_template_file"),
    ("chat_template_file", "chat_template"),
    ("slots", "no_slots"),
    ("no_slots", "slots"),
    ("cache_prompt", "no_cache_prompt"),
    ("no_cache_prompt", "cache_prompt"),
    ("device", "n_gpu_layers"),
];

/// Exits on `--help`, and on a wrong flag or variable.
pub fn parse<T: Parser>(mut arguments: Vec<OsString>) -> Result<T> {
    // Compose files pass an unset variable as an empty one.
    let is_blank = |arg: &Arg| arg.get_env().and_then(env::var_os).is_some_and(|v| v.is_empty());
    let mut command = T::command().mut_args(|arg| if is_blank(&arg) { arg.env(None) } else { arg });
    let given = command.clone().try_get_matches_from(&arguments);
    let given = given.unwrap_or_else(|error| hints::improve(error, &command).exit());
    for (stronger, weaker) in DISPLACES {
        if given.value_source(stronger) == Some(ValueSource::CommandLine) {
            command = command.mut_arg(weaker, |arg| arg.env(None));
        }
    }
    let is_given = |id: &&str| given.value_source(id) != Some(ValueSource::DefaultValue);
    let mut settled: HashSet<String> =
        given.ids().map(|id| id.as_str()).filter(is_given).map(str::to_owned).collect();

    for (long, text) in variables::under_other_names()? {
        let flag = command.get_arguments().find(|flag| flag.get_long() == Some(long));
        if let Some(flag) = flag.filter(|flag| is_open(&settled, flag.get_id().as_str())) {
            let takes_text = flag.get_action().takes_values();
            let value = if takes_text { Value::String(text) } else { Value::Boolean(text == "on") };
            arguments.splice(1..1, spell(flag, &value, Path::new(""))?);
            settled.insert(flag.get_id().to_string());
        }
    }
    for path in given.get_many::<PathBuf>("config").into_iter().flatten().rev() {
        let mut file = read(path, &command).with_context(|| path.display().to_string())?;
        if file.contains_key("hf_repo") && !is_open(&settled, "hf_repo") {
            file.remove("hf_file");
        }
        file.retain(|id, _| is_open(&settled, id));
        if file.contains_key("models") {
            settled.extend(["model", "hf_repo"].map(str::to_owned));
        }
        arguments.splice(1..1, file.values().flatten().cloned());
        settled.extend(file.into_keys());
    }
    Ok(T::from_arg_matches(&command.get_matches_from(arguments))?)
}

/// Whether a weaker source may still set this flag.
fn is_open(settled: &HashSet<String>, id: &str) -> bool {
    let is_displaced = |&(stronger, weaker)| weaker == id && settled.contains::<str>(stronger);
    !settled.contains(id) && !DISPLACES.iter().any(is_displaced)
}

/// The arguments that each setting of the file stands for, by the flag's id.
fn read(path: &Path, command: &Command) -> Result<HashMap<String, Vec<OsString>>> {
    let text = read_text(path)?;
    // The TOML parser's own message is not used, because it quotes the line, which may hold an API key.
    let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().unwrap_or_default().start).unwrap_or_default();
        anyhow!("line {}: {}", before.split('\n').count(), error.message())
    })?;
    let folder = path.parent().unwrap_or(path);
    let models = table.remove("models");
    let mut settings = read_table(&table, folder, command)?;
    if let Some(models) = models {
        const FORM: &str = "models: expected a table [models.NAME] for each model";
        let listed = models.as_table().context(FORM)?.iter().map(|(name, own)| {
            let own = read_table(own.as_table().context(FORM)?, folder, command);
            let own = own.with_context(|| format!("models.{name}"))?.into_values().flatten();
            let arguments = own.map(|argument| argument.to_string_lossy().into_owned()).collect();
            let model = serde_json::to_string(&ListedModel { name: name.clone(), arguments })?;
            Ok(format!("--listed-model={model}").into())
        });
        settings.insert("models".to_owned(), listed.collect::<Result<_>>()?);
    }
    Ok(settings)
}

fn read_table(
    table: &Table,
    folder: &Path,
    command: &Command,
) -> Result<HashMap<String, Vec<OsString>>> {
    let mut settings = HashMap::new();
    for (key, value) in table {
        let flag = find_flag(command, key, value)?;
        let arguments = spell(flag, value, folder).context(key.clone())?;
        let alone = Command::new("").no_binary_name(true).args_override_self(true);
        if let Err(error) = alone.arg(flag.clone().env(None)).try_get_matches_from(&arguments) {
            let report = error.to_string();
            let problem = report.split("\n\n").next().unwrap_or_default().replace("\n ", "");
            bail!("{key}: {}", problem.trim_start_matches("error: "));
        }
        let is_new = settings.insert(flag.get_id().to_string(), arguments).is_none();
        ensure!(is_new, "{key} is set twice, under two of its names");
    }
    Ok(settings)
}

fn find_flag<'a>(command: &'a Command, key: &str, value: &Value) -> Result<&'a Arg> {
    let names = command.get_arguments().filter(|arg| arg.get_id() != "config").flat_map(|arg| {
        let others = arg.get_all_aliases().into_iter().flatten().chain([arg.get_id().as_str()]);
        let names = arg.get_long().map(|long| [long].into_iter().chain(others));
        names.into_iter().flatten().map(move |name| (name.replace('_', "-"), arg))
    });
    let wanted = key.replace('_', "-").to_lowercase();
    match names.min_by_key(|(name, _)| strsim::osa_distance(name, &wanted)) {
        Some((name, flag)) if name == wanted => Ok(flag),
        _ if value.is_table() => {
            bail!("unknown key {key:?}; settings stand under no [section], but for [models.NAME]")
        }
        Some((name, _)) if strsim::osa_distance(&name, &wanted) <= 2 => {
            bail!("unknown key {key:?}; did you mean {name:?}?")
        }
        _ => bail!("unknown key {key:?}; the keys are the long flags that --help lists"),
    }
}

/// The arguments that give `flag` this value. A relative path is taken from `folder`.
fn spell(flag: &Arg, value: &Value, folder: &Path) -> Result<Vec<OsString>> {
    let name = format!("--{}", flag.get_long().unwrap_or_default());
    let texts = match (value, flag.get_action()) {
        (&Value::Boolean(is_on), ArgAction::SetTrue) => {
            return Ok(Vec::from_iter(is_on.then(|| name.into())));
        }
        (_, ArgAction::SetTrue) => bail!("expected true or false, without quotes"),
        (Value::Table(table), _) if flag.get_id() == "chat_template_kwargs" => {
            vec![serde_json::to_string(table)?]
        }
        (Value::Array(items), _) if items.is_empty() && has_none(flag) => vec!["none".to_owned()],
        // An empty list of keys is an empty key, which is refused.
        (Value::Array(items), _) if items.is_empty() && flag.get_id() == "api_key" => {
            vec![String::new()]
        }
        (Value::Array(items), ArgAction::Append) => {
            items.iter().map(scalar).collect::<Result<_>>()?
        }
        (Value::Array(items), _)
            if flag.get_value_delimiter().is_some() || flag.get_id() == "samplers" =>
        {
            vec![items.iter().map(scalar).collect::<Result<Vec<_>>>()?.join(",")]
        }
        (value, _) => vec![scalar(value)?],
    };
    let argument = |text: String| {
        let mut argument = OsString::from(format!("{name}="));
        match (flag.get_value_hint(), text.strip_prefix("~/").zip(env::home_dir())) {
            (ValueHint::AnyPath, Some((rest, home))) => argument.push(home.join(rest)),
            (ValueHint::AnyPath, None) if !text.is_empty() => argument.push(folder.join(text)),
            _ => argument.push(text),
        }
        argument
    };
    Ok(texts.into_iter().map(argument).collect())
}

/// Whether the flag is a list that is not empty by default, and so spells an empty list as `none`.
fn has_none(flag: &Arg) -> bool {
    ["dry_sequence_breakers", "spec_type"].contains(&flag.get_id().as_str())
}

fn scalar(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        Value::Boolean(is_on) => Ok(is_on.to_string()),
        other => {
            bail!("expected a string, a number, true or false, but found: {}", other.type_str())
        }
    }
}
