//! GPU memory.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;

use super::{
    device::{Device, Download},
    libcuda::*,
};

/// GPU memory that can grow. Growing moves it, and loses the contents. A server's allocations all
/// reach their full size in a dry run at start.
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
            *self = Self::empty(&self.device);
            // SAFETY: the memory is only ever used through its address.
            let allocated = self.device.call(|_| unsafe { output(|at| cuMemAlloc_v2(at, bytes)) });
            if let Some(address) = allocated {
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
            self.device.call(|h| unsafe { cuMemsetD8Async(self.address, 0, self.bytes, h.stream) });
        }
        self.address
    }

    pub fn write<T: Pod>(&mut self, values: &[T]) -> u64 {
        self.reserve(size_of_val(values));
        self.write_at(0, values);
        self.address
    }

    /// Overwrites the elements from `first` on. After a failed allocation, it does nothing.
    pub fn write_at<T: Pod>(&mut self, first: usize, values: &[T]) {
        let offset = first * size_of::<T>();
        if offset + size_of_val(values) <= self.bytes {
            // SAFETY: there is room.
            unsafe {
                self.device.upload(self.address + offset as u64, bytemuck::cast_slice(values))
            };
        }
    }

    /// Waits for the GPU, and fills `out` from element `first` on.
    pub fn read<T: Pod>(&self, first: usize, out: &mut [T]) -> Result<()> {
        self.device.read([self.download(first, out)?])
    }

    /// Like `read`, but only once it is given to `Device::read`.
    pub fn download<'a, T: Pod>(&'a self, first: usize, out: &'a mut [T]) -> Result<Download<'a>> {
        self.device.check()?;
        let offset = first * size_of::<T>();
        assert!(offset + size_of_val(out) <= self.bytes);
        Ok(Download { address: self.address + offset as u64, out: bytemuck::cast_slice_mut(out) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes > 0 && self.device.wait().is_ok() {
            // SAFETY: the memory is ours, and the launches that used it are over.
            self.device.call(|_| unsafe { cuMemFree_v2(self.address) });
        }
    }
}
