//! Matrices repacked into panels at load.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::{
    fields::LaneWriter,
    layouts::{self, Layout},
};
use crate::{quant::Format, weights::HostMatrix};

/// A stack of matrices, `[count, panels, blocks, fields, lanes]`. The last panel of each is padded
/// with zeroes.
pub struct Packed {
    pub format: Format,
    pub count: usize,
    pub outputs: usize,
    pub inputs: usize,
    pub panel_bytes: usize,
    lanes: usize,
    bytes: MmapMut,
}

/// Consecutive panels of one matrix.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub(super) matrix: &'a Packed,
    pub(super) bytes: &'a [u8],
}

/// Decoding reads all the weights for every token, and small pages would keep missing the TLB.
pub fn huge_pages(size: usize) -> Result<MmapMut> {
    let bytes = MmapMut::map_anon(size).context("no memory is left for the weights")?;
    #[cfg(target_os = "linux")]
    let _ = bytes.advise(memmap2::Advice::HugePage);
    Ok(bytes)
}

impl Packed {
    pub fn new(stack: &[HostMatrix], lanes: usize) -> Result<Self> {
        match stack[0].format {
            Format::F32 => Self::pack::<layouts::F32>(stack, lanes),
            Format::F16 => Self::pack::<layouts::F16>(stack, lanes),
            Format::Bf16 => Self::pack::<layouts::Bf16>(stack, lanes),
            Format::Q8_0 => Self::pack::<layouts::Q8_0>(stack, lanes),
            Format::Q4_0 => Self::pack::<layouts::Q4_0>(stack, lanes),
            Format::Q5_0 => Self::pack::<layouts::Q5_0>(stack, lanes),
            Format::Iq4Nl => Self::pack::<layouts::Iq4Nl>(stack, lanes),
            Format::Q4K => Self::pack::<layouts::Q4K>(stack, lanes),
            Format::Q6K => Self::pack::<layouts::Q6K>(stack, lanes),
        }
    }

    fn pack<L: Layout>(stack: &[HostMatrix], lanes: usize) -> Result<Self> {
        let HostMatrix { format, rows: outputs, columns: inputs, .. } = stack[0];
        ensure!(
            inputs % L::COLUMNS == 0,
            "a width of {inputs} is not a multiple of {}",
            L::COLUMNS
        );
        let (panels, panel_bytes) =
            (outputs.div_ceil(lanes), inputs / L::COLUMNS * L::BYTES * lanes);
        let size = stack.len() * panels * panel_bytes;
        let mut bytes = huge_pages(size)?;
        bytes.par_chunks_mut(panel_bytes).enumerate().for_each(|(index, panel)| {
            let (matrix, first_row) = (&stack[index / panels], index % panels * lanes);
            for (lane, row) in (first_row..outputs).take(lanes).enumerate() {
                let sources = matrix.row(row).chunks_exact(format.bytes_for(L::COLUMNS));
                for (source, block) in sources.zip(panel.chunks_exact_mut(L::BYTES * lanes)) {
                    L::pack(source, &mut LaneWriter { block, lane, lanes });
                }
            }
        });
        stack.iter().for_each(|matrix| matrix.bytes.release());
        Ok(Self { format, count: stack.len(), outputs, inputs, panel_bytes, lanes, bytes })
    }

    #[cfg(feature = "cuda")]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The panels of matrix `index` that give `outputs`, which must start a panel.
    pub fn panels(&self, index: usize, outputs: Range<usize>) -> Panels<'_> {
        assert!(outputs.start.is_multiple_of(self.lanes) && outputs.end <= self.outputs);
        let first = index * self.outputs.div_ceil(self.lanes) + outputs.start / self.lanes;
        let len = outputs.len().div_ceil(self.lanes) * self.panel_bytes;
        Panels { matrix: self, bytes: &self.bytes[first * self.panel_bytes..][..len] }
    }
}
