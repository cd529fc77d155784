//! Matrices repacked into panels at load.

use std::{array::from_fn, fmt, ops::Range};

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::{
    coded::{BlockLayout, LayoutUser, with_layout},
    fields::LaneWriter,
    layouts::{self, FileLayout, Layout},
    sketch::Sketch,
    slim::{MOST_STRAYS, Palette, SlimBf16, Slimmer, Stray},
    walk::Walk,
};
use crate::{
    backend::{cpu::simd::Simd, scratch::huge_pages},
    quant::{Block, Format, Levels},
    weights::HostMatrix,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packing {
    /// The file's bits in another order.
    Plain(Format),
    SlimBf16,
    Sketch,
}

/// A stack of matrices, `[count, panels, blocks, fields, lanes]`. The last panel of each is padded
/// with zeroes.
pub struct Packed {
    pub packing: Packing,
    pub count: usize,
    pub outputs: usize,
    pub inputs: usize,
    pub panel_bytes: usize,
    pub lanes: usize,
    pub(super) walk: Walk,
    bytes: MmapMut,
    /// The levels of quantised weights, or the high bytes of `SlimBf16`. The rest is for the latter.
    pub palette: Palette,
    strays: Vec<Stray>,
    /// For each panel and one more, where its strays start.
    stray_starts: Vec<u32>,
}

/// One row of a matrix, and its lane of its panel.
struct Lane<'a> {
    source: &'a [u8],
    /// As in `Stray`.
    output: usize,
    panel: &'a mut [u8],
    lanes: usize,
}

impl Lane<'_> {
    /// Pairs each block's bytes in a file of `format` with its place in the panel.
    fn blocks<L: Layout>(
        &mut self,
        format: Format,
    ) -> impl Iterator<Item = (&[u8], LaneWriter<'_>)> {
        let (lane, lanes) = (self.output % self.lanes, self.lanes);
        let blocks = self.panel.chunks_exact_mut(L::BYTES * lanes);
        let writers = blocks.map(move |block| LaneWriter { block, lane, lanes });
        self.source.chunks_exact(format.bytes_for(L::COLUMNS)).zip(writers)
    }
}

struct Recoder<'a> {
    stack: &'a [HostMatrix],
    lanes: usize,
}

impl LayoutUser for Recoder<'_> {
    type Output = Result<Packed>;

    fn with<L: BlockLayout>(self, _: L) -> Result<Packed> {
        let format = self.stack[0].format;
        let packed =
            Packed::pack::<L>(self.stack, self.lanes, Packing::Plain(format), |mut lane, _| {
                let mut block = Block::default();
                for (source, mut out) in lane.blocks::<L>(format) {
                    block.read(format, source);
                    L::pack(&block, &mut out);
                }
            })?;
        Ok(match format.levels() {
            Levels::Table(palette) => Packed { palette, ..packed },
            Levels::Minus(_) => packed,
        })
    }
}

impl Packed {
    pub fn plain(stack: &[HostMatrix], lanes: usize) -> Result<Self> {
        match stack[0].format {
            Format::F32 => Self::reorder::<layouts::F32>(stack, lanes),
            Format::F16 => Self::reorder::<layouts::F16>(stack, lanes),
            Format::Bf16 => Self::reorder::<layouts::Bf16>(stack, lanes),
            Format::Fp8 => Self::reorder::<layouts::Fp8>(stack, lanes),
            format => with_layout(format, Recoder { stack, lanes }),
        }
    }

    fn reorder<L: FileLayout>(stack: &[HostMatrix], lanes: usize) -> Result<Self> {
        let format = stack[0].format;
        Self::pack::<L>(stack, lanes, Packing::Plain(format), |mut lane, _| {
            lane.blocks::<L>(format).for_each(|(source, mut out)| L::pack(source, &mut out));
        })
    }

    /// Slim where the weights allow it, and otherwise plain.
    pub fn smallest(stack: &[HostMatrix], lanes: usize) -> Result<Self> {
        let slimmer = (stack[0].format == Format::Bf16).then(|| Slimmer::fit(stack));
        let Some(slimmer) = slimmer.flatten() else { return Self::plain(stack, lanes) };
        let packed =
            Self::pack::<SlimBf16>(stack, lanes, Packing::SlimBf16, |mut lane, strays| {
                let output = lane.output as u32;
                for (block, (source, mut out)) in lane.blocks::<SlimBf16>(Format::Bf16).enumerate()
                {
                    slimmer.pack(source, &mut out, |column, weight| {
                        let column = (block * SlimBf16::COLUMNS + column) as u32;
                        strays.push(Stray { output, column, weight });
                    });
                }
            })?;
        // The sample may have missed an odd matrix of the stack.
        let weights = packed.count * packed.outputs * packed.inputs;
        if packed.strays.len() as f64 > 2.0 * MOST_STRAYS * weights as f64 {
            drop(packed);
            return Self::plain(stack, lanes);
        }
        let start =
            |panel| packed.strays.partition_point(|s| (s.output as usize) < panel * lanes) as u32;
        let stray_starts = (0..=packed.bytes.len() / packed.panel_bytes).map(start).collect();
        Ok(Self { palette: slimmer.palette, stray_starts, ..packed })
    }

