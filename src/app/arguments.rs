//! Makes a llama-server command line readable for clap.

use std::{env, ffi::OsString};

use anyhow::{Result, bail};

use super::flags::switch;

/// One dash and several letters, which clap would read as several flags.
const LONG_SHORT_FLAGS: &[(&str, &str)] = &[
    ("-hf", "--hf-repo"),
    ("-hfr", "--hf-repo"),
    ("-hff", "--hf-file"),
    ("-hft", "--hf-token"),
    ("-md", "--spec-draft-model"),
    ("-dev", "--device"),
    ("-ngl", "--n-gpu-layers"),
    ("-cmoe", "--cpu-moe"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-ctk", "--cache-type-k"),
    ("-np", "--parallel"),
    ("-ub", "--ubatch-size"),
    ("-to", "--timeout"),
    ("-rea", "--reasoning"),
];

/// Flags that change no result and mean nothing here: without a value, with one, and with perhaps one.
const IGNORED_SWITCHES: &str = "-kvu --kv-unified -no-kvu --no-kv-unified --jinja -cb \
    --cont-batching --mlock --mmap --no-mmap --no-warmup --no-context-shift \
    -v --verbose --log-disable --log-timestamps --log-prefix --no-mmproj --swa-full --props \
    --no-perf --no-repack --no-op-offload";
const IGNORED_OPTIONS: &str = "--load-mode --cache-reuse --threads-http -tb --threads-batch -sps \
    --slot-prompt-similarity -ctv --cache-type-v -cram --cache-ram \
    --spec-draft-p-min --draft-p-min -lv --verbosity --log-verbosity --log-file \
    --log-colors --numa -sm --split-mode -ts --tensor-split -ot --override-tensor -ngld \
    --gpu-layers-draft --keep --prio --poll --ctx-checkpoints --slot-save-path";
const IGNORED_MODES: &str = "-fa --flash-attn -fit --fit";

/// Flags that would change results, with their variables.
const REFUSED: &[(&str, &str)] = &[
    ("--lora --lora-scaled", "LLAMA_ARG_LORA"),
    ("--mmproj -mm", "LLAMA_ARG_MMPROJ"),
    ("--embedding --embeddings", "LLAMA_ARG_EMBEDDINGS"),
    ("--context-shift", "LLAMA_ARG_CONTEXT_SHIFT"),
];

#[derive(Debug, Default)]
pub struct Arguments {
    pub kept: Vec<OsString>,
    pub ignored: Vec<String>,
}

pub fn translate(arguments: impl IntoIterator<Item = OsString>) -> Result<Arguments> {
    for (_, variable) in REFUSED {
        if env::var(variable).is_ok_and(|value| switch(&value) != Ok(false)) {
            bail!("{variable} is not supported");
        }
    }
    let (mut result, mut arguments) = (Arguments::default(), arguments.into_iter().peekable());
    while let Some(argument) = arguments.next() {
        let Some(text) = argument.to_str().filter(|text| text.starts_with('-')) else {
            result.kept.push(argument);
            continue;
        };
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        let flag = if flag.starts_with("--") { flag.replace('_', "-") } else { flag.to_owned() };
        let is_among = |flags: &str| flags.split(' ').any(|known| known == flag);
        if REFUSED.iter().any(|(flags, _)| is_among(flags)) {
            bail!("{flag} is not supported");
        }
        if [IGNORED_SWITCHES, IGNORED_OPTIONS, IGNORED_MODES].into_iter().any(is_among) {
            let is_mode = |next: &OsString| !next.as_encoded_bytes().starts_with(b"-");
            arguments.next_if(|next| {
                value.is_empty()
                    && (is_among(IGNORED_OPTIONS) || is_among(IGNORED_MODES) && is_mode(next))
            });
            result.ignored.push(flag);
            continue;
        }
        let long = LONG_SHORT_FLAGS
            .iter()
            .find(|(short, _)| *short == flag)
            .map_or(&*flag, |(_, long)| long);
        // Left alone, `-mg 0` would be read as the model "g".
        if !long.starts_with("--")
            && long.len() > 2
            && long[1..].bytes().all(|byte| byte.is_ascii_lowercase())
        {
            bail!("{flag} is not a known flag; see --help");
        }
        result.kept.push(format!("{long}{value}").into());
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::app::flags::Flags;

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
            (flags.parallel, flags.ubatch_size.get(), flags.ctx_size, flags.threads),
            (4, 64, 100, -1)
        );
        assert_eq!((flags.metrics, flags.reasoning), (true, Some(false)));
    }

    #[test]
    fn flags_that_would_change_results_are_refused_by_name() {
        assert_eq!(check("x --lora a.gguf").unwrap_err().to_string(), "--lora is not supported");
        assert!(check("x -mg 0").unwrap_err().to_string().starts_with("-mg is not a known flag"));
    }
}
