//! Host memory for weights and activations, in huge pages where the system has them.
//!
//! With small pages, decode would keep missing the TLB, since it streams the weights for every
//! token. Prefill would keep taking page faults, since it touches hundreds of megabytes for the
//! first time.

use std::{
    io,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;
use memmap2::MmapMut;

pub fn huge_pages(size: usize) -> io::Result<MmapMut> {
    let bytes = MmapMut::map_anon(size)?;
    prefer_huge_pages(&bytes);
    Ok(bytes)
}

pub fn prefer_huge_pages(_bytes: &MmapMut) {
    #[cfg(target_os = "linux")]
    let _ = _bytes.advise(memmap2::Advice::HugePage);
}

/// Working memory that only grows.
#[derive(Default)]
pub struct Scratch<T>(Option<MmapMut>, PhantomData<T>);

impl<T: Pod> Scratch<T> {
    /// Growing loses the values. The new memory is not touched here, so its page faults are spread
    /// over the threads that first write it.
    pub fn reserve(&mut self, len: usize) {
        if self.len() < len {
            self.0 = None;
            self.0 =
                Some(huge_pages(len.next_power_of_two() * size_of::<T>()).expect("out of memory"));
        }
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.0.as_deref_mut().map_or(&mut [], bytemuck::cast_slice_mut)
    }
}
