//! Logs go to standard error and to `--log-file`, as text or as one JSON object on each line.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    panic,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use tracing_subscriber::{EnvFilter, Layer, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use super::log_sink::LogSink;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Dropping this writes out the lines that are still waiting.
pub struct Logs {
    format: LogFormat,
    sinks: Vec<Arc<LogSink>>,
}

impl Logs {
    /// Also says whether every place for the log could be opened. The others work even so, and can
    /// report that error.
    pub fn start(format: LogFormat, file: Option<&Path>) -> (Self, Result<()>) {
        let standard_error = LogSink::standard_error().context("cannot log to standard error");
        let places = [(standard_error, io::stderr().is_terminal())];
        let (mut sinks, mut layers, mut opened) = (Vec::new(), Vec::new(), Ok(()));
        for (sink, is_coloured) in places.into_iter().chain(file.map(|path| (open(path), false))) {
            let Ok(sink) = sink.map(Arc::new).map_err(|error| opened = Err(error)) else {
                continue;
            };
            let layer = fmt::layer().with_target(false).log_internal_errors(false);
            let layer = layer.with_writer(Arc::clone(&sink));
            layers.push(match format {
                LogFormat::Text => layer.with_ansi(is_coloured).boxed(),
                LogFormat::Json => layer.json().flatten_event(true).boxed(),
            });
            sinks.push(sink);
        }
        tracing_subscriber::registry().with(layers).with(filter()).init();
        panic::set_hook(Box::new(|panic| {
            // Only a literal panic message is logged, because a formatted one may quote a prompt.
            let cause = panic.payload().downcast_ref::<&str>().copied();
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            tracing::error!(cause, "panicked at {place}");
        }));
        (Self { format, sinks }, opened)
    }

    /// The one line that says why the program ends.
    pub fn fail(&self, error: &anyhow::Error) {
        let message = format!("{error:#}").replace(char::is_control, " ");
        if self.format == LogFormat::Json {
            return tracing::error!("{message}");
        }
        for sink in &self.sinks {
            let _ = sink.as_ref().write_all(format!("error: {message}\n").as_bytes());
        }
    }
}

impl Drop for Logs {
    fn drop(&mut self) {
        self.sinks.iter().for_each(|sink| sink.finish());
    }
}

/// Appends, because the server that this one takes over from may be writing to the same file.
fn open(path: &Path) -> Result<LogSink> {
    let sink = File::options().create(true).append(true).open(path).and_then(LogSink::file);
    sink.with_context(|| format!("cannot write to --log-file {}", path.display()))
}

fn filter() -> EnvFilter {
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,xingserve=info"));
    // At its finest level, the download client would print the hub's token.
    filter.add_directive("ureq_proto=off".parse().expect("it is a directive"))
}
