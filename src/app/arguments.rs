//! Makes a llama-server command line readable for clap.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::CommandFactory;

use super::{
    flags::Flags,
    hints,
    llama_server::{Fate, Setting},
    switch::switch_or_auto,
};

#[derive(Debug, Default)]
pub struct Arguments {
    pub kept: Vec<OsString>,
    pub ignored: Vec<String>,
}

pub fn translate(arguments: impl IntoIterator<Item = OsString>) -> Result<Arguments> {
    let (mut result, mut arguments) = (Arguments::default(), arguments.into_iter().peekable());
    // Words that follow an ignored flag and are not its values. Left in place, they would join the
    // flag before it: `--api-key k --mlock true` would make "true" a key.
    let mut positional = Vec::new();
    while let Some(argument) = arguments.next_if(|argument| argument != "--") {
        let Some(text) = argument.to_str().filter(|_| is_flag(&argument)) else {
            result.kept.push(argument);
            continue;
        };
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        let flag = if flag.starts_with("--") { flag.replace('_', "-") } else { flag.to_owned() };
        let Some(setting) = Setting::find(&flag) else {
            // Left alone, `-ctx` would be read as `-c tx`.
            let is_word =
                flag.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(&byte));
            if is_word && flag.len() > 2 && !flag.starts_with("--") {
                bail!("{flag} is not a known flag; {}", hints::for_flag(&flag, &Flags::command()));
            }
            result.kept.push(format!("{flag}{value}").into());
            continue;
        };
        match setting.fate {
            Fate::Means(ours) => result.kept.push(format!("{ours}{value}").into()),
            Fate::Refused(remedy) => bail!("{flag} is not supported; {remedy}"),
            Fate::Ignored => {
                // A flag that follows is never taken as a value, or `--api-key=…` could get lost.
                for _ in usize::from(!value.is_empty())..setting.values() {
                    arguments.next_if(|next| !is_flag(next));
                }
                if setting.may_take_switch() && value.is_empty() {
                    arguments.next_if(|next| switch_or_auto(&next.to_string_lossy()).is_ok());
                }
                positional.extend(std::iter::from_fn(|| arguments.next_if(|next| !is_flag(next))));
                result.ignored.push(flag);
            }
        }
    }
    positional.extend(arguments.skip(1));
    if !positional.is_empty() {
        result.kept.push("--".into());
        result.kept.extend(positional);
    }
    Ok(result)
}

/// A negative number is a value.
fn is_flag(argument: &OsString) -> bool {
    matches!(argument.as_encoded_bytes(), [b'-', second, ..] if !second.is_ascii_digit() && *second != b'.')
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn check(line: &str) -> Result<Arguments> {
        translate(line.split(' ').map(OsString::from))
    }

    #[test]
    fn a_llama_server_command_line_carries_over() {
        let line = "x -hf a/b:Q8_0 -ngl 99 -fa on --jinja -np 4 -ub=64 -fa --ctx_size 100 -kvu -t -1 --metrics --temp 0.5 -rea off";
        let arguments = check(line).unwrap();
        assert_eq!(arguments.ignored, ["-fa", "--jinja", "-fa", "-kvu"]);
        let flags = Flags::try_parse_from(arguments.kept).unwrap();
        assert_eq!(flags.hf_repo.as_deref(), Some("a/b:Q8_0"));
        assert_eq!(
            (flags.parallel, flags.ubatch_size.unwrap().get(), flags.ctx_size, flags.threads),
            (4, 64, 100, -1)
        );
        assert_eq!((flags.metrics, flags.reasoning), (true, Some(false)));
    }

    #[test]
    fn an_ignored_flag_takes_a_number_but_never_the_next_flag() {
        let arguments = check("x --log-colors --api-key=k --cache-ram -1 --numa -np 2").unwrap();
        assert_eq!(arguments.kept, ["x", "--api-key=k", "--parallel", "2"]);
    }

    #[test]
    fn an_ignored_flag_takes_exactly_its_values() {
        for ignored in ["--mlock", "-fa", "-fa auto", "-tb 0", "-tb=0", "--spec-replace a b"] {
            let arguments = check(&format!("x --api-key k {ignored} word -t 1")).unwrap();
            assert_eq!(
                arguments.kept,
                ["x", "--api-key", "k", "-t", "1", "--", "word"],
                "{ignored}"
            );
        }
        assert_eq!(check("x -- -fa").unwrap().kept, ["x", "--", "-fa"]);
    }

    #[test]
    fn flags_that_would_change_results_are_refused_by_name() {
        let error = check("x --control-vector=a.gguf").unwrap_err().to_string();
        assert!(error.starts_with("--control-vector is not supported; "), "{error}");
    }
}
