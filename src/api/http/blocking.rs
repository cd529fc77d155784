//! Keeps long work off the few threads that serve connections.

use tokio::task::AbortHandle;

use super::error::ApiError;

/// For work that grows with the request, which must not hold up other connections. If the
/// client leaves while the work waits for a thread, it is never started.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    let task = tokio::task::spawn_blocking(work);
    let _abort = AbortOnDrop(task.abort_handle());
    task.await.map_err(|_| ApiError::panicked())
}

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
