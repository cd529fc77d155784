//! Weights on the GPU, in the layouts that `kernels/formats.cuh` reads.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{allocation::Allocation, arguments::*, device::Device};
use crate::{
    backend::cpu::Packed,
    quant::{Format, Lattice, Levels},
    weights::HostMatrix,
};

/// A stack of matrices, `[count, outputs, inputs]`. Floats stay row-major. Quantised formats are
/// repacked into the CPU back end's panel layout, with 32 rows to a panel.
pub struct Matrix {
    pub memory: Allocation,
    pub format: Format,
    /// Empty unless the format has one.
    grid: Allocation,
    pub count: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// The size of one matrix of the stack.
    pub bytes: usize,
}

impl Matrix {
    pub fn load(device: &Arc<Device>, stack: &[HostMatrix]) -> Result<Self> {
        let HostMatrix { format, rows: outputs, columns: inputs, .. } = stack[0];
        ensure!(
            inputs.is_multiple_of(GROUP),
            "a width of {inputs} is not a multiple of {GROUP}, as CUDA needs"
        );
        let packed = format.is_quantized().then(|| Packed::plain(stack, PANEL)).transpose()?;
        let mut pieces = match &packed {
            Some(packed) => vec![packed.bytes()],
            None => Vec::from_iter(stack.iter().map(|matrix| &*matrix.bytes)),
        };
        let total = |pieces: &[&[u8]]| pieces.iter().map(|piece| piece.len()).sum::<usize>();
        let bytes = total(&pieces) / stack.len();
        if !inputs.is_multiple_of(4 * GROUP) {
            pieces.push(&[0; MATRIX_PADDING]);
        }
        let (mut memory, mut offset) = (Allocation::empty(device), 0);
        memory.reserve(total(&pieces));
        for piece in pieces {
            memory.write_at(offset, piece);
            offset += piece.len();
        }
        stack.iter().for_each(|matrix| matrix.bytes.release());
        let grid = Allocation::with(device, format.lattice().map_or(&[], Lattice::grid));
        device.wait()?;
        Ok(Self { memory, format, grid, count: stack.len(), outputs, inputs, bytes })
    }

    pub fn codebook(&self) -> Codebook {
        let levels = match self.format.levels() {
            Levels::Table(table) => bytemuck::cast(table),
            Levels::Minus(_) => [0; 4],
        };
        Codebook { grid: self.grid.address(), levels }
    }
}
