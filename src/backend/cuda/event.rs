//! Events, with which one stream waits for another, on the same GPU or not.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{CUevent, CUevent_flags};

use super::{device::Device, libcuda::*};

pub struct Event {
    pub device: Arc<Device>,
    /// Null if the device has failed, which then makes no more calls.
    pub handle: CUevent,
}

// SAFETY: the driver's calls on an event may come from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(device: &Arc<Device>) -> Self {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call has made the context current.
        let handle = device.call(|_| unsafe { output(|event| cuEventCreate(event, flags)) });
        Self { device: Arc::clone(device), handle: handle.unwrap_or(ptr::null_mut()) }
    }

    /// Records the event after all work so far on its device's main stream.
    pub fn record(&self) {
        // SAFETY: both handles are alive.
        self.device.call(|main| unsafe { cuEventRecord(self.handle, main.stream) });
    }

    /// Makes later work on the main stream of `device` wait until the latest recording is reached.
    pub fn hold_up(&self, device: &Device) {
        if !self.handle.is_null() {
            // SAFETY: both handles are alive.
            device.call(|main| unsafe { cuStreamWaitEvent(main.stream, self.handle, 0) });
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it for any stream that still waits for it.
        self.device.call(|_| unsafe { cuEventDestroy_v2(self.handle) });
    }
}
