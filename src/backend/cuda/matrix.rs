//! Weights on the GPU, in the layouts that `kernels/formats.cuh` reads.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{allocation::Allocation, arguments::*, device::Device};
use crate::{
    backend::{
        LowRank,
        cpu::{Packed, packed_bytes},
    },
    quant::{Format, Lattice, Levels},
    weights::HostMatrix,
};

/// A stack of matrices, `[count, outputs, inputs]`. Floats stay row-major. Quantised formats are
/// repacked into the CPU back end's panel layout, with 32 rows to a panel.
pub struct Matrix {
    pub memory: Allocation,
    pub format: Format,
    /// Empty unless the format has one.
    grid: Arc<Allocation>,
    pub count: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// The size of one matrix of the stack.
    pub bytes: usize,
    pub adapter: Option<Box<LowRank<Self>>>,
}

pub fn load_grid(device: &Arc<Device>, format: Format) -> Arc<Allocation> {
    Arc::new(Allocation::with(device, format.lattice().map_or(&[], Lattice::grid)))
}

pub fn check_width(stack: &[HostMatrix]) -> Result<()> {
    let inputs = stack[0].columns;
    ensure!(
        inputs.is_multiple_of(GROUP),
        "a width of {inputs} is not a multiple of {GROUP}, as CUDA needs"
    );
    Ok(())
}

impl Matrix {
    pub fn empty(device: &Arc<Device>) -> Self {
        let (memory, format) = (Allocation::empty(device), Format::F32);
        let grid = load_grid(device, format);
        Self { memory, format, grid, count: 0, outputs: 0, inputs: 0, bytes: 0, adapter: None }
    }

    pub fn with_adapter(self, adapter: LowRank<Self>) -> Self {
        Self { adapter: Some(Box::new(adapter)), ..self }
    }

    pub fn load(device: &Arc<Device>, stack: &[HostMatrix]) -> Result<Self> {
        check_width(stack)?;
        let (HostMatrix { format, rows, columns, .. }, mut loaded) =
            (&stack[0], Self::empty(device));
        loaded.reshape(*format, [stack.len(), *rows, *columns], load_grid(device, *format));
        if format.is_quantized() {
            loaded.memory.write_at(0, Packed::plain(stack, PANEL)?.bytes());
        } else {
            for (index, matrix) in stack.iter().enumerate() {
                loaded.memory.write_at(index * loaded.bytes, &matrix.bytes);
                matrix.bytes.release();
            }
        }
        device.wait().map(|()| loaded)
    }

    /// Makes room for other weights, which the caller must then write.
    pub fn reshape(&mut self, format: Format, shape: [usize; 3], grid: Arc<Allocation>) {
        [self.count, self.outputs, self.inputs] = shape;
        let rows = self.outputs.next_multiple_of(if format.is_quantized() { PANEL } else { 1 });
        (self.format, self.grid, self.bytes) =
            (format, grid, packed_bytes(format, rows * self.inputs));
        let padding = if self.inputs.is_multiple_of(4 * GROUP) { 0 } else { MATRIX_PADDING };
        self.memory.reserve(self.count * self.bytes + padding);
        self.memory.write_at(self.count * self.bytes, &[0u8; MATRIX_PADDING][..padding]);
    }

    pub fn codebook(&self) -> Codebook {
        let levels = match self.format.levels() {
            Levels::Table(table) => bytemuck::cast(table),
            Levels::Minus(_) => [0; 4],
        };
        Codebook { grid: self.grid.address(), levels }
    }
}
