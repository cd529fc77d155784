//! Takes the place of `gpu.rs` in a build without the `cuda` feature.

use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};

use super::flags::Flags;
use crate::backend::{Profile, cpu::Cpu};

/// It has no values, so none of its methods can be called.
pub enum Gpu {}

impl Gpu {
    pub fn open(_index: u16, _flags: &Flags) -> Result<Self> {
        bail!("this build has no CUDA support (build with --features cuda)")
    }

    pub fn count() -> u16 {
        0
    }

    pub fn number(&self) -> u16 {
        match *self {}
    }

    pub fn has_driver() -> bool {
        false
    }

    pub fn name(&self) -> &str {
        match *self {}
    }

    pub fn arithmetic(&self) -> String {
        match *self {}
    }

    pub fn free_bytes(&self) -> Result<usize> {
        match *self {}
    }

    pub fn overhead_bytes(&self) -> usize {
        match *self {}
    }

    pub fn backend(&self, _cpu: &Arc<Mutex<Cpu>>, _handover: Option<usize>) -> Cpu {
        match *self {}
    }

    pub fn bandwidth(&self) -> f64 {
        match *self {}
    }

    pub fn profile(_gpus: &[Self], work: impl FnOnce() -> Result<()>) -> Result<Profile> {
        work().map(|()| Profile::default())
    }
}
