//! Matrix products of one input with several matrices or stacks, in two parallel regions. The first
//! prepares the activations: it quantises or reorders them into the kernel's tiles. The second
//! multiplies. `matmul_plan` decides what each task does.

use std::{array::from_fn, ops::Range};

use super::{
    kernels::{MAX_TILE_ROWS, Packed},
    machine::Machine,
    matmul_plan::{Band, MatmulPlan, Product},
    view::MatrixView,
};
use crate::backend::host::Rows;

/// Fewer activations than this are prepared on one thread, since starting a parallel region would
/// take longer than the work.
const SHARED_PREPARATION_VALUES: usize = 1 << 12;

/// What one matrix of a stack multiplies, and where its output goes: an expert's rows, or a head's
/// columns.
struct RowGroup<'a> {
    /// The output's rows. Row `r` comes from the input's row `order[r]`, or `r` if there is no
    /// order.
    rows: Range<usize>,
    order: Option<&'a [u32]>,
    input_column: usize,
    out_column: usize,
}

/// Which rows each matrix of a stack multiplies, and of what kind they are.
#[derive(Clone, Copy)]
pub struct Grouping<'a> {
    /// Matrix `i` gives the output's rows `bounds[i]..bounds[i + 1]`.
    pub bounds: &'a [usize],
    /// Output row `r` comes from the input's row `order[r]`, or `r` if there is no order.
    pub order: Option<&'a [u32]>,
    /// For each row of the output, or else empty if no row is bulk.
    pub is_bulk: &'a [bool],
}

impl Machine {
    /// `outs[i] = x · matrices[i]ᵀ`. `is_bulk` is as in `Grouping`.
    pub fn project<const N: usize>(
        &mut self,
        x: &Rows,
        is_bulk: &[bool],
        matrices: [&Packed; N],
        outs: [&mut Rows; N],
    ) {
        self.project_groups(
            x,
            Grouping { bounds: &[0, x.rows()], order: None, is_bulk },
            matrices,
            outs,
        );
    }

    /// A grouped GEMM, for experts.
    pub fn project_groups<const N: usize>(
        &mut self,
        x: &Rows,
        Grouping { bounds, order, is_bulk }: Grouping,
        stacks: [&Packed; N],
        mut outs: [&mut Rows; N],
    ) {
        assert!(bounds.is_sorted() && stacks.iter().all(|stack| stack.count + 1 == bounds.len()));
        for (out, stack) in outs.iter_mut().zip(stacks) {
            out.reshape(bounds[stack.count], stack.outputs);
        }
        let group = |i: usize| RowGroup {
            rows: bounds[i]..bounds[i + 1],
            order,
            input_column: 0,
            out_column: 0,
        };
        // SAFETY: sorted bounds give each group its own rows.
        unsafe { self.multiply(x, &group, is_bulk, &stacks, &outs.map(MatrixView::from)) }
    }

    /// A batched GEMM, for MLA. Matrix `h` of the stack multiplies the first columns of head `h` of
    /// `x`, and gives the first columns of head `h` of `out`, `[rows, heads, out_head_width]`.
    pub fn project_heads(
        &mut self,
        x: &Rows,
        stack: &Packed,
        out_head_width: usize,
        out: &mut Rows,
    ) {
        assert!(stack.outputs <= out_head_width);
        out.reshape(x.rows(), stack.count * out_head_width);
        let group = |head: usize| RowGroup {
            rows: 0..x.rows(),
            order: None,
            input_column: head * (x.width() / stack.count),
            out_column: head * out_head_width,
        };
        // SAFETY: each head has its own columns.
        unsafe { self.multiply(x, &group, &[], &[stack], &[out.into()]) }
    }

    /// # Safety
    /// The groups' rectangles of output must not overlap.
    unsafe fn multiply<'a>(
        &mut self,
        x: &Rows,
        group: &(impl Fn(usize) -> RowGroup<'a> + Sync),
        is_bulk: &[bool],
        stacks: &[&Packed],
        outs: &[MatrixView],
    ) {
        let Self { pool, kernels, profiler, plan, .. } = self;
        let lap = profiler.lap("prepare rows");
        let kernels = &**kernels;
        plan.cut_rows(stacks, pool.threads(), |i| group(i).rows, is_bulk, kernels);
        plan.cut_outputs(stacks, pool.threads(), kernels);
        let MatmulPlan { tiles, bands, products, prepared } = plan;
        let input = |band: &Band, row: usize| {
            let RowGroup { order, input_column, .. } = group(band.group);
            let row = x.row(order.map_or(row, |order| order[row] as usize));
            &row[input_column..][..stacks[band.stack].inputs]
        };

        let words = MatrixView::flat(prepared);
        let prepare = |tile: usize| {
            let tile = &tiles[tile];
            let mut rows = tile.rows.clone().map(|row| input(tile, row));
            let rows: [_; MAX_TILE_ROWS] = from_fn(|_| rows.next().unwrap_or_default());
            // SAFETY: each tile has its own words.
            let mut words = unsafe { words.part(0..1, tile.words.clone()) };
            tile.gemm(stacks, kernels).prepare(&rows[..tile.rows.len()], words.row_mut(0));
        };
        let rows: usize = tiles.iter().map(|tile| tile.rows.len()).sum();
        if rows * stacks[0].inputs < SHARED_PREPARATION_VALUES {
            (0..tiles.len()).for_each(prepare);
        } else {
            pool.run(tiles.len(), prepare);
        }
        drop(lap);

        let _lap = profiler.weighed_lap(|| {
            let is_first = |product: &&Product| {
                let band = &bands[product.band];
                band.rows.start == group(band.group).rows.start
            };
            let matrices = products.list.iter().filter(is_first).map(|first| stacks[first.stack]);
            (stacks[0].to_string(), matrices.map(|matrix| matrix.bytes_for(matrix.outputs)).sum())
        });
        pool.run_guided(products.units(), products.longest_run, |units| {
            for (&Product { stack, band, .. }, outputs) in products.shares(units, stacks) {
                let band = &bands[band];
                let column = group(band.group).out_column;
                let columns = column + outputs.start..column + outputs.end;
                // SAFETY: units cover their group's rectangle once, and the caller keeps those apart.
                let out = unsafe { outs[stack].part(band.rows.clone(), columns) };
                let activations = match band.words.is_empty() {
                    true => bytemuck::cast_slice(input(band, band.rows.start)),
                    false => &prepared[band.words.clone()],
                };
                let weights = stacks[stack].panels(band.group, outputs);
                band.gemm(stacks, kernels).multiply(weights, activations, out);
            }
        });
    }
}
