//! Connections. A client that stalls, whether sending or reading, is hung up on after a while, and
//! an idle one gives way when the process runs short of files.

use std::{io::ErrorKind, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
    http::{HeaderValue, header},
    response::Response,
    serve::Listener,
};
use futures_util::TryFutureExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{self, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Notify, OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, sleep, timeout_at},
};
use tokio_io_timeout::TimeoutWriter;
use tower::ServiceExt;

use super::{
    in_flight::{InFlight, until_written},
    listener::ignore_new_connections,
};

/// Limits a request's headers, and the part of a reply that is waiting to be sent.
const BUFFER_BYTES: usize = 64 << 10;
const LINGER: Duration = Duration::from_secs(10);
/// The usual limit of 1024 files would be reached before the queue is full.
const WANTED_FILES: u64 = 1 << 16;
/// Not for connections, so that the model, the key file and the log can always be opened.
const RESERVED_FILES: u64 = 64;
/// A connection never gives way sooner than this, because its request may be on its way.
const LEAST_IDLE_TIME: Duration = Duration::from_millis(500);
/// For the last packet of a handshake to arrive. It is well under the second after which a client
/// repeats its first packet.
const HANDSHAKE_TIME: Duration = Duration::from_millis(250);
/// How long a connection may stay idle after a handover. Closing one can cross a request on its way,
/// so this outlasts the 5 seconds for which httpx, and so the Python SDKs, reuse a connection.
const LAST_IDLE_TIME: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Serving,
    /// New connections go to another process. Each open one ends with its next reply.
    HandingOver,
    /// Each connection ends with the reply that it is sending, or at once if it is idle.
    Closing,
}

pub struct Server {
    shared: Arc<Shared>,
}

struct Shared {
    router: Router,
    timeout: Option<Duration>,
    /// Each listener and each connection holds a receiver.
    phase: watch::Sender<Phase>,
    requests: InFlight,
    /// A permit for each connection that the limit on open files allows.
    places: Arc<Semaphore>,
    /// Idle connections wait on this in line, so the one that has been idle longest gives way.
    place_wanted: Notify,
}

impl Server {
    pub fn start(listeners: Vec<TcpListener>, router: Router, timeout: Option<Duration>) -> Self {
        let files = rlimit::increase_nofile_limit(WANTED_FILES).unwrap_or(WANTED_FILES);
        let places = files.min(WANTED_FILES) - RESERVED_FILES.min(files / 2);
        let (phase, receiver) = watch::channel(Phase::Serving);
        let shared = Arc::new(Shared {
            router,
            timeout,
            phase,
            requests: InFlight::default(),
            places: Arc::new(Semaphore::new(places as usize)),
            place_wanted: Notify::new(),
        });
        for listener in listeners {
            tokio::spawn(Arc::clone(&shared).accept(listener, receiver.clone()));
        }
        Self { shared }
    }

    /// Waits until every reply has been written. The server still takes connections.
    pub async fn idle(&self) {
        self.shared.requests.idle_during(|| async {}).await;
    }

    /// Leaves the port to the other servers that share it, and serves the open connections to their
    /// end.
    pub async fn hand_over(&self) {
        self.shared.phase.send_replace(Phase::HandingOver);
        self.shared.phase.closed().await;
    }

    /// Waits for the replies that are on their way.
    pub async fn close(&self) {
        self.shared.phase.send_replace(Phase::Closing);
        self.shared.phase.closed().await;
    }
}

async fn reached(receiver: &mut watch::Receiver<Phase>, phase: Phase) {
    let _ = receiver.wait_for(|&now| now >= phase).await;
}

impl Shared {
    async fn accept(self: Arc<Self>, mut listener: TcpListener, mut phase: watch::Receiver<Phase>) {
        loop {
            let connection = tokio::select! {
                connection = Listener::accept(&mut listener) => connection,
                () = reached(&mut phase, Phase::HandingOver) => break,
            };
            self.admit(connection).await;
        }
        if *phase.borrow() == Phase::HandingOver
            && let Err(error) = self.empty_backlog(listener).await
        {
            tracing::warn!("connections that were not yet accepted may be reset: {error}");
        }
    }

