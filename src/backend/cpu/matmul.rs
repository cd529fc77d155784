//! Runs many matrix products of one input: one parallel region prepares its rows, and one multiplies.

use std::{array::from_fn, ops::Range};

use super::{
    Machine,
    kernels::{MAX_TILE_ROWS, Multiplier, Packed, even_runs},
    window::Window,
};
use crate::backend::{host::Rows, scratch::Scratch};

/// Most rows in a task. Their activations stay in the second-level cache.
const BAND_ROWS: usize = 192;
const FEWEST_BAND_ROWS: usize = 4;
/// Quantised weights that several tiles read stay there too.
const REUSED_BYTES: usize = 256 << 10;
/// Otherwise long tasks give long streams. Towards the end they shrink, so that threads end together.
const STREAMED_BYTES: Range<usize> = 48 << 10..2 << 20;
/// As many as a kernel takes abreast; a lone row of a quantised product takes twice that.
const TASK_PANELS_MULTIPLE: usize = 4;
/// Fewer values are prepared sooner than a region is handed over.
const SHARED_PREPARATION_VALUES: usize = 1 << 14;

/// The memory that is reused from product to product.
#[derive(Default)]
pub struct Plan {
    tiles: Vec<Band>,
    bands: Vec<Band>,
    tasks: Vec<Task>,
    prepared: Scratch<u32>,
}

/// What matrix `i` of each stack multiplies, and where that goes.
struct Group<'a> {
    /// Of the output, and of the input unless there is an `order`.
    rows: Range<usize>,
    order: Option<&'a [u32]>,
    input_column: usize,
    out_column: usize,
}

/// Some rows of a group, prepared for a stack and for the later ones that are packed alike.
struct Band {
    stack: usize,
    group: usize,
    rows: Range<usize>,
    words: Range<usize>,
}

struct Task {
    stack: usize,
    band: usize,
    outputs: Range<usize>,
}

impl Machine {
    /// Each matrix times every row.
    pub fn project<const N: usize>(
        &mut self,
        x: &Rows,
        matrices: [&Packed; N],
        outs: [&mut Rows; N],
    ) {
        self.project_groups(x, None, &[0, x.rows()], matrices, outs);
    }

    /// Matrix `i` of each stack times the rows `bounds[i]..bounds[i + 1]`, into those same rows.
    /// With `order`, the input's rows are taken in that order.
    pub fn project_groups<const N: usize>(
        &mut self,
        x: &Rows,
        order: Option<&[u32]>,
        bounds: &[usize],
        stacks: [&Packed; N],
        mut outs: [&mut Rows; N],
    ) {
        assert!(bounds.is_sorted() && stacks.iter().all(|stack| stack.count + 1 == bounds.len()));
        for (out, stack) in outs.iter_mut().zip(stacks) {
            out.reshape(bounds[stack.count], stack.outputs);
        }
        let group = |i: usize| Group {
            rows: bounds[i]..bounds[i + 1],
            order,
            input_column: 0,
            out_column: 0,
        };
        // SAFETY: sorted bounds give each group its own rows.
        unsafe { self.multiply(x, &group, &stacks, &outs.map(Window::from)) }
    }

    /// Matrix `h` of the stack times the start of head `h` of `x`, into the start of head `h` of
    /// `out`, whose heads are `out_head_width` wide.
    pub fn project_heads(
        &mut self,
        x: &Rows,
        stack: &Packed,
        out_head_width: usize,
        out: &mut Rows,
    ) {
        assert!(stack.outputs <= out_head_width);
        out.reshape(x.rows(), stack.count * out_head_width);
        let group = |head: usize| Group {
            rows: 0..x.rows(),
            order: None,
            input_column: head * (x.width() / stack.count),
            out_column: head * out_head_width,
        };
        // SAFETY: each head has its own columns.
        unsafe { self.multiply(x, &group, &[stack], &[out.into()]) }
    }

