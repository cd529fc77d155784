//! One GPU and its memory, behind safe calls.
//!
//! Every driver call first sends the queued launches, so everything happens in program order on one
//! stream. The first error is sticky: later calls do nothing, and every wait reports it. So ops
//! need not return errors, and none is lost.

use std::{
    hint,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use cudarc::driver::{
    result::{self, DriverError},
    sys::{self, CUdevice_attribute as Attribute, CUresult},
};

use super::{
    driver::{Handles, describe_error},
    queue::LaunchQueue,
    tuning::Tuning,
};

/// `cp.async` and bf16 tensor cores arrived with Ampere.
const OLDEST_CAPABILITY: i32 = 8;

/// With more launches in flight, or a larger upload, a driver call may block until the GPU catches
/// up. That wait has no timeout, so `Device::wait` is called first.
const MAX_PENDING_LAUNCHES: usize = 640;
const MAX_BUFFERED_COPY_BYTES: usize = 64 << 10;

pub struct Device {
    pub name: String,
    /// The GPU's nominal memory bandwidth, in bytes per second.
    pub bandwidth: f64,
    pub tuning: Tuning,
    handles: Handles,
    queue: Mutex<LaunchQueue>,
    error: OnceLock<String>,
}

// SAFETY: the driver's handles may be used from any thread that has made the context current, as
// `call` does, and the queue's lock keeps such uses apart.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub fn open(index: u16, tuning: Tuning) -> Result<Arc<Self>> {
        // SAFETY: only tries to load the library. Any other call would panic without it.
        ensure!(unsafe { sys::is_culib_present() }, "the NVIDIA driver (libcuda) is not installed");
        result::init().map_err(describe_error).context("the NVIDIA driver does not start")?;
        let count = result::device::get_count().map_err(describe_error)?;
        ensure!(i32::from(index) < count, "there is no GPU {index}; the driver sees {count}");
        let ordinal = result::device::get(index.into()).map_err(describe_error)?;
        let name = result::device::get_name(ordinal).map_err(describe_error)?;
        let attribute = |which| {
            // SAFETY: the driver has just given us this device.
            unsafe { result::device::get_attribute(ordinal, which) }.map_err(describe_error)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        ensure!(
            major >= OLDEST_CAPABILITY,
            "{name} has compute capability {major}.{minor}, and {OLDEST_CAPABILITY}.0 is needed"
        );
        let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).unwrap_or(0);
        let bus_bits =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).unwrap_or(0);
        let handles = Handles::new(ordinal).map_err(describe_error);
        Ok(Arc::new(Self {
            handles: handles.context(
                "the kernels do not load; the driver must be as new as the nvcc that built them",
            )?,
            bandwidth: 2e3 * f64::from(kilohertz) * f64::from(bus_bits) / 8.0,
            queue: Mutex::default(),
            error: OnceLock::new(),
            name,
            tuning,
        }))
    }

    pub fn queue(&self) -> MutexGuard<'_, LaunchQueue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends the queued launches, then makes a driver call that is ordered after them.
    fn call<T>(&self, call: impl FnOnce(&Handles) -> Result<T, DriverError>) -> Option<T> {
        let mut queue = self.queue();
        if self.error.get().is_some() {
            queue.discard();
            return None;
        }
        // SAFETY: the context lives as long as `self`.
        let result = unsafe { result::ctx::set_current(self.handles.context) }
            .and_then(|()| queue.send(&self.handles, &self.tuning))
            .and_then(|()| call(&self.handles));
        result.map_err(|error| self.error.set(describe_error(error).to_string())).ok()
    }

    fn check(&self) -> Result<()> {
        self.error.get().map_or(Ok(()), |error| bail!("the CUDA device failed: {error}"))
    }

    /// Waits for all work so far. It polls, because the driver's own wait has no time limit.
    pub fn wait(&self) -> Result<()> {
        let (start, patience) =
            (Instant::now(), Duration::from_secs(self.tuning.timeout_seconds as u64));
        // SAFETY: the stream lives as long as `self`.
        let is_busy = |handles: &Handles| match unsafe { sys::cuStreamQuery(handles.stream) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(true),
            other => other.result().map(|()| false),
        };
        while self.call(is_busy) == Some(true) {
            if start.elapsed() > patience {
                let _ = self.error.set(format!("no answer for {} seconds", patience.as_secs()));
            }
            hint::spin_loop();
        }
        self.queue().pending = 0;
        self.check()
    }

    /// Waits if many launches are in flight, so that a long pass cannot fill the driver's queue. A
    /// later wait reports any failure.
    pub fn pace(&self) {
        if self.queue().pending > MAX_PENDING_LAUNCHES {
            let _ = self.wait();
        }
    }

    pub fn free_bytes(&self) -> Result<usize> {
        let free = self.call(|_| result::mem_get_info()).map_or(0, |(free, _)| free);
        self.check().map(|()| free)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // A GPU that has failed or hung is left to the driver: any call might block.
        if self.wait().is_ok() {
            *self.queue() = LaunchQueue::default();
            // SAFETY: the stream is ours, and nothing is running on it.
            let _ = unsafe { result::stream::destroy(self.handles.stream) };
        }
    }
}