    /// `None` for a width that it cannot have.
    pub fn sketch(matrix: &HostMatrix, lanes: usize) -> Result<Option<Self>> {
        let sketch_row = |lane: Lane, _: &mut Vec<Stray>| {
            let mut weights = vec![0.0; matrix.columns];
            matrix.format.dequantize(lane.source, &mut weights);
            let blocks = lane.panel.chunks_exact_mut(Sketch::BYTES * lanes);
            for (weights, block) in weights.as_chunks().0.iter().zip(blocks) {
                Sketch::pack(weights, &mut LaneWriter { block, lane: lane.output % lanes, lanes });
            }
        };
        let stack = std::slice::from_ref(matrix);
        let pack = || Self::pack::<Sketch>(stack, lanes, Packing::Sketch, sketch_row);
        matrix.columns.is_multiple_of(Sketch::COLUMNS).then(pack).transpose()
    }

    fn pack<L: Layout>(
        stack: &[HostMatrix],
        lanes: usize,
        packing: Packing,
        pack_row: impl Fn(Lane, &mut Vec<Stray>) + Sync,
    ) -> Result<Self> {
        let HostMatrix { rows: outputs, columns: inputs, .. } = stack[0];
        ensure!(
            inputs % L::COLUMNS == 0,
            "a width of {inputs} is not a multiple of {}",
            L::COLUMNS
        );
        let (panels, panel_bytes) =
            (outputs.div_ceil(lanes), inputs / L::COLUMNS * L::BYTES * lanes);
        let mut bytes = huge_pages(stack.len() * panels * panel_bytes)
            .context("no memory is left for the weights")?;
        let pack_panel = |(index, panel): (usize, &mut [u8])| {
            let (matrix, first_row) = (&stack[index / panels], index % panels * lanes);
            let mut strays = Vec::new();
            for (lane, row) in (first_row..outputs).take(lanes).enumerate() {
                let (source, output) = (matrix.row(row), index * lanes + lane);
                pack_row(Lane { source, output, panel, lanes }, &mut strays);
            }
            strays
        };
        let strays =
            bytes.par_chunks_mut(panel_bytes).enumerate().flat_map_iter(pack_panel).collect();
        stack.iter().for_each(|matrix| matrix.bytes.release());
        let (count, palette, stray_starts) = (stack.len(), Palette::default(), Vec::new());
        Ok(Self {
            packing,
            count,
            outputs,
            inputs,
            panel_bytes,
            lanes,
            walk: Walk::best(),
            bytes,
            palette,
            strays,
            stray_starts,
        })
    }

    #[cfg(feature = "cuda")]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn is_quantized(&self) -> bool {
        match self.packing {
            Packing::Plain(format) => format.is_quantized(),
            other => other == Packing::Sketch,
        }
    }

    pub fn bytes_for(&self, outputs: usize) -> usize {
        outputs.div_ceil(self.lanes) * self.panel_bytes
    }

    /// The panels of matrix `index` that give `outputs`, which must start a panel.
    pub fn panels(&self, index: usize, outputs: Range<usize>) -> Panels<'_> {
        assert!(outputs.start.is_multiple_of(self.lanes) && outputs.end <= self.outputs);
        let first = index * self.outputs.div_ceil(self.lanes) + outputs.start / self.lanes;
        Panels { matrix: self, first, count: outputs.len().div_ceil(self.lanes) }
    }
}

impl fmt::Display for Packed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.packing {
            Packing::Plain(format) => write!(f, "{format} "),
            other => write!(f, "{other:?} "),
        }?;
        if self.count > 1 {
            write!(f, "{}x", self.count)?;
        }
        write!(f, "{}x{}", self.outputs, self.inputs)
    }
}

/// Consecutive panels of one matrix.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub(super) matrix: &'a Packed,
    first: usize,
    count: usize,
}

impl<'a> Panels<'a> {
    pub(super) fn panel(self, index: usize) -> &'a [u8] {
        let len = self.matrix.panel_bytes;
        &self.matrix.bytes[(self.first + index) * len..][..len]
    }

    pub(super) fn clamp(self, index: usize) -> usize {
        index.min(self.count - 1)
    }

    /// All panels' indices, `N` at a time, the last one repeated to fill up. Each of the `N` walks
    /// its own stretch, so that each is one long stream.
    pub(super) fn abreast<const N: usize>(self) -> impl Iterator<Item = [usize; N]> {
        let stretch = self.count.div_ceil(N);
        (0..stretch).map(move |i| from_fn(|stream| self.clamp(stream * stretch + i)))
    }

    /// All panels' indices as neighbours, the last one repeated to fill up.
    pub(super) fn in_pairs(self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.count).step_by(2).map(move |first| [first, self.clamp(first + 1)])
    }

    /// Each one's output among these panels', its column and its weight. They are prefetched.
    pub(super) fn strays(
        self,
        simd: impl Simd,
    ) -> impl Iterator<Item = (usize, usize, f32)> + Clone {
        let Packed { strays, stray_starts, lanes, .. } = self.matrix;
        let [start, end] = [self.first, self.first + self.count]
            .map(|panel| stray_starts.get(panel).map_or(0, |&start| start as usize));
        let (strays, first) = (&strays[start..end], self.first * lanes);
        simd.prefetch(strays.as_ptr().cast());
        strays.iter().map(move |s| (s.output as usize - first, s.column as usize, s.weight))
    }
}
