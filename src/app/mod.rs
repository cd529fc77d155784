//! The program: reads its settings, and then serves, measures or describes a model.

mod arguments;
mod bench;
mod bench_repeats;
mod bench_report;
mod byte_size;
mod defaults;
mod devices;
mod drafter;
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

use std::{env, process::ExitCode};

use anyhow::Result;

use self::{
    arguments::Arguments,
    bench::BenchFlags,
    flags::Flags,
    inspect::InspectFlags,
    logs::{LogFormat, Logs},
};

enum Task {
    Serve { flags: Flags, ignored: Vec<String> },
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
            _ => Self::Serve { flags: settings::parse(kept)?, ignored },
        })
    }

    fn flags(&self) -> &Flags {
        match self {
            Self::Serve { flags, .. }
            | Self::Bench(BenchFlags { flags, .. })
            | Self::Inspect(InspectFlags { flags, .. }) => flags,
        }
    }

    fn run(self) -> Result<()> {
        match self {
            Self::Serve { flags, ignored } => serve::run(flags, &ignored),
            Self::Bench(flags) => bench::run(flags),
            Self::Inspect(flags) => inspect::run(flags),
        }
    }
}
