//! Counts requests from the arrival of their headers until their replies have been written. That
//! tells an idle connection, or an idle server, from one whose client reads slowly.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use http_body_util::BodyExt;
use tokio::sync::watch;

#[derive(Default)]
pub struct InFlight(watch::Sender<usize>);

/// One request, which counts until this is dropped.
pub struct Counted(watch::Sender<usize>);

impl InFlight {
    pub fn count(&self) -> Counted {
        self.0.send_modify(|count| *count += 1);
        Counted(self.0.clone())
    }

    /// Returns once a `wait` has passed from start to end with no request in flight.
    pub async fn idle_during<F: Future>(&self, wait: impl Fn() -> F) {
        let mut count = self.0.subscribe();
        loop {
            let _ = count.wait_for(|&count| count == 0).await;
            tokio::select! {
                biased;
                _ = count.changed() => {}
                _ = wait() => return,
            }
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Keeps `counted` until the body has been written. hyper drops a body as soon as it has taken the
/// last chunk, which may be the whole reply, so each chunk has to hold on to it too.
pub fn until_written(body: Body, counted: [Counted; 2]) -> Body {
    struct Chunk {
        bytes: Bytes,
        _counted: Arc<[Counted; 2]>,
    }
    impl AsRef<[u8]> for Chunk {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    let counted = Arc::new(counted);
    Body::new(body.map_frame(move |frame| {
        frame.map_data(|bytes| Bytes::from_owner(Chunk { bytes, _counted: Arc::clone(&counted) }))
    }))
}
