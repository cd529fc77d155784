//! The server's life: it listens, loads the model, and serves until it is told to stop.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures_util::future::Either;
use tokio::time::{sleep, timeout};

use super::{
    catalog, child,
    engine_options::EngineOptions,
    flags::{Flags, positive, seconds},
    http::Server,
    keys,
    listener::Port,
    load::load,
    supervisor::{on_hangup, report_ready, stop_signal},
};
use crate::{
    api::{self, ApiKeys, Fleet, FleetOptions, Lifecycle, ListedModel, Report, ResponseStore},
    progress,
};

/// Connections need little, and the cores belong to the model.
const HTTP_THREADS: usize = 2;
/// For parsing, rendering and tokenising.
const PREPARING_THREADS: usize = 16;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// For the last replies to leave, once the shutdown has stopped waiting for them.
const FLUSH_TIME: Duration = Duration::from_secs(5);
/// How long health checks get to see a dead engine. Then the process exits, to be restarted.
const WAKE_TIME: Duration = Duration::from_secs(30);

/// `arguments` are those that `flags` came from.
pub fn run(mut flags: Flags, arguments: &[OsString], ignored: &[String]) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(HTTP_THREADS)
        .max_blocking_threads(PREPARING_THREADS)
        .enable_all()
        .build()?;
    let result = match flags.as_child.clone() {
        None => runtime.block_on(async {
            let keys = ApiKeys::new(keys::read(&flags)?);
            let fleet = flags.has_several_models().then(|| fleet(&flags, arguments)).transpose()?;
            serve(flags, keys, fleet, ignored).await
        }),
        Some(name) => runtime.block_on(async {
            child::adopt(&mut flags, name);
            let (secret, parent_gone) = child::listen_to_parent()?;
            let result = tokio::select! {
                result = serve(flags, ApiKeys::of_child(&secret), None, &[]) => result,
                _ = parent_gone => Ok(()),
            };
            result.inspect_err(|error| _ = child::report(&Report::Failed(format!("{error:#}"))))
        }),
    };
    // A load or a step may still be running, and nobody is waiting for it.
    runtime.shutdown_background();
    result
}

fn fleet(flags: &Flags, arguments: &[OsString]) -> Result<Arc<Fleet>> {
    flags.check()?;
    let offers = catalog::offers(flags, arguments)?;
    let options = FleetOptions {
        most_loaded: positive(flags.models_max).unwrap_or(usize::MAX),
        autoloads: flags.models_autoload,
        places: offers.len() * EngineOptions::of(flags).slots + usize::from(flags.max_queue),
        program: child::program,
    };
    Ok(Arc::new(Fleet::new(offers, options)))
}

