//! Logs go to standard error, as text or as one JSON object on each line.

use std::{
    io::{self, IsTerminal},
    panic,
};

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start(format: LogFormat) {
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,xingserve=info"));
    // At its finest level, the download client would print the hub's token.
    let filter = filter.add_directive("ureq_proto=off".parse().expect("it is a directive"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    let logs = logs.with_writer(io::stderr).log_internal_errors(false);
    match format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    panic::set_hook(Box::new(|panic| {
        // A formatted message may quote a prompt.
        let cause = panic.payload().downcast_ref::<&str>().copied();
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        tracing::error!(cause, "panicked at {place}");
    }));
}
