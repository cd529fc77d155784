//! One model's process, from its start to its end.
//!
//! The parent writes a secret as the first line of the child's standard input, and keeps that open: the
//! child ends when it closes, even if the parent is killed. The child writes one `Report` to its
//! standard output. It listens on loopback, and answers only requests that carry the secret.

use std::{ffi::OsString, path::Path, process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
};

/// For a child to end by itself, before it is killed.
const STOP_TIME: Duration = Duration::from_secs(10);

#[derive(Deserialize, Serialize)]
pub enum Report {
    /// `listing` is the model's entry in `/v1/models`.
    Ready {
        port: u16,
        listing: Value,
    },
    Failed(String),
}

/// How to reach a model that is loaded.
pub struct Address {
    pub port: u16,
    pub secret: String,
    pub listing: Value,
}

pub struct Process(Child);

impl Process {
    pub fn start(program: &Path, arguments: &[OsString]) -> Result<Self> {
        let mut command = Command::new(program);
        // systemd must hear of readiness from the parent alone.
        command.args(arguments).env_remove("NOTIFY_SOCKET").kill_on_drop(true);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        child.map(Self).context("cannot start its process")
    }

    /// Waits until the model has loaded.
    pub async fn ready(&mut self) -> Result<Arc<Address>> {
        let secret = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
        let (input, output) =
            self.0.stdin.as_mut().zip(self.0.stdout.take()).context("it has no pipes")?;
        // A child that has ended already may still have written its reason.
        let _ = input.write_all(format!("{secret}\n").as_bytes()).await;
        let _ = input.flush().await;
        let line = BufReader::new(output).lines().next_line().await?;
        match line.map(|line| serde_json::from_str(&line)).transpose()? {
            Some(Report::Ready { port, listing }) => {
                Ok(Arc::new(Address { port, secret, listing }))
            }
            Some(Report::Failed(reason)) => bail!("{reason}"),
            None => self.ended().await.and(Err(anyhow!("it was stopped while loading"))),
        }
    }

    /// Waits for an end that the parent has not asked for. That is no failure if a signal did, as Ctrl+C
    /// does by reaching the children too.
    pub async fn ended(&mut self) -> Result<()> {
        // Waiting would close the pipe, which tells the child to end.
        let _input = self.0.stdin.take();
        let status = self.0.wait().await?;
        ensure!(status.success(), "its process has ended ({status})");
        Ok(())
    }

    pub async fn stop(mut self) {
        if tokio::time::timeout(STOP_TIME, self.0.wait()).await.is_err() {
            let _ = self.0.kill().await;
        }
    }
}