    /// Closing a listener resets the connections that wait in its backlog, so this takes them first.
    async fn empty_backlog(self: &Arc<Self>, mut listener: TcpListener) -> io::Result<()> {
        let ignoring = ignore_new_connections(&listener);
        let deadline = Instant::now() + HANDSHAKE_TIME;
        while Instant::now() < deadline
            && let Ok(connection) = timeout_at(deadline, Listener::accept(&mut listener)).await
        {
            self.admit(connection).await;
        }
        // The runtime may not have heard of the latest connections yet, so ask the system itself.
        let listener = listener.into_std()?;
        loop {
            match listener.accept() {
                Ok((stream, client)) => {
                    stream.set_nonblocking(true)?;
                    self.admit((TcpStream::from_std(stream)?, client)).await;
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return ignoring,
                Err(error) => return Err(error),
            }
        }
    }

    /// Waits for a place. Further connections wait in the backlog meanwhile.
    async fn admit(self: &Arc<Self>, (stream, client): (TcpStream, SocketAddr)) {
        if self.places.available_permits() == 0 {
            self.place_wanted.notify_one();
        }
        if let Ok(place) = Arc::clone(&self.places).acquire_owned().await {
            tokio::spawn(Arc::clone(self).converse(stream, client, self.phase.subscribe(), place));
        }
    }

    async fn converse(
        self: Arc<Self>,
        mut stream: TcpStream,
        client: SocketAddr,
        phase: watch::Receiver<Phase>,
        _place: OwnedSemaphorePermit,
    ) {
        let _ = stream.set_nodelay(true);
        let requests = InFlight::default();
        let serve = async {
            self.answer(&mut stream, client, &requests, phase).await;
            // Closing on a client that is still sending would reset the connection, and lose the
            // refusal.
            let _ = stream.shutdown().await;
            let _ = tokio::time::timeout(LINGER, io::copy(&mut stream, &mut io::sink())).await;
        };
        let give_way = requests.idle_during(|| async {
            sleep(LEAST_IDLE_TIME).await;
            self.place_wanted.notified().await;
        });
        tokio::select! {
            biased;
            () = serve => {}
            () = give_way => {}
        }
    }

    async fn answer(
        self: &Arc<Self>,
        stream: &mut TcpStream,
        client: SocketAddr,
        requests: &InFlight,
        mut phase: watch::Receiver<Phase>,
    ) {
        let service = service_fn(|mut request: Request<Incoming>| {
            request.extensions_mut().insert(ConnectInfo(client));
            let (shared, counted) = (Arc::clone(self), [requests.count(), self.requests.count()]);
            self.router.clone().oneshot(request).map_ok(move |mut response: Response| {
                // A client that is told of the close sends no request that could cross it.
                if *shared.phase.borrow() != Phase::Serving
                    || shared.places.available_permits() == 0
                {
                    let close = HeaderValue::from_static("close");
                    response.headers_mut().insert(header::CONNECTION, close);
                }
                response.map(|body| until_written(body, counted))
            })
        });
        let mut writer = TimeoutWriter::new(stream);
        writer.set_timeout(self.timeout);
        let writer = pin!(writer);
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(self.timeout);
        // Without `writev`, hyper would copy each chunk, and the request would stop counting early.
        http.max_buf_size(BUFFER_BYTES).writev(true);
        let mut connection = pin!(http.serve_connection(TokioIo::new(writer), service));
        let time_to_close = async {
            reached(&mut phase, Phase::HandingOver).await;
            tokio::select! {
                () = reached(&mut phase, Phase::Closing) => {}
                () = requests.idle_during(|| sleep(LAST_IDLE_TIME)) => {}
            }
        };
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = time_to_close => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }
}
