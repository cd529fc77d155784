//! What passes between the server and whoever runs it: signals, and systemd's notice of readiness.

use anyhow::Result;
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

/// Waits for the signal to stop.
pub async fn stop_signal() -> Result<()> {
    #[cfg(unix)]
    let mut terminate = signal(SignalKind::terminate())?;
    #[cfg(unix)]
    let terminate = terminate.recv();
    // Windows' service managers send Ctrl+Break, and its containers the signal for a shutdown.
    #[cfg(windows)]
    let terminate = {
        use tokio::signal::windows::{ctrl_break, ctrl_close, ctrl_shutdown};
        let (mut pressed, mut closed, mut shut) = (ctrl_break()?, ctrl_close()?, ctrl_shutdown()?);
        async move {
            tokio::select! {
                _ = pressed.recv() => {}
                _ = closed.recv() => {}
                _ = shut.recv() => {}
            }
        }
    };
    tokio::select! {
        interrupt = tokio::signal::ctrl_c() => Ok(interrupt?),
        _ = terminate => Ok(()),
    }
}

/// From now on, SIGHUP runs `reload` and does not end the process. Reloads never overlap, so an older
/// one cannot undo a newer one.
#[cfg(unix)]
pub fn on_hangup(reload: impl Fn() + Clone + Send + 'static) -> Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            let _ = tokio::task::spawn_blocking(reload.clone()).await;
        }
    });
    Ok(())
}

#[cfg(not(unix))]
pub fn on_hangup(_: impl Fn()) -> Result<()> {
    Ok(())
}

/// Lets `systemctl start` return, for a unit of `Type=notify`.
pub fn report_ready() {
    #[cfg(target_os = "linux")]
    if let Some(name) = std::env::var_os("NOTIFY_SOCKET") {
        use std::os::{
            linux::net::SocketAddrExt,
            unix::net::{SocketAddr, UnixDatagram},
        };
        let address = match name.as_encoded_bytes() {
            [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
            _ => SocketAddr::from_pathname(&name),
        };
        let send = |address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address);
        if let Err(error) = address.and_then(send) {
            tracing::warn!("cannot report to NOTIFY_SOCKET that the server is ready: {error}");
        }
    }
}
