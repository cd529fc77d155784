//! The program: reads the flags, listens, loads the model, and serves until it is told to stop.

mod arguments;
mod bench;
#[cfg_attr(not(feature = "cuda"), path = "no_card.rs")]
mod card;
mod flags;
mod inspect;
mod load;
mod machine;
#[cfg(feature = "scripted")]
mod scripted;
mod start;

use std::{
    env,
    io::{self, IsTerminal},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::serve::ListenerExt;
use clap::Parser;
use tokio::{net::TcpListener, sync::oneshot};
use tracing_subscriber::EnvFilter;

use self::flags::Flags;
use crate::{
    api::{self, Lifecycle},
    weights::read_text,
};

/// How long running requests get to finish after a signal.
const DRAIN_TIME: Duration = Duration::from_secs(30);
/// Connections need little, and the cores belong to the model.
const HTTP_THREADS: usize = 2;

pub fn run() -> Result<()> {
    let arguments = arguments::translate(env::args_os())?;
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,xingserve=info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).init();

    match arguments.kept.get(1).and_then(|command| command.to_str()) {
        Some("bench") => return bench::run(Parser::parse_from(&arguments.kept[1..])),
        Some("inspect") => return inspect::run(Parser::parse_from(&arguments.kept[1..])),
        _ => {}
    }
    let flags = Flags::parse_from(arguments.kept);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(HTTP_THREADS)
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(flags, &arguments.ignored));
    // A load or a step may still be running, and nobody is waiting for it.
    runtime.shutdown_background();
    result
}

async fn serve(flags: Flags, ignored: &[String]) -> Result<()> {
    let lifecycle = Arc::new(Lifecycle::default());
    let access = api::Access {
        keys: api_keys(&flags)?,
        cors_origins: flags.cors_origins.clone(),
        metrics: flags.metrics,
        slots: flags.slots && !flags.no_slots,
    };
    let router = api::router(Arc::clone(&lifecycle), access);
    let listener = TcpListener::bind((flags.host.as_str(), flags.port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}:{}", flags.host, flags.port))?;
    let address = listener.local_addr()?;
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    let (close, closed) = oneshot::channel::<()>();
    let server = axum::serve(listener, router).with_graceful_shutdown(async { _ = closed.await });
    let server = tokio::spawn(server.into_future());

    // One listener for the whole run, so that no signal falls between loading and serving.
    let mut stop = Box::pin(stop_signal());
    tokio::select! {
        biased;
        signal = &mut stop => return signal,
        service = tokio::task::spawn_blocking(move || load::load(&flags)) => lifecycle.open(service??),
    }
    if !ignored.is_empty() {
        tracing::info!("these flags have no effect here: {}", ignored.join(" "));
    }
    tracing::info!("listening on http://{address}");

    stop.await?;
    tracing::info!("letting running requests finish; signal again to stop at once");
    let finish = async {
        lifecycle.drain().await;
        drop(close);
        server.await
    };
    tokio::select! {
        _ = tokio::time::timeout(DRAIN_TIME, finish) => Ok(()),
        signal = stop_signal() => signal,
    }
}

async fn stop_signal() -> Result<()> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_close()?;
    tokio::select! {
        interrupt = tokio::signal::ctrl_c() => Ok(interrupt?),
        _ = terminate.recv() => Ok(()),
    }
}

fn api_keys(flags: &Flags) -> Result<Vec<String>> {
    let mut keys = flags.api_key.clone();
    if let Some(path) = &flags.api_key_file {
        let text = read_text(path).with_context(|| path.display().to_string())?;
        ensure!(!text.trim().is_empty(), "{}: the file holds no key", path.display());
        keys.extend(text.lines().map(str::to_owned));
    }
    let keys: Vec<_> =
        keys.iter().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty()).collect();
    if keys.is_empty() && !flags.api_key.is_empty() {
        tracing::warn!("the API key is empty, so every request is let in");
    }
    Ok(keys)
}
