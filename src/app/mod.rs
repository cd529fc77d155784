//! The program: reads its settings, and then serves, measures, describes or downloads a model.

mod arguments;
mod bench;
mod bench_repeats;
mod bench_report;
mod byte_size;
mod catalog;
mod child;
mod defaults;
mod devices;
mod downloads;
mod drafter;
mod embedding_flags;
mod encoder;
mod engine_options;
mod find_model;
mod fit;
mod flags;
#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
mod gpu;
mod hints;
mod http;
mod in_flight;
mod inspect;
mod keys;
mod listener;
mod llama_server;
mod load;
mod log_sink;
mod logs;
mod machine;
mod model;
mod output;
mod overrides;
mod placement_flags;
mod presets;
mod prompt_cache;
#[cfg(feature = "scripted")]
mod scripted;
mod serve;
mod settings;
mod start;
mod supervisor;
mod switch;
mod synthetic;
mod tensor_patterns;
mod variables;

use std::{env, ffi::OsString, process::ExitCode};

use anyhow::Result;

use self::{
    arguments::Arguments,
    bench::BenchFlags,
    downloads::{ListFlags, PullFlags},
    flags::Flags,
    inspect::InspectFlags,
    logs::{LogFormat, Logs},
};

enum Task {
    /// `arguments` are those that `flags` came from, without the program's name.
    Serve {
        flags: Flags,
        arguments: Vec<OsString>,
        ignored: Vec<String>,
    },
    Pull(PullFlags),
    List(ListFlags),
    Bench(BenchFlags),
    Inspect(InspectFlags),
}

pub fn run() -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    machine::share_heaps_under_ulimit();
    let task = Task::read();
    let format = task.as_ref().map_or(LogFormat::Text, |task| task.flags().log_format);
    let file = task.as_ref().ok().and_then(|task| task.flags().log_file.as_deref());
    let (logs, opened) = Logs::start(format, file);
    let Err(error) = opened.and(task).and_then(Task::run) else { return ExitCode::SUCCESS };
    logs.fail(&error);
    ExitCode::FAILURE
}

impl Task {
    fn read() -> Result<Self> {
        let Arguments { mut kept, mut ignored } = arguments::translate(env::args_os())?;
        ignored.extend(variables::ignored()?);
        Ok(match kept.get(1).and_then(|command| command.to_str()) {
            Some("bench") => Self::Bench(settings::parse(kept.split_off(1))?),
            Some("inspect") => Self::Inspect(settings::parse(kept.split_off(1))?),
            Some("pull") => Self::Pull(settings::parse(kept.split_off(1))?),
            Some("list") => Self::List(settings::parse(kept.split_off(1))?),
            _ => Self::Serve {
                flags: settings::parse(kept.clone())?,
                arguments: kept.into_iter().skip(1).collect(),
                ignored,
            },
        })
    }

    fn flags(&self) -> &Flags {
        match self {
            Self::Serve { flags, .. }
            | Self::Pull(PullFlags { flags, .. })
            | Self::List(ListFlags { flags, .. })
            | Self::Bench(BenchFlags { flags, .. })
            | Self::Inspect(InspectFlags { flags, .. }) => flags,
        }
    }

    fn run(self) -> Result<()> {
        match self {
            Self::Serve { flags, arguments, ignored } => serve::run(flags, &arguments, &ignored),
            Self::Pull(flags) => downloads::pull(flags),
            Self::List(flags) => downloads::list(flags),
            Self::Bench(flags) => bench::run(flags),
            Self::Inspect(flags) => inspect::run(flags),
        }
    }
}
