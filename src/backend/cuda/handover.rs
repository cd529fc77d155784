//! Hands a pass's residual from one GPU to the next, through pinned host memory.
//!
//! That needs no peer access. Events order the two copies, so the host waits for neither, and goes on to
//! queue the next GPU's kernels.

use std::{
    ffi::c_void,
    ptr, slice,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use cudarc::driver::sys::CU_MEMHOSTALLOC_PORTABLE;

use super::{buffer::Buffer, device::Device, event::Event, libcuda::*};
use crate::backend::{memory::ParkedRows, rows::Rows};

/// Pinned memory that one GPU fills and another empties.
pub struct Mailbox {
    /// Null if the device has failed.
    memory: *mut c_void,
    bytes: usize,
    filled: Event,
    emptied: Mutex<Option<Event>>,
}

// SAFETY: the memory is touched only by copies that the events keep apart, or after a wait.
unsafe impl Send for Mailbox {}
// SAFETY: as above.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    fn new(device: &Arc<Device>, bytes: usize) -> Self {
        // SAFETY: the call has made the context current.
        let allocate =
            || unsafe { output(|at| cuMemHostAlloc(at, bytes, CU_MEMHOSTALLOC_PORTABLE)) };
        let memory = device.call(|_| allocate()).unwrap_or(ptr::null_mut());
        Self { memory, bytes, filled: Event::new(device), emptied: Mutex::default() }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        let emptied = self.emptied.get_mut().unwrap_or_else(PoisonError::into_inner);
        if emptied.iter().chain([&self.filled]).all(|event| event.device.wait().is_ok()) {
            // SAFETY: the memory is ours, and all copies are over.
            self.filled.device.call(|_| unsafe { cuMemFreeHost(self.memory) });
        }
    }
}

/// The mailboxes that a GPU fills. It needs more than one only if several passes are suspended.
#[derive(Default)]
pub struct Mailboxes(Vec<Arc<Mailbox>>);

impl Mailboxes {
    pub fn add(&mut self, device: &Arc<Device>, bytes: usize) -> &Arc<Mailbox> {
        self.0.push_mut(Arc::new(Mailbox::new(device, bytes)))
    }

    /// Queues a copy of `buffer` to the host.
    pub fn post(&mut self, device: &Arc<Device>, buffer: &Buffer) -> PostedRows {
        let (rows, width) = (buffer.rows, buffer.width);
        let (bytes, is_free) =
            (size_of::<f32>() * rows * width, |of: &Arc<_>| Arc::strong_count(of) == 1);
        self.0.retain(|mailbox| !is_free(mailbox) || mailbox.bytes >= bytes);
        let mailbox = self
            .0
            .iter()
            .find(|mailbox| is_free(mailbox))
            .cloned()
            .unwrap_or_else(|| Arc::clone(self.add(device, bytes)));
        if !device.queue().is_dry_run {
            let emptied = mailbox.emptied.lock().unwrap_or_else(PoisonError::into_inner);
            emptied.iter().for_each(|emptied| emptied.hold_up(device));
            // SAFETY: both sides have room, and the stream has waited for the last reader.
            device.call(|main| unsafe {
                cuMemcpyDtoHAsync_v2(mailbox.memory, buffer.address(), bytes, main.stream)
            });
            mailbox.filled.record();
        }
        PostedRows { mailbox, rows, width }
    }
}

pub struct PostedRows {
    mailbox: Arc<Mailbox>,
    rows: usize,
    width: usize,
}

impl PostedRows {
    /// Queues a copy to `out`, which is on `device`.
    pub fn deliver(&self, device: &Arc<Device>, out: &mut Buffer) {
        let (Mailbox { memory, filled, emptied, .. }, to) =
            (&*self.mailbox, out.reshape(self.rows, self.width));
        device.depend_on(&filled.device);
        if device.queue().is_dry_run || memory.is_null() {
            return;
        }
        filled.hold_up(device);
        let bytes = size_of::<f32>() * self.rows * self.width;
        // SAFETY: both sides have room, and the stream has waited for the mailbox to be filled.
        device.call(|main| unsafe { cuMemcpyHtoDAsync_v2(to, *memory, bytes, main.stream) });
        let mut emptied = emptied.lock().unwrap_or_else(PoisonError::into_inner);
        emptied.take_if(|event| !Arc::ptr_eq(&event.device, device));
        emptied.get_or_insert_with(|| Event::new(device)).record();
    }
}

impl ParkedRows for PostedRows {
    fn into_rows(self: Box<Self>) -> Result<Rows> {
        self.mailbox.filled.device.wait()?;
        // SAFETY: the device works, so the memory exists, and the copy to it is over.
        let values =
            unsafe { slice::from_raw_parts(self.mailbox.memory.cast(), self.rows * self.width) };
        Ok(Rows::new(values.to_vec(), self.width))
    }
}
