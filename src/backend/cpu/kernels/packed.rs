//! Repacks matrices into panels at load, and hands runs of panels to the kernels. `panel` explains
//! the layout. Once a matrix is repacked, its pages of the mapped file are released.

use std::{array::from_fn, fmt, ops::Range};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::{
    float_layouts::{self, FileLayout},
    layout_of::{LayoutVisitor, with_layout},
    panel::{LaneWriter, Palette, PanelLayout},
    quantized_layouts::BlockLayout,
    read_order::ReadOrder,
    sketch::SketchLayout,
    slim_bf16::{MAX_OUTLIER_SHARE, Outlier, SlimBf16, SlimEncoder},
};
use crate::{
    backend::{
        cpu::{simd::Simd, slab::Piece},
        operands::LowRank,
    },
    quant::{Format, Levels},
    weights::HostMatrix,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packing {
    /// The layout of the file's format, in `float_layouts` or `quantized_layouts`.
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
    pub read_order: ReadOrder,
    bytes: Piece,
    /// The levels of a quantised format with a table, or the high bytes of `SlimBf16`.
    pub palette: Palette,
    /// The weights that `SlimBf16` could not hold, in order of output.
    outliers: Vec<Outlier>,
    /// `[panels + 1]`: where each panel's outliers start. Empty for other packings.
    outlier_starts: Vec<u32>,
    /// Only a stack of one matrix can have one.
    pub adapter: Option<Box<LowRank<Self>>>,
}

/// One row of a matrix in the file, and the panel that it goes into.
struct Lane<'a> {
    source: &'a [u8],
    /// The row's number, counted through the whole stack with its panels' padding.
    output: usize,
    panel: &'a mut [u8],
    lanes: usize,
}

impl Lane<'_> {
    /// Pairs each block's bytes in a file of `format` with its place in the panel.
    fn blocks<L: PanelLayout>(
        &mut self,
        format: Format,
    ) -> impl Iterator<Item = (&[u8], LaneWriter<'_>)> {
        let (lane, lanes) = (self.output % self.lanes, self.lanes);
        let blocks = self.panel.chunks_exact_mut(L::BYTES * lanes);
        let writers = blocks.map(move |block| LaneWriter { block, lane, lanes });
        self.source.chunks_exact(format.bytes_for(L::COLUMNS)).zip(writers)
    }
}

struct Repacker<'a> {
    stack: &'a [HostMatrix],
    lanes: usize,
}

