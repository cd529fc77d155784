//! One GPU, behind safe calls.
//!
//! Every driver call first sends the queued launches, so everything happens in program order on one
//! stream. The first error is sticky: later calls do nothing, and every wait reports it. So ops
//! need not return errors, and none is lost.

use std::{
    hint, mem, ptr, slice,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

use super::{
    driver::{self, Handles, OpenGpu},
    libcuda::*,
    queue::LaunchQueue,
    tuning::Tuning,
};

/// A pass is sent in pieces of about this many launches, so that the GPU works on one while the host
/// makes the next.
const PIECE_LAUNCHES: usize = 64;
/// With more launches in flight, a driver call may block until the GPU catches up. That wait has no
/// timeout, so `Device::wait` is called first.
const MAX_IN_FLIGHT: usize = 640;
const STAGING_BYTES: usize = 32 << 20;

pub struct Device {
    pub number: u16,
    pub name: String,
    /// The GPU's nominal memory bandwidth, in bytes per second.
    pub bandwidth: f64,
    pub tuning: Tuning,
    handles: Handles,
    queue: Mutex<LaunchQueue>,
    staging: Mutex<Staging>,
    error: OnceLock<String>,
    /// The GPU that runs the layers before this one's.
    upstream: OnceLock<Arc<Device>>,
}

/// Pinned host memory, through which every copy goes. An asynchronous copy with
/// pageable memory may block, with no timeout.
struct Staging {
    memory: *mut u8,
    /// The GPU may still be reading this many bytes.
    used: usize,
}

/// A copy from the GPU, for `Device::read`. `Allocation::download` has checked its range.
pub struct Download<'a> {
    pub(super) address: u64,
    pub(super) out: &'a mut [u8],
}

