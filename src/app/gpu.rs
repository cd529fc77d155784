//! A CUDA GPU, as start-up and the benchmark see it.

use std::sync::Arc;

use anyhow::Result;

use super::flags::Flags;
use crate::backend::{
    Profile,
    cpu::Cpu,
    cuda::{Cuda, Device, OVERHEAD_BYTES, Tuning, is_installed},
};

pub struct Gpu(Arc<Device>);

impl Gpu {
    pub fn open(index: u16, flags: &Flags) -> Result<Self> {
        let tuning = flags.cuda_tuning.unwrap_or_default();
        let graph_rows = if flags.no_cuda_graphs { 0 } else { tuning.graph_rows };
        Device::open(index, Tuning { graph_rows, ..tuning }).map(Self)
    }

    pub fn has_driver() -> bool {
        is_installed()
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// All that determines how it rounds, apart from the executable.
    pub fn arithmetic(&self) -> String {
        let Tuning { attention_chunk, attention_chains, attention_stretch, .. } = self.0.tuning;
        format!(
            "CUDA on {}, {attention_chunk}, {attention_chains}, {attention_stretch}",
            self.name()
        )
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.0.free_bytes()
    }

    /// What the back end takes besides weights, KV cache and activations.
    pub fn overhead_bytes(&self) -> usize {
        OVERHEAD_BYTES
    }

    /// `cpu` runs the experts that are kept in host memory.
    pub fn backend(&self, cpu: Cpu) -> Cuda {
        Cuda::new(&self.0, Arc::new(cpu.into()))
    }

    /// The GPU's nominal memory bandwidth, in bytes per second.
    pub fn bandwidth(&self) -> f64 {
        self.0.bandwidth
    }

    /// Times each kernel that runs during `work`.
    pub fn profile(&self, work: impl FnOnce() -> Result<()>) -> Result<Profile> {
        self.0.queue().profile = Some(Profile::default());
        work()?;
        Ok(self.0.queue().profile.take().unwrap_or_default())
    }
}