impl LayoutVisitor for Repacker<'_> {
    type Output = Result<Packed>;

    fn with<L: BlockLayout>(self, _: L) -> Result<Packed> {
        let format = self.stack[0].format;
        let packed =
            Packed::pack::<L>(self.stack, self.lanes, Packing::Plain(format), |mut lane, _| {
                L::pack(format, lane.blocks::<L>(format));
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
            Format::F32 => Self::reorder::<float_layouts::F32>(stack, lanes),
            Format::F16 => Self::reorder::<float_layouts::F16>(stack, lanes),
            Format::Bf16 => Self::reorder::<float_layouts::Bf16>(stack, lanes),
            Format::Fp8 => Self::reorder::<float_layouts::Fp8>(stack, lanes),
            format => with_layout(format, Repacker { stack, lanes }),
        }
    }

    fn reorder<L: FileLayout>(stack: &[HostMatrix], lanes: usize) -> Result<Self> {
        let format = stack[0].format;
        Self::pack::<L>(stack, lanes, Packing::Plain(format), |mut lane, _| {
            lane.blocks::<L>(format).for_each(|(source, mut out)| L::pack(source, &mut out));
        })
    }

    /// Packs BF16 as `SlimBf16` if its values allow that, and everything else as `plain` does.
    pub fn smallest(stack: &[HostMatrix], lanes: usize) -> Result<Self> {
        let encoder = (stack[0].format == Format::Bf16).then(|| SlimEncoder::fit(stack));
        let Some(encoder) = encoder.flatten() else { return Self::plain(stack, lanes) };
        let packed =
            Self::pack::<SlimBf16>(stack, lanes, Packing::SlimBf16, |mut lane, outliers| {
                let output = lane.output as u32;
                for (block, (source, mut out)) in lane.blocks::<SlimBf16>(Format::Bf16).enumerate()
                {
                    encoder.pack(source, &mut out, |column, weight| {
                        let column = (block * SlimBf16::COLUMNS + column) as u32;
                        outliers.push(Outlier { output, column, weight });
                    });
                }
            })?;
        // The palette came from a sample, which may have missed an unusual matrix of the stack.
        let weights = packed.count * packed.outputs * packed.inputs;
        if packed.outliers.len() as f64 > 2.0 * MAX_OUTLIER_SHARE * weights as f64 {
            drop(packed);
            return Self::plain(stack, lanes);
        }
        let start =
            |panel| packed.outliers.partition_point(|s| (s.output as usize) < panel * lanes) as u32;
        let outlier_starts = (0..=packed.bytes.len() / packed.panel_bytes).map(start).collect();
        Ok(Self { palette: encoder.palette, outlier_starts, ..packed })
    }

    /// A 2-bit copy of `matrix`. `None` if its width is not a whole number of the sketch's blocks.
    pub fn sketch(matrix: &HostMatrix, lanes: usize) -> Result<Option<Self>> {
        let sketch_row = |lane: Lane, _: &mut Vec<Outlier>| {
            let mut weights = vec![0.0; matrix.columns];
            matrix.format.dequantize(lane.source, &mut weights);
            let blocks = lane.panel.chunks_exact_mut(SketchLayout::BYTES * lanes);
            for (weights, block) in weights.as_chunks().0.iter().zip(blocks) {
                SketchLayout::pack(
                    weights,
                    &mut LaneWriter { block, lane: lane.output % lanes, lanes },
                );
            }
        };
        let stack = std::slice::from_ref(matrix);
        let pack = || Self::pack::<SketchLayout>(stack, lanes, Packing::Sketch, sketch_row);
        matrix.columns.is_multiple_of(SketchLayout::COLUMNS).then(pack).transpose()
    }

    /// Calls `pack_row` for every row of the stack, with panels in parallel.
    fn pack<L: PanelLayout>(
        stack: &[HostMatrix],
        lanes: usize,
        packing: Packing,
        pack_row: impl Fn(Lane, &mut Vec<Outlier>) + Sync,
    ) -> Result<Self> {
        let HostMatrix { rows: outputs, columns: inputs, .. } = stack[0];
        ensure!(
            inputs % L::COLUMNS == 0,
            "a width of {inputs} is not a multiple of {}",
            L::COLUMNS
        );
        let (panels, panel_bytes) =
            (outputs.div_ceil(lanes), inputs / L::COLUMNS * L::BYTES * lanes);
        // CUDA may pin a stack of experts, which must then share no page with another.
        let allocate = if stack.len() > 1 { Piece::alone } else { Piece::sharing };
        let mut bytes = allocate(stack.len() * panels * panel_bytes)
            .context("no memory is left for the weights")?;
        let pack_panel = |(index, panel): (usize, &mut [u8])| {
            let (matrix, first_row) = (&stack[index / panels], index % panels * lanes);
            let mut outliers = Vec::new();
            for (lane, row) in (first_row..outputs).take(lanes).enumerate() {
                let (source, output) = (matrix.row(row), index * lanes + lane);
                pack_row(Lane { source, output, panel, lanes }, &mut outliers);
            }
            outliers
        };
        let outliers =
            bytes.par_chunks_mut(panel_bytes).enumerate().flat_map_iter(pack_panel).collect();
        stack.iter().for_each(|matrix| matrix.bytes.release());
        let (count, palette, outlier_starts) = (stack.len(), Palette::default(), Vec::new());
        Ok(Self {
            packing,
            count,
            outputs,
            inputs,
            panel_bytes,
            lanes,
            read_order: ReadOrder::best(),
            bytes,
            palette,
            outliers,
            outlier_starts,
            adapter: None,
        })
    }

    #[cfg(feature = "cuda")]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The size of each field of a block, in order. Only for what `plain` gives.
    #[cfg(feature = "cuda")]
    pub fn field_sizes(&self) -> Vec<usize> {
        struct FieldSizes;
        impl LayoutVisitor for FieldSizes {
            type Output = Vec<usize>;

            fn with<L: BlockLayout>(self, _: L) -> Vec<usize> {
                L::field_sizes()
            }
        }
        match self.packing {
            Packing::Plain(Format::F32) => float_layouts::F32::field_sizes(),
            Packing::Plain(Format::F16) => float_layouts::F16::field_sizes(),
            Packing::Plain(Format::Bf16) => float_layouts::Bf16::field_sizes(),
            Packing::Plain(Format::Fp8) => float_layouts::Fp8::field_sizes(),
            Packing::Plain(format) => with_layout(format, FieldSizes),
            Packing::SlimBf16 | Packing::Sketch => unreachable!("not packed plainly"),
        }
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

    /// The panels of matrix `index` that give `outputs`, whose start must be a multiple of `lanes`.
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
    pub(super) count: usize,
}

impl<'a> Panels<'a> {
    pub(super) fn panel(self, index: usize) -> &'a [u8] {
        let len = self.matrix.panel_bytes;
        &self.matrix.bytes[(self.first + index) * len..][..len]
    }

    pub(super) fn clamp(self, index: usize) -> usize {
        index.min(self.count - 1)
    }

    /// The panels' indices, `N` at a time, as `N` long sequential streams. Six panels in two
    /// streams give `[0, 3]`, `[1, 4]` and `[2, 5]`. The last panel is repeated to fill any gap.
    pub(super) fn in_streams<const N: usize>(self) -> impl Iterator<Item = [usize; N]> {
        let per_stream = self.count.div_ceil(N);
        (0..per_stream).map(move |i| from_fn(|stream| self.clamp(stream * per_stream + i)))
    }

    /// The panels' indices in adjacent pairs. An odd last panel is paired with itself.
    pub(super) fn in_pairs(self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.count).step_by(2).map(move |first| [first, self.clamp(first + 1)])
    }

    /// The outliers of these panels: each one's output, counted from the first panel, its column
    /// and its weight. Also starts to prefetch the list.
    pub(super) fn outliers(
        self,
        simd: impl Simd,
    ) -> impl Iterator<Item = (usize, usize, f32)> + Clone {
        let Packed { outliers, outlier_starts, lanes, .. } = self.matrix;
        let [start, end] = [self.first, self.first + self.count]
            .map(|panel| outlier_starts.get(panel).map_or(0, |&start| start as usize));
        let (outliers, first) = (&outliers[start..end], self.first * lanes);
        simd.prefetch(outliers.as_ptr().cast());
        outliers.iter().map(move |s| (s.output as usize - first, s.column as usize, s.weight))
    }
}
