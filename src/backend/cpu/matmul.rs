//! Matrix products, any number of them in two parallel regions. The first prepares the activations:
//! it applies any SwiGLU, and quantises or reorders them into the kernel's tiles. The second multiplies.
//! `matmul_plan` cuts both into tasks.

use std::{array::from_fn, cell::RefCell};

use super::{
    adapter::{Reduction, Schedule},
    kernels::{Kernels, MAX_TILE_ROWS, Packed},
    machine::Machine,
    matmul_input::{Grouping, Input},
    matmul_plan::{Band, Matmul, MatmulPlan, Product},
    view::MatrixView,
};
use crate::backend::host::Rows;

/// Fewer activations than this are prepared on one thread, since starting a parallel region would
/// take longer than the work.
const SHARED_PREPARATION_VALUES: usize = 1 << 12;

thread_local! {
    /// A tile's rows after SwiGLU.
    static GATED: RefCell<Vec<f32>> = RefCell::default();
}

impl Machine {
    /// `outs[i] = x · matrices[i]ᵀ`. `is_bulk` is as in `Input`.
    pub fn project<const N: usize>(
        &mut self,
        x: &Rows,
        is_bulk: &[bool],
        matrices: [&Packed; N],
        outs: [&mut Rows; N],
    ) {
        let input = &Input::new(x, Grouping::Whole, is_bulk);
        self.multiply(matrices.map(|stack| Matmul { input, stack }).into_iter().zip(outs));
    }

    /// A batched GEMM, for MLA. Matrix `h` of the stack multiplies the first columns of head `h` of
    /// `x`, and gives head `h` of `out`.
    pub fn project_heads(&mut self, x: &Rows, stack: &Packed, out: &mut Rows) {
        let grouping = Grouping::Heads { input_width: x.width() / stack.count };
        self.multiply([(Matmul { input: &Input::new(x, grouping, &[]), stack }, out)]);
    }

