//! Runs the routed experts of some rows on the CPU.
//!
//! The rows and their routing come back in one read. The GPU then works on whatever was queued after
//! that, such as the shared expert, while the CPU computes.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;

use super::{
    allocation::Allocation, arguments::*, buffer::Buffer, device::Device, kernel::Kernel,
    queue::Launch,
};
use crate::{
    backend::{
        cpu::{Cpu, Packed},
        host::Rows,
        operands::Glu,
        scalar::ExpertChoice,
    },
    weights::HostMatrix,
};

/// All GPUs of a model share one, so that their threads do not compete for the cores.
pub type SharedCpu = Arc<Mutex<Cpu>>;

pub struct HostExperts {
    device: Arc<Device>,
    cpu: SharedCpu,
    /// The rows that `fetch` was given. The buffers below hold only those rows, with no gaps.
    runs: Vec<Range<usize>>,
    input: Rows,
    /// `[rows, chosen]`: the experts' numbers, and their weights.
    choices: (Vec<u32>, Vec<f32>),
    sums: Rows,
    uploaded: Buffer,
}

impl HostExperts {
    pub fn new(device: &Arc<Device>, cpu: SharedCpu) -> Self {
        Self {
            device: Arc::clone(device),
            cpu,
            runs: Vec::new(),
            input: Rows::default(),
            choices: Default::default(),
            sums: Rows::default(),
            uploaded: Buffer::empty(device),
        }
    }

    pub fn pack(&self, stack: &[HostMatrix]) -> Result<Packed> {
        self.cpu.lock().unwrap_or_else(PoisonError::into_inner).pack_plainly(stack)
    }

    /// Waits for some `runs` of the rows of `x`, and for their `chosen` experts and factors.
    pub fn fetch(
        &mut self,
        runs: Vec<Range<usize>>,
        x: &Buffer,
        [experts, factors]: [&Allocation; 2],
        chosen: usize,
    ) -> Result<()> {
        let (rows, (numbers, weights)) = (runs.iter().map(Range::len).sum(), &mut self.choices);
        self.runs = runs;
        self.input.reshape(rows, x.width);
        numbers.resize(rows * chosen, 0);
        weights.resize(rows * chosen, 0.0);
        let mut reads = Vec::new();
        for (memory, width, mut out) in [
            (x.memory(), x.width, bytemuck::cast_slice_mut(self.input.values_mut())),
            (experts, chosen, &mut numbers[..]),
            (factors, chosen, bytemuck::cast_slice_mut(weights)),
        ] {
            for run in &self.runs {
                let own = out.split_off_mut(..run.len() * width).expect("there is room for all");
                reads.push(memory.download(run.start * width, own)?);
            }
        }
        self.device.read(reads)
    }

    /// Writes the fetched rows' routed parts of `out`, which start at `column`.
    pub fn compute(&mut self, experts: Glu<&Packed>, out: &Buffer, column: usize) {
        let Self { device, input, sums, choices: (numbers, weights), .. } = self;
        let hidden = input.width();
        device.send();
        sums.reshape(input.rows(), hidden);
        sums.values_mut().fill(0.0);
        if !device.queue().is_dry_run {
            let choice = |(&expert, &weight)| ExpertChoice { expert: expert as usize, weight };
            let choices = numbers.iter().zip(&*weights).map(choice);
            let mut cpu = self.cpu.lock().unwrap_or_else(PoisonError::into_inner);
            cpu.add_experts(input, experts, choices, sums);
        }
        self.uploaded.upload(sums);
        let (mut first, parts) = (0, (out.width - column) / hidden);
        for run in &self.runs {
            let arguments = PlaceSumsArguments {
                sums: self.uploaded.view().slice(first..first + run.len()).address,
                out: out.view().slice(run.clone()).address + (column * size_of::<f32>()) as u64,
                hidden: hidden as u32,
                out_row_step: out.width as u32,
            };
            let launch = Launch::new(Kernel::PlaceSums, [run.len(), parts, 1], ROW_THREADS, 0);
            // SAFETY: `slice` checked that both buffers have these rows.
            unsafe { device.queue().push(launch, &arguments) };
            first += run.len();
        }
    }
}
