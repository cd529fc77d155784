//! A server that runs one of several models for its parent. `api/fleet/process.rs` has the protocol.

use std::{env, io, path::PathBuf, thread};

use anyhow::Result;
use tokio::sync::oneshot;

use super::{flags::Flags, output::print};
use crate::api::Report;

/// On Linux, a child is of its parent's version even after an upgrade has replaced the file.
pub fn program() -> io::Result<PathBuf> {
    env::current_exe().map(|path| if path.exists() { path } else { "/proc/self/exe".into() })
}

/// The parent has the port, the keys and the pages.
pub fn adopt(flags: &mut Flags, name: String) {
    (flags.host, flags.port, flags.reuse_port) = ("127.0.0.1".to_owned(), 0, false);
    (flags.api_prefix, flags.no_webui, flags.alias) = (None, true, vec![name]);
}

/// The parent's secret, and a channel that closes when the parent has gone or wants this process to end.
pub fn listen_to_parent() -> Result<(String, oneshot::Receiver<()>)> {
    let (mut secret, (alive, gone)) = (String::new(), oneshot::channel());
    io::stdin().read_line(&mut secret)?;
    anyhow::ensure!(!secret.trim().is_empty(), "--as-child is only for the server's own use");
    thread::Builder::new().name("parent".to_owned()).spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        drop(alive);
    })?;
    Ok((secret.trim().to_owned(), gone))
}

pub fn report(report: &Report) -> Result<()> {
    print(serde_json::to_string(report)?)
}