async fn serve(
    flags: Flags,
    keys: ApiKeys,
    fleet: Option<Arc<Fleet>>,
    ignored: &[String],
) -> Result<()> {
    let lifecycle = Arc::new(fleet.clone().map(Lifecycle::of_fleet).unwrap_or_default());
    let (is_child, flags) = (flags.as_child.is_some(), Arc::new(flags));
    on_hangup({
        let (flags, keys) = (Arc::clone(&flags), keys.clone());
        move || _ = (!is_child).then(|| keys::reread(&flags, &keys))
    })?;
    let cannot_listen = || format!("cannot listen on {}:{}", flags.host, flags.port);
    let ports = Port::bind_all(&flags.host, flags.port, flags.reuse_port)
        .await
        .with_context(cannot_listen)?;
    let addresses = ports.iter().map(Port::address).collect::<io::Result<Vec<_>>>()?;
    let options = options(&flags, keys, &addresses);
    let listen = |ports: Vec<Port>| -> Result<Server> {
        let listeners = ports.into_iter().map(Port::listen).collect::<io::Result<_>>();
        let router = api::router(Arc::clone(&lifecycle), &options);
        Ok(Server::start(listeners.with_context(cannot_listen)?, router, options.timeout))
    };
    // On a shared port, listening before the model is ready would take connections away from a server
    // that can answer them.
    let listening_or_ports =
        if flags.reuse_port { Either::Right(ports) } else { Either::Left(listen(ports)?) };
    let grace = Duration::from_secs(flags.shutdown_timeout.into());

    // One listener for the whole run, so that no signal falls between loading and serving.
    let mut stop = pin!(stop_signal());
    let to_load = Arc::clone(&flags);
    let loading = async {
        match &fleet {
            Some(fleet) => {
                tracing::info!("the models are {}", fleet.names());
                fleet.load_first_models();
            }
            None => lifecycle.open(tokio::task::spawn_blocking(move || load(&to_load)).await??),
        }
        anyhow::Ok(())
    };
    tokio::select! {
        biased;
        signal = &mut stop => return signal,
        loaded = loading => loaded?,
        never = log_progress() => match never {},
    }
    let server = match listening_or_ports {
        Either::Left(server) => server,
        Either::Right(ports) => listen(ports)?,
    };
    match lifecycle.loaded().ok().filter(|_| is_child) {
        Some(service) => {
            let listing = serde_json::to_value(ListedModel::from(&**service))?;
            child::report(&Report::Ready { port: addresses[0].port(), listing })?;
        }
        None => announce(&options, &addresses, ignored),
    }

    tokio::select! {
        signal = &mut stop => signal?,
        () = lifecycle.engine_death() => {
            let _ = timeout(if is_child { Duration::ZERO } else { grace.min(WAKE_TIME) }, stop).await;
            bail!("the engine has stopped");
        }
    }
    let finish = async {
        tracing::info!("letting running requests finish; signal again to stop at once");
        if timeout(grace, drain(&server, &lifecycle, flags.reuse_port)).await.is_err() {
            tracing::warn!("cutting off the requests that outlast --shutdown-timeout");
            lifecycle.cut_off();
        }
        let _ = timeout(FLUSH_TIME, server.close()).await;
    };
    // The signal handler is polled first, so that it is installed before the log tells the user to send
    // another signal.
    tokio::select! {
        biased;
        signal = stop_signal() => signal,
        () = finish => Ok(()),
    }
}

fn announce(options: &api::Options, addresses: &[SocketAddr], ignored: &[String]) {
    if !ignored.is_empty() {
        tracing::info!("these flags and variables have no effect here: {}", ignored.join(" "));
    }
    if !options.chat_page {
        tracing::info!("the chat page is off (--no-webui)");
    }
    if options.keys.are_required() {
        keys::log_names(&options.keys);
    } else if !options.is_on_loopback {
        tracing::warn!("there is no --api-key, so whoever can reach this address is let in");
    }
    for address in addresses {
        tracing::info!("listening on http://{address}{}", options.prefix);
    }
    report_ready();
}

/// Waits until every reply has been written.
async fn drain(server: &Server, lifecycle: &Lifecycle, has_successor: bool) {
    if has_successor {
        // New connections go to the successor, so no request needs to be refused.
        server.hand_over().await;
    } else {
        lifecycle.drain().await;
        server.idle().await;
    }
}

async fn log_progress() -> std::convert::Infallible {
    loop {
        sleep(PROGRESS_INTERVAL).await;
        if let Some(progress) = progress::current().filter(|_| !io::stderr().is_terminal()) {
            tracing::info!("{progress}");
        }
    }
}

fn options(flags: &Flags, keys: ApiKeys, addresses: &[SocketAddr]) -> api::Options {
    api::Options {
        keys,
        is_on_loopback: addresses.iter().all(|address| address.ip().to_canonical().is_loopback()),
        cors_origins: flags.cors_origins.clone(),
        prefix: flags.api_prefix.clone().unwrap_or_default(),
        timeout: seconds(flags.timeout),
        metrics: flags.metrics,
        slots: flags.slots && !flags.no_slots,
        chat_page: !flags.no_webui,
        as_child: flags.as_child.clone(),
        store: flags.as_child.is_none().then(|| {
            Arc::new(ResponseStore::open(
                flags.responses_size as usize,
                flags.prompt_cache_dir.as_deref(),
            ))
        }),
    }
}
