//! Guesses what the user meant by an argument that nothing reads.

use std::path::Path;

use clap::{
    Command,
    error::{ContextKind, ContextValue, ErrorKind},
};

use super::llama_server::Setting;

const COMMANDS: [&str; 4] = ["inspect", "bench", "pull", "list"];
/// The most slips of the finger in a name that is still recognised.
const MOST_TYPOS: usize = 2;

/// Replaces clap's own guesses. It knows only the flags that are followed, so it would answer a
/// misspelt `--ssl-key-file` with `--api-key-file`.
pub fn improve(mut error: clap::Error, command: &Command) -> clap::Error {
    let (ErrorKind::UnknownArgument, Some(ContextValue::String(given))) =
        (error.kind(), error.get(ContextKind::InvalidArg))
    else {
        return error;
    };
    let hint = if given.starts_with('-') { for_flag(given, command) } else { for_word(given) };
    error.remove(ContextKind::SuggestedArg);
    error.remove(ContextKind::Usage);
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![hint.into()]));
    error
}

/// Names the first flag that begins as `given` does, with any number of dashes, or else the nearest.
pub fn for_flag(given: &str, command: &Command) -> String {
    let bare = |flag: &str| flag.trim_start_matches('-').replace('_', "-");
    let ours = command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?)));
    let others = Setting::all().flat_map(Setting::names).filter(|name| name.starts_with('-'));
    let given = bare(given);
    let typos = |flag: &String| match bare(flag) {
        flag if flag == given => 0,
        flag if given.len() > 2 && flag.starts_with(&given) => 1,
        flag => 2 * strsim::osa_distance(&flag, &given),
    };
    let allowed = 2 * MOST_TYPOS.min(given.len() / 3);
    let nearest = ours.chain(others.map(str::to_owned)).min_by_key(typos);
    match nearest.filter(|flag| typos(flag) <= allowed) {
        Some(flag) => format!("did you mean {flag}?"),
        None => "--help lists the flags".to_owned(),
    }
}

fn for_word(word: &str) -> String {
    let is_near = |command: &&str| strsim::osa_distance(command, word) <= MOST_TYPOS;
    if let Some(command) = COMMANDS.into_iter().find(is_near) {
        format!("did you mean `xingserve {command}`? A command comes before all flags")
    } else if is_like_repository(Path::new(word)) {
        format!("to download a model, give -hf {word}")
    } else if Path::new(word).exists() || word.ends_with(".gguf") {
        format!("to serve a model, give -m {word}")
    } else {
        "serving needs no command, only -m PATH or -hf OWNER/REPO".to_owned()
    }
}

/// Whether `path` has the form `OWNER/REPO[:QUANT]`, and no folder here has the owner's name.
pub fn is_like_repository(path: &Path) -> bool {
    let is_name = |name: &str| {
        name.starts_with(char::is_alphanumeric) && !name.contains('/') && !name.ends_with(".gguf")
    };
    let names = path.to_str().and_then(|text| text.split_once('/'));
    names.is_some_and(|(owner, name)| is_name(owner) && is_name(name) && !Path::new(owner).exists())
}
