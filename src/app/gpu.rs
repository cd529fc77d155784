//! A CUDA GPU, as start-up and the benchmark see it.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::flags::Flags;
use crate::backend::{
    Profile,
    cpu::Cpu,
    cuda::{Cuda, Device, OVERHEAD_BYTES, Tuning, count_gpus, is_installed},
};

pub struct Gpu(Arc<Device>);

impl Gpu {
    pub fn open(index: u16, flags: &Flags) -> Result<Self> {
        let tuning = flags.cuda_tuning.unwrap_or_default();
        let graph_rows = if flags.no_cuda_graphs { 0 } else { tuning.graph_rows };
        Device::open(index, Tuning { graph_rows, ..tuning }).map(Self)
    }

    /// How many the driver sees.
    pub fn count() -> u16 {
        count_gpus().unwrap_or(0)
    }

    pub fn number(&self) -> u16 {
        self.0.number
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
    /// `handover` is the size of a step's residual, if another GPU follows this one.
    pub fn backend(&self, cpu: &Arc<Mutex<Cpu>>, handover: Option<usize>) -> Cuda {
        handover.into_iter().fold(Cuda::new(&self.0, Arc::clone(cpu)), Cuda::handing_over)
    }

    /// The GPU's nominal memory bandwidth, in bytes per second.
    pub fn bandwidth(&self) -> f64 {
        self.0.bandwidth
    }

    /// Times each kernel that runs on one of `gpus` during `work`.
    pub fn profile(gpus: &[Self], work: impl FnOnce() -> Result<()>) -> Result<Profile> {
        gpus.iter().for_each(|gpu| gpu.0.queue().profile = Some(Profile::default()));
        work()?;
        let mut profile = Profile::default();
        for (label, spent) in gpus.iter().flat_map(|gpu| gpu.0.queue().profile.take()).flatten() {
            let total = profile.entry(label).or_default();
            total.calls += spent.calls;
            total.seconds += spent.seconds;
            total.weight_bytes += spent.weight_bytes;
        }
        Ok(profile)
    }
}
