//! Whole models: against golden values from other implementations, and from files in every layout.

#[cfg(feature = "cuda")]
mod cuda;
mod families;
mod files;
mod fp8;
mod golden;
mod lora;
mod quantized;
mod relatives;
mod settings;
mod stages;

use crate::backend::cpu::{Cpu, InstructionSet};

const PAGES: usize = 80;

/// The CPU back end with each set of kernels that this machine can run.
fn cpus() -> impl Iterator<Item = Cpu> {
    InstructionSet::available().map(|set| Cpu::new(2, Some(set)).unwrap())
}

fn cpu() -> Cpu {
    Cpu::new(2, None).unwrap()
}