// SAFETY: the driver's handles may be used from any thread that has made the context current, as
// `call` does, and the locks keep such uses apart.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub fn open(number: u16, tuning: Tuning) -> Result<Arc<Self>> {
        let OpenGpu { name, bandwidth, handles } = driver::open(number)?;
        // SAFETY: `open` has made the context current.
        let memory = unsafe { output(|memory| cuMemHostAlloc(memory, STAGING_BYTES, 0)) };
        let memory = memory.context("cannot pin host memory for the GPU")?.cast();
        Ok(Arc::new(Self {
            queue: Mutex::default(),
            staging: Mutex::new(Staging { memory, used: 0 }),
            error: OnceLock::new(),
            upstream: OnceLock::new(),
            number,
            name,
            bandwidth,
            tuning,
            handles,
        }))
    }

    pub fn queue(&self) -> MutexGuard<'_, LaunchQueue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends the queued launches, then makes a driver call that is ordered after them.
    pub(super) fn call<T>(
        &self,
        call: impl FnOnce(&Handles) -> Result<T, DriverError>,
    ) -> Option<T> {
        let mut queue = self.queue();
        if self.error.get().is_some() {
            queue.discard();
            return None;
        }
        // SAFETY: the context lives as long as `self`.
        let result = unsafe { cuCtxSetCurrent(self.handles.context) }
            .and_then(|()| queue.send(&self.handles, &self.tuning))
            .and_then(|()| call(&self.handles));
        result.map_err(|error| self.error.set(format!("{error} on cuda:{}", self.number))).ok()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.error.get().map_or(Ok(()), |error| bail!("the CUDA device failed: {error}"))
    }

    /// From now on, a failure of `other` is this device's too, since it would leave garbage here.
    pub(super) fn depend_on(&self, other: &Arc<Self>) {
        if !ptr::eq(self, &**other) {
            self.upstream.get_or_init(|| Arc::clone(other));
        }
    }

    /// Waits for all work so far. It polls, because the driver's own wait has no time limit.
    pub fn wait(&self) -> Result<()> {
        let (start, patience) =
            (Instant::now(), Duration::from_secs(self.tuning.timeout_seconds as u64));
        if let Some(upstream) = self.upstream.get() {
            self.send();
            if let (Err(_), Some(error)) = (upstream.wait(), upstream.error.get()) {
                let _ = self.error.set(error.clone());
            }
        }
        // SAFETY: the stream lives as long as `self`.
        let is_busy = |handles: &Handles| match unsafe { cuStreamQuery(handles.stream) } {
            Err(DriverError::NOT_READY) => Ok(true),
            other => other.map(|()| false),
        };
        while self.call(is_busy) == Some(true) {
            if start.elapsed() > patience {
                let (seconds, number) = (patience.as_secs(), self.number);
                let _ =
                    self.error.set(format!("no answer for {seconds} seconds from cuda:{number}"));
            }
            hint::spin_loop();
        }
        self.queue().in_flight = 0;
        self.check()
    }

    /// Has the GPU start on the queued launches.
    pub fn send(&self) {
        self.call(|_| Ok(()));
    }

    /// Sends a piece of a long pass, and waits if the driver's queue could fill. A later wait reports
    /// any failure.
    pub fn pace(&self) {
        if self.queue().unsent >= PIECE_LAUNCHES {
            self.send();
        }
        if self.queue().in_flight > MAX_IN_FLIGHT {
            let _ = self.wait();
        }
    }

    pub fn free_bytes(&self) -> Result<usize> {
        // SAFETY: the call writes two integers.
        let free = self.call(|_| unsafe { output(|free| cuMemGetInfo_v2(free, &mut 0)) });
        self.check().map(|()| free.unwrap_or(0))
    }

    /// Queues a copy to the GPU. It waits only if the staging memory is full.
    ///
    /// # Safety
    /// The bytes from `address` on must be in a live allocation.
    pub(super) unsafe fn upload(&self, address: u64, bytes: &[u8]) {
        let mut staging = self.staging.lock().unwrap_or_else(PoisonError::into_inner);
        for (piece, to) in bytes.chunks(STAGING_BYTES).zip((address..).step_by(STAGING_BYTES)) {
            if staging.used + piece.len() > STAGING_BYTES {
                let Ok(()) = self.wait() else { return };
                staging.used = 0;
            }
            // SAFETY: the staging memory has room from `used` on, which no copy is reading.
            self.call(|handles| unsafe {
                let from = staging.memory.add(staging.used);
                ptr::copy_nonoverlapping(piece.as_ptr(), from, piece.len());
                cuMemcpyHtoDAsync_v2(to, from.cast(), piece.len(), handles.stream)
            });
            staging.used += piece.len().next_multiple_of(64);
        }
    }

    /// Waits for the work so far and for the `downloads`: just once, if the staging memory holds them
    /// all. A dry run reads zeroes.
    pub fn read<'a>(&self, downloads: impl IntoIterator<Item = Download<'a>>) -> Result<()> {
        if self.queue().is_dry_run {
            downloads.into_iter().for_each(|download| download.out.fill(0));
            return Ok(());
        }
        let mut staging = self.staging.lock().unwrap_or_else(PoisonError::into_inner);
        let (memory, mut pending, mut used) = (staging.memory, Vec::new(), 0);
        let mut deliver = |pending: Vec<(usize, &mut [u8])>| {
            self.wait()?;
            for (at, out) in pending {
                // SAFETY: the copy to these bytes is over.
                out.copy_from_slice(unsafe { slice::from_raw_parts(memory.add(at), out.len()) });
            }
            staging.used = 0;
            Ok(())
        };
        for Download { address, out } in downloads {
            self.queue().counts.bytes_read_back += out.len();
            for (piece, from) in
                out.chunks_mut(STAGING_BYTES).zip((address..).step_by(STAGING_BYTES))
            {
                if used + piece.len() > STAGING_BYTES {
                    deliver(mem::take(&mut pending))?;
                    used = 0;
                }
                // SAFETY: there is room, and the stream has done all earlier uploads before it
                // overwrites their bytes.
                self.call(|handles| unsafe {
                    cuMemcpyDtoHAsync_v2(memory.add(used).cast(), from, piece.len(), handles.stream)
                });
                let len = piece.len();
                pending.push((used, piece));
                used += len;
            }
        }
        deliver(pending)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // A GPU that has failed or hung is left to the driver: any call might block.
        if self.wait().is_ok() {
            *self.queue() = LaunchQueue::default();
            let staging = self.staging.get_mut().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: both are ours, nothing is running, and nothing uses them again.
            let _ = unsafe { (cuMemFreeHost(staging.memory.cast()), self.handles.close()) };
        }
    }
}