    /// Writes each product to the buffer beside it.
    pub fn multiply<'a>(&mut self, products: impl IntoIterator<Item = (Matmul<'a>, &'a mut Rows)>) {
        let shaped = products.into_iter().map(|(matmul @ Matmul { input, stack }, out)| {
            let [rows, width] = input.output_shape(stack.count, stack.outputs);
            out.reshape(rows, width);
            (matmul, MatrixView::from(out))
        });
        let (matmuls, outs): (Vec<_>, Vec<_>) = shaped.unzip();
        let adapters = Schedule::of(&matmuls);
        self.plan_and_prepare(&matmuls, adapters);
        self.multiply_prepared(&matmuls, &outs, adapters);
        if adapters == Schedule::Overlapped {
            self.add_changes(&matmuls, &outs);
        }
    }

    fn plan_and_prepare(&mut self, matmuls: &[Matmul], adapters: Schedule) {
        let Self { pool, kernels, profiler, plan, .. } = self;
        let (_lap, kernels) = (profiler.lap("prepare rows"), &**kernels);
        plan.cut_rows(matmuls, pool.threads(), kernels);
        plan.cut_outputs(matmuls, pool.threads(), kernels);
        let reductions = match adapters {
            Schedule::Fused => Reduction::all(matmuls, &mut plan.reduced),
            Schedule::Overlapped => Vec::new(),
        };
        let (tiles, words) = (&plan.tiles, MatrixView::flat(&mut plan.prepared));
        let prepare = |tile: usize| {
            let tile = &tiles[tile];
            // SAFETY: each tile has its own words.
            let mut words = unsafe { words.part(0..1, tile.words.clone()) };
            let is_bulk =
                matmuls[tile.matmul].input.is_bulk.get(tile.rows.clone()).unwrap_or_default();
            with_activations(tile, matmuls, kernels, |rows| {
                tile.gemm(matmuls, kernels).prepare(rows, is_bulk, words.row_mut(0));
                for reduction in reductions.iter().filter(|each| each.input_of == tile.matmul) {
                    // SAFETY: the tiles of one matmul have different rows.
                    unsafe { reduction.run(kernels, rows, tile.rows.clone()) };
                }
            });
        };
        let values = |tile: &Band| tile.rows.len() * matmuls[tile.matmul].stack.inputs;
        if tiles.iter().map(values).sum::<usize>() < SHARED_PREPARATION_VALUES {
            (0..tiles.len()).for_each(prepare);
        } else {
            pool.run(tiles.len(), prepare);
        }
    }

    fn multiply_prepared(&mut self, matmuls: &[Matmul], outs: &[MatrixView], adapters: Schedule) {
        let Self { pool, kernels, profiler, plan, .. } = self;
        let MatmulPlan { bands, products, prepared, reduced, .. } = plan;
        let _lap = profiler.weighed_lap(|| {
            let is_first = |product: &&Product| {
                let band = &bands[product.band];
                band.rows.start == matmuls[band.matmul].input.output_rows(band.matrix).start
            };
            let stacks =
                products.list.iter().filter(is_first).map(|first| matmuls[first.matmul].stack);
            (matmuls[0].stack.to_string(), stacks.map(|stack| stack.bytes_for(stack.outputs)).sum())
        });
        let (reductions, reduced) = match adapters {
            Schedule::Fused => (Vec::new(), &reduced[..]),
            Schedule::Overlapped => (Reduction::all(matmuls, reduced), &[][..]),
        };
        // The reductions come first, so that other threads can make up for their time.
        let first_unit = reductions.len();
        pool.run_guided(first_unit + products.units(), products.longest_run, |tasks| {
            for reduction in reductions.iter().take(tasks.end).skip(tasks.start) {
                let matmul = reduction.input_of;
                let rows = 0..matmuls[matmul].input.x.rows();
                let tile = Band { matmul, matrix: 0, rows, is_bulk: false, words: 0..0 };
                // SAFETY: a reduction has one task.
                with_activations(&tile, matmuls, &**kernels, |rows| unsafe {
                    reduction.run(&**kernels, rows, tile.rows.clone())
                });
            }
            let units =
                tasks.start.saturating_sub(first_unit)..tasks.end.saturating_sub(first_unit);
            for (&Product { matmul, band, .. }, outputs) in products.calls(units, matmuls) {
                let (Matmul { input, stack }, band) = (matmuls[matmul], &bands[band]);
                let column = input.first_output_column(band.matrix, stack.outputs);
                let columns = column + outputs.start..column + outputs.end;
                // SAFETY: units cover their matrix's rectangle once, and `Input::output_shape` has
                // checked that those lie apart.
                let mut out = unsafe { outs[matmul].part(band.rows.clone(), columns) };
                let activations = match band.words.is_empty() {
                    true => bytemuck::cast_slice(band.activations(matmuls, band.rows.start)),
                    false => &prepared[band.words.clone()],
                };
                let (corner, rows) = ([band.rows.start, outputs.start], 0..out.rows());
                let weights = stack.panels(band.matrix, outputs);
                band.gemm(matmuls, &**kernels).multiply(weights, activations, out.rows_mut(rows));
                if let (Some(adapter), Some(reduced)) = (&stack.adapter, reduced.get(matmul)) {
                    adapter.add_change(&**kernels, reduced, corner, out);
                }
            }
        });
    }
}

/// Calls `take` with the tile's rows, after any SwiGLU.
fn with_activations(
    tile: &Band,
    matmuls: &[Matmul],
    kernels: &dyn Kernels,
    take: impl FnOnce(&[&[f32]]),
) {
    let Matmul { input, stack } = matmuls[tile.matmul];
    let prepare = |rows: &mut dyn Iterator<Item = &[f32]>| {
        let rows: [_; MAX_TILE_ROWS] = from_fn(|_| rows.next().unwrap_or_default());
        take(&rows[..tile.rows.len()]);
    };
    let Some(up) = input.up else {
        return prepare(&mut tile.rows.clone().map(|row| tile.activations(matmuls, row)));
    };
    GATED.with_borrow_mut(|gated| {
        gated.clear();
        for row in tile.rows.clone() {
            let start = gated.len();
            gated.extend_from_slice(tile.activations(matmuls, row));
            kernels.swiglu(&mut gated[start..], input.part_of(up, tile.matrix, row));
        }
        prepare(&mut gated.chunks_exact(stack.inputs));
    });
}
