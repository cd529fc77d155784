//! Copies from pinned host memory that run beside a GPU's kernels, on a stream of their own.

use std::{ops::Deref, sync::Arc};

use cudarc::driver::sys::CUstream;

use super::{allocation::Allocation, device::Device, driver::new_stream, event::Event, libcuda::*};
use crate::backend::cpu::Packed;

/// The CPU back end's weights, locked in memory so that the GPU can fetch them by itself.
pub struct Pinned {
    device: Arc<Device>,
    weights: Packed,
    /// The system may refuse. The weights then go through the device's staging memory.
    pub is_locked: bool,
}

impl Pinned {
    pub fn new(device: &Arc<Device>, weights: Packed) -> Self {
        let (start, len) = (weights.bytes().as_ptr().cast_mut(), weights.bytes().len());
        // SAFETY: the bytes stay where they are until `drop` has unregistered them.
        let result = device.call(|_| Ok(unsafe { cuMemHostRegister_v2(start.cast(), len, 0) }));
        Self { device: Arc::clone(device), weights, is_locked: result == Some(Ok(())) }
    }
}

impl Deref for Pinned {
    type Target = Packed;

    fn deref(&self) -> &Packed {
        &self.weights
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = self.weights.bytes().as_ptr().cast_mut();
        if self.is_locked && self.device.wait().is_ok() {
            // SAFETY: a `CopyStream` keeps what it copies alive until the main stream has caught up.
            self.device.call(|_| unsafe { cuMemHostUnregister(start.cast()) });
        }
    }
}

/// Brings some matrices to the GPU, into memory of its own.
pub struct CopyStream {
    device: Arc<Device>,
    /// `None` if the device has failed.
    stream: Option<CUstream>,
    event: Event,
    landing: Allocation,
    /// What the latest copy reads.
    sources: Vec<Arc<Pinned>>,
}

// SAFETY: the stream is only used inside `Device::call`.
unsafe impl Send for CopyStream {}

impl CopyStream {
    pub fn new(device: &Arc<Device>) -> Self {
        Self {
            device: Arc::clone(device),
            // SAFETY: the call has made the context current.
            stream: device.call(|_| unsafe { new_stream() }),
            event: Event::new(device),
            landing: Allocation::empty(device),
            sources: Vec::new(),
        }
    }

    /// Starts to copy `sources`, once the kernels queued so far are done with the last copy.
    pub fn start(&mut self, sources: Vec<Arc<Pinned>>) {
        let (Some(stream), event) = (self.stream, self.event.handle) else { return };
        self.join();
        self.sources = sources;
        let start = self.landing.reserve(self.sources.iter().map(|s| s.bytes().len()).sum());
        if self.device.queue().is_dry_run {
            return;
        }
        let places = Vec::from_iter(self.places());
        for (source, &at) in self.sources.iter().zip(&places).filter(|(s, _)| !s.is_locked) {
            self.landing.write_at((at - start) as usize, source.bytes());
        }
        self.event.record();
        // SAFETY: there is room for all sources, and they are kept until after the next `join`.
        self.device.call(|_| unsafe {
            cuStreamWaitEvent(stream, event, 0)?;
            for (source, &at) in self.sources.iter().zip(&places).filter(|(s, _)| s.is_locked) {
                let bytes = source.bytes();
                cuMemcpyHtoDAsync_v2(at, bytes.as_ptr().cast(), bytes.len(), stream)?;
            }
            cuEventRecord(event, stream)
        });
    }

    /// Makes the kernels that are queued from now on wait for the copy. Returns each source's address
    /// on the GPU.
    pub fn join(&mut self) -> Vec<u64> {
        self.event.hold_up(&self.device);
        self.places().collect()
    }

    fn places(&self) -> impl Iterator<Item = u64> {
        self.sources.iter().scan(self.landing.address(), |at, source| {
            Some(std::mem::replace(at, *at + source.bytes().len() as u64))
        })
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        self.join();
        if let (Some(stream), Ok(())) = (self.stream, self.device.wait()) {
            // SAFETY: the stream is ours, and nothing is running.
            self.device.call(|_| unsafe { cuStreamDestroy_v2(stream) });
        }
    }
}
