//! Connections. A client that stalls, whether sending or reading, is hung up on after a while.

use std::{pin::pin, time::Duration};

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{self, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_io_timeout::TimeoutWriter;

/// For a request's head, and for the part of a reply that is waiting to be sent.
const BUFFER_BYTES: usize = 64 << 10;
const LINGER: Duration = Duration::from_secs(10);

pub struct Server {
    /// The listener and each connection hold a receiver.
    closing: watch::Sender<()>,
}

impl Server {
    pub fn start(mut listener: TcpListener, router: Router, timeout: Option<Duration>) -> Self {
        // The usual limit of 1024 files would be reached before the queue is full.
        let _ = rlimit::increase_nofile_limit(1 << 16);
        let (closing, mut closes) = watch::channel(());
        tokio::spawn(async move {
            loop {
                let (stream, _) = tokio::select! {
                    connection = Listener::accept(&mut listener) => connection,
                    _ = closes.changed() => return,
                };
                let (router, closes) = (router.clone(), closes.clone());
                tokio::spawn(converse(stream, router, timeout, closes));
            }
        });
        Self { closing }
    }

    /// Waits for the replies that are on their way.
    pub async fn close(self) {
        self.closing.send_replace(());
        self.closing.closed().await;
    }
}

async fn converse(
    mut stream: TcpStream,
    router: Router,
    timeout: Option<Duration>,
    mut closes: watch::Receiver<()>,
) {
    let _ = stream.set_nodelay(true);
    {
        let mut writer = TimeoutWriter::new(&mut stream);
        writer.set_timeout(timeout);
        let writer = pin!(writer);
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(timeout).max_buf_size(BUFFER_BYTES);
        let mut connection =
            pin!(http.serve_connection(TokioIo::new(writer), TowerToHyperService::new(router)));
        tokio::select! {
            _ = &mut connection => {}
            _ = closes.changed() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
    drop(closes);
    // Closing on a client that is still sending would reset the connection, and lose the refusal.
    let _ = stream.shutdown().await;
    let _ = tokio::time::timeout(LINGER, io::copy(&mut stream, &mut io::sink())).await;
}