/// GPU memory that can grow. Growing moves it, and loses the contents.
pub struct Allocation {
    device: Arc<Device>,
    address: u64,
    bytes: usize,
}

impl Allocation {
    pub fn empty(device: &Arc<Device>) -> Self {
        Self { device: Arc::clone(device), address: 0, bytes: 0 }
    }

    pub fn with<T: Pod>(device: &Arc<Device>, values: &[T]) -> Self {
        let mut allocation = Self::empty(device);
        allocation.write(values);
        allocation
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Makes room for `bytes`, and returns the address.
    pub fn reserve(&mut self, bytes: usize) -> u64 {
        if bytes > self.bytes {
            // Grow by at least a quarter, since a new address makes the CUDA graphs that use it
            // useless.
            let bytes = bytes.max(self.bytes + self.bytes / 4);
            *self = Self::empty(&self.device);
            // SAFETY: the memory is only ever used through its address.
            if let Some(address) = self.device.call(|_| unsafe { result::malloc_sync(bytes) }) {
                (self.address, self.bytes) = (address, bytes);
            }
        }
        self.address
    }

    /// Like `reserve`, but new memory is zeroed. For counters, which each kernel resets after use.
    pub fn reserve_zeroed(&mut self, bytes: usize) -> u64 {
        if bytes > self.bytes {
            self.reserve(bytes);
            // SAFETY: the range is this allocation.
            self.device.call(|h| unsafe {
                result::memset_d8_async(self.address, 0, self.bytes, h.stream)
            });
        }
        self.address
    }

    pub fn write<T: Pod>(&mut self, values: &[T]) {
        self.reserve(size_of_val(values));
        self.write_at(0, values);
    }

    /// Overwrites the elements from `first` on. After a failed allocation, it does nothing.
    pub fn write_at<T: Pod>(&mut self, first: usize, values: &[T]) {
        if size_of_val(values) > MAX_BUFFERED_COPY_BYTES {
            let _ = self.device.wait();
        }
        let offset = first * size_of::<T>();
        if !values.is_empty() && offset + size_of_val(values) <= self.bytes {
            // SAFETY: there is room, and the driver reads pageable memory before it returns.
            self.device.call(|h| unsafe {
                result::memcpy_htod_async(self.address + offset as u64, values, h.stream)
            });
        }
    }

    /// Waits for the GPU, and fills `out` from element `first` on.
    pub fn read<T: Pod>(&self, first: usize, out: &mut [T]) -> Result<()> {
        self.device.wait()?;
        let offset = first * size_of::<T>();
        assert!(offset + size_of_val(out) <= self.bytes);
        self.device.queue().counts.bytes_read_back += size_of_val(out);
        // SAFETY: the range was checked, and a copy to pageable memory ends within the call.
        self.device.call(|h| unsafe {
            result::memcpy_dtoh_async(out, self.address + offset as u64, h.stream)
        });
        self.device.check()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes > 0 && self.device.wait().is_ok() {
            // SAFETY: the memory is ours, and the launches that used it are over.
            self.device.call(|_| unsafe { result::free_sync(self.address) });
        }
    }
}