    /// # Safety
    /// The groups' rectangles of output must not overlap.
    unsafe fn multiply<'a>(
        &mut self,
        x: &Rows,
        group: &(impl Fn(usize) -> Group<'a> + Sync),
        stacks: &[&Packed],
        outs: &[Window],
    ) {
        let Self { pool, kernels, stopwatch, plan, .. } = self;
        let lap = stopwatch.lap("prepare rows");
        let multiplier = |stack: usize| kernels.multiplier(stacks[stack].packing);
        plan.cut_rows(stacks, pool.threads(), |i| group(i).rows, multiplier);
        plan.cut_tasks(stacks, pool.threads());
        let Plan { tiles, bands, tasks, prepared } = plan;

        let words = Window::flat(prepared);
        let prepare = |tile: usize| {
            let (tile, stack) = (&tiles[tile], tiles[tile].stack);
            let Group { order, input_column, .. } = group(tile.group);
            let source = |row: usize| x.row(order.map_or(row, |order| order[row] as usize));
            let mut rows =
                tile.rows.clone().map(|row| &source(row)[input_column..][..stacks[stack].inputs]);
            let rows: [_; MAX_TILE_ROWS] = from_fn(|_| rows.next().unwrap_or_default());
            // SAFETY: each tile has its own words.
            let mut words = unsafe { words.part(0..1, tile.words.clone()) };
            multiplier(stack).prepare(&rows[..tile.rows.len()], words.row_mut(0));
        };
        let rows: usize = tiles.iter().map(|tile| tile.rows.len()).sum();
        if rows * stacks[0].inputs < SHARED_PREPARATION_VALUES {
            (0..tiles.len()).for_each(prepare);
        } else {
            pool.run(tiles.len(), prepare);
        }
        drop(lap);

        let _lap = stopwatch.weighed_lap(|| {
            let is_first = |task: &&Task| {
                bands[task.band].rows.start == group(bands[task.band].group).rows.start
            };
            let bytes = |task: &Task| stacks[task.stack].bytes_for(task.outputs.len());
            (stacks[0].to_string(), tasks.iter().filter(is_first).map(bytes).sum())
        });
        pool.run(tasks.len(), |task| {
            let (Task { stack, outputs, .. }, band) = (&tasks[task], &bands[tasks[task].band]);
            let column = group(band.group).out_column;
            let columns = column + outputs.start..column + outputs.end;
            // SAFETY: tasks cover their group's rectangle once, and the caller keeps those apart.
            let out = unsafe { outs[*stack].part(band.rows.clone(), columns) };
            let weights = stacks[*stack].panels(band.group, outputs.clone());
            multiplier(*stack).multiply(weights, &prepared[band.words.clone()], out);
        });
    }
}

/// The first of the stacks that is packed like this one.
fn first_alike(stacks: &[&Packed], stack: usize) -> usize {
    (0..stack).find(|&other| stacks[other].packing == stacks[stack].packing).unwrap_or(stack)
}

impl Plan {
    fn cut_rows(
        &mut self,
        stacks: &[&Packed],
        threads: usize,
        rows_of: impl Fn(usize) -> Range<usize>,
        multiplier: impl Fn(usize) -> Box<dyn Multiplier>,
    ) {
        self.tiles.clear();
        self.bands.clear();
        // A narrow matrix, like a router, can be shared out only by rows.
        let widest =
            stacks.iter().map(|s| s.count * s.outputs / s.lanes / TASK_PANELS_MULTIPLE).max();
        let fewest_bands = (2 * threads).div_ceil(widest.unwrap_or(0).max(1));
        let mut used = 0;
        for stack in (0..stacks.len()).filter(|&stack| first_alike(stacks, stack) == stack) {
            let multiplier = multiplier(stack);
            let row_words = multiplier.row_words(stacks[stack].inputs);
            for group in 0..stacks[stack].count {
                let band_rows = rows_of(group).len().div_ceil(fewest_bands);
                for rows in even_runs(rows_of(group), band_rows.clamp(FEWEST_BAND_ROWS, BAND_ROWS))
                {
                    let start = used;
                    for rows in even_runs(rows.clone(), multiplier.tile_rows(rows.len())) {
                        let words = used..used + rows.len() * row_words;
                        used = words.end;
                        self.tiles.push(Band { stack, group, rows, words });
                    }
                    self.bands.push(Band { stack, group, rows, words: start..used });
                }
            }
        }
        self.prepared.reserve(used);
    }

    fn cut_tasks(&mut self, stacks: &[&Packed], threads: usize) {
        let Self { bands, tasks, .. } = self;
        let products = (0..bands.len()).flat_map(|band| {
            let owner = bands[band].stack;
            let users = (0..stacks.len()).filter(move |&stack| first_alike(stacks, stack) == owner);
            users.map(move |stack| (stack, band))
        });
        let bytes_of = |(stack, _): (usize, usize)| stacks[stack].bytes_for(stacks[stack].outputs);
        let mut bytes_left: usize = products.clone().map(bytes_of).sum();
        tasks.clear();
        for (stack, band) in products {
            let (matrix, mut first) = (stacks[stack], 0);
            let is_reused = bands[band].rows.len() > MAX_TILE_ROWS && matrix.is_quantized();
            let most_bytes = if is_reused { REUSED_BYTES } else { STREAMED_BYTES.end };
            let is_lone = bands[band].rows.len() == 1 && matrix.is_quantized();
            let abreast = if is_lone { 2 * TASK_PANELS_MULTIPLE } else { TASK_PANELS_MULTIPLE };
            while first < matrix.outputs {
                let bytes = (bytes_left / (2 * threads)).clamp(STREAMED_BYTES.start, most_bytes);
                let panels = bytes.div_ceil(matrix.panel_bytes).next_multiple_of(abreast);
                let outputs = first..matrix.outputs.min(first + panels * matrix.lanes);
                bytes_left -= matrix.bytes_for(outputs.len());
                first = outputs.end;
                tasks.push(Task { stack, band, outputs });
            }
        }
    }
}
