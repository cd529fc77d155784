//! Opens the GPUs that the flags allow, and plans a model for them and for the host.

use anyhow::{Context, Error, Result, ensure};

use super::{
    fit::{GpuMemory, Machine, Plan, Wishes, fit},
    flags::{Flags, Kernels},
    gpu::Gpu,
    machine::MemoryBudget,
    model::Model,
};
use crate::weights::hub::TooLarge;

#[derive(Default)]
pub struct Devices {
    pub gpus: Vec<Gpu>,
    /// Why there is none, on a machine without a driver. It is logged after loading, so that a failed
    /// load prints just its error.
    pub notice: Option<Error>,
}

impl Devices {
    pub fn open(flags: &Flags) -> Result<Self> {
        flags.check()?;
        let (listed, named) = (flags.placement.listed_gpus(), flags.placement.named_gpus());
        if flags.placement.forbids_gpus() || flags.cpu_kernels == Kernels::Reference {
            ensure!(
                listed.is_empty(),
                "--device cuda cannot go with -ngl 0 or the reference kernels"
            );
            return Ok(Self::default());
        }
        // llama-server's `-sm none` alone asks for no particular GPU.
        if !listed.is_empty() || named.iter().any(|&number| number > 0) {
            let open = |&number| {
                Gpu::open(number, flags).with_context(|| format!("--device cuda:{number}"))
            };
            return Ok(Self { gpus: named.iter().map(open).collect::<Result<_>>()?, notice: None });
        }
        let count = if named.is_empty() { Gpu::count().max(1) } else { 1 };
        let (mut gpus, mut failures) = (Vec::new(), Vec::new());
        for number in 0..count {
            match Gpu::open(number, flags) {
                Ok(gpu) => gpus.push(gpu),
                Err(reason) => failures.push((number, reason)),
            }
        }
        if !Gpu::has_driver() {
            return Ok(Self { gpus, notice: failures.pop().map(|(_, reason)| reason) });
        }
        // This cannot wait until the model has loaded: the user expects the GPU to be used.
        for (number, reason) in failures {
            match gpus.len() {
                0 => tracing::warn!("running on the CPU: {reason:#}"),
                _ => tracing::warn!("cuda:{number} is not used: {reason:#}"),
            }
        }
        for (share, number) in flags.placement.shares().into_iter().flatten().zip(0..) {
            ensure!(
                share == 0.0 || gpus.is_empty() || gpus.iter().any(|gpu| gpu.number() == number),
                "--tensor-split gives a share to cuda:{number}, which is missing or cannot be used"
            );
        }
        Ok(Self { gpus, notice: None })
    }

    /// For the memory that is free now. The outer error is a device's.
    pub fn plan(&self, flags: &Flags, model: &Model) -> Result<Result<Plan, TooLarge>> {
        let memory = |gpu: &Gpu| {
            Ok(GpuMemory {
                number: gpu.number(),
                free: gpu.free_bytes()?,
                overhead: gpu.overhead_bytes(),
            })
        };
        let gpus = self.gpus.iter().map(memory).collect::<Result<_>>()?;
        let (machine, sizes) = (Machine { host: MemoryBudget::measure()?, gpus }, model.sizes());
        Ok(fit(sizes, &Wishes::of(flags, &sizes.footprint()), &machine))
    }
}
