//! Runs many matrix products of one input as one parallel region.

use std::ops::Range;

use super::{
    kernels::{Input, Kernels, Packed, Q8Block},
    pool::Pool,
    stopwatch::Stopwatch,
    window::Window,
};
use crate::backend::host::Rows;

/// A task's weights stay in the second-level cache while its rows pass by.
const TASK_WEIGHT_BYTES: usize = 128 << 10;
/// Whole tiles of every height.
const TASK_ROWS: usize = 192;
/// Whole tiles of every width.
const TASK_PANELS_MULTIPLE: usize = 4;

/// The threads and kernels, with the memory that they reuse from op to op.
pub struct Machine {
    pub pool: Pool,
    pub kernels: Box<dyn Kernels>,
    pub stopwatch: Stopwatch,
    tasks: Vec<Task>,
    blocks: Vec<Q8Block>,
    /// `0, 1, 2, ...`
    row_numbers: Vec<u32>,
}

struct Task {
    product: usize,
    outputs: Range<usize>,
    rows: Range<usize>,
}

/// Which rows of the input a product takes.
#[derive(Clone)]
enum Pick<'a> {
    Range(Range<usize>),
    List(&'a [u32]),
}

/// One matrix of a stack, times some rows of the input, into a rectangle of an output.
struct Product<'a> {
    matrix: &'a Packed,
    index: usize,
    rows: Pick<'a>,
    input_column: usize,
    out: &'a Window<'a>,
    out_row: usize,
    out_column: usize,
}

impl Machine {
    pub fn new(pool: Pool, kernels: Box<dyn Kernels>) -> Self {
        Self {
            pool,
            kernels,
            stopwatch: Stopwatch::default(),
            tasks: Vec::new(),
            blocks: Vec::new(),
            row_numbers: Vec::new(),
        }
    }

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
        assert!(bounds.is_sorted());
        for (out, stack) in outs.iter_mut().zip(stacks) {
            out.reshape(bounds[bounds.len() - 1], stack.outputs);
        }
        let outs = outs.map(Window::from);
        let product = |i: usize| {
            let (index, stack) = (i / N, i % N);
            let group = bounds[index]..bounds[index + 1];
            Product {
                matrix: stacks[stack],
                index,
                out_row: group.start,
                rows: order.map_or(Pick::Range(group.clone()), |order| Pick::List(&order[group])),
                input_column: 0,
                out: &outs[stack],
                out_column: 0,
            }
        };
        // SAFETY: each stack has its own output, and sorted bounds give each group its own rows.
        unsafe { self.multiply(x, N * (bounds.len() - 1), product) }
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
        let out = Window::from(out);
        let product = |head: usize| Product {
            matrix: stack,
            index: head,
            rows: Pick::Range(0..x.rows()),
            input_column: head * (x.width() / stack.count),
            out: &out,
            out_row: 0,
            out_column: head * out_head_width,
        };
        // SAFETY: each head has its own columns.
        unsafe { self.multiply(x, stack.count, product) }
    }

    /// # Safety
    /// The products' rectangles of output must not overlap.
    unsafe fn multiply<'a>(
        &mut self,
        x: &Rows,
        count: usize,
        product: impl Fn(usize) -> Product<'a> + Sync,
    ) {
        let Self { pool, kernels, stopwatch, tasks, blocks, row_numbers } = self;
        row_numbers.extend(row_numbers.len() as u32..x.rows() as u32);
        let rows_of = |product: &Product<'a>| match &product.rows {
            Pick::Range(range) => &row_numbers[range.clone()],
            Pick::List(list) => *list,
        };

        tasks.clear();
        let mut needs_int8 = false;
        for i in 0..count {
            let product = product(i);
            let (matrix, rows) = (product.matrix, rows_of(&product).len());
            needs_int8 |= matrix.format.is_quantized();
            let panels = (TASK_WEIGHT_BYTES / matrix.panel_bytes)
                .max(1)
                .next_multiple_of(TASK_PANELS_MULTIPLE);
            for outputs in
                runs(if rows == 0 { 0 } else { matrix.outputs }, panels * kernels.lanes())
            {
                tasks.extend(runs(rows, TASK_ROWS).map(|rows| Task {
                    product: i,
                    outputs: outputs.clone(),
                    rows,
                }));
            }
        }
        if needs_int8 {
            let _lap = stopwatch.lap("quantize");
            let row_blocks = x.width() / Q8Block::LEN;
            let len = x.rows() * row_blocks;
            blocks.resize(len.max(blocks.len()), Q8Block::default());
            let window = Window::new(&mut blocks[..len], row_blocks);
            pool.each_row([window], |row, [blocks]| kernels.quantize(x.row(row), blocks));
        }

        let _lap = stopwatch.weighed_lap(|| {
            let Packed { format, count, outputs, inputs, .. } = *product(0).matrix;
            let stack = if count > 1 { format!("{count}x") } else { String::new() };
            let bytes = |task: &Task| {
                task.outputs.len().div_ceil(kernels.lanes())
                    * product(task.product).matrix.panel_bytes
            };
            let first_readers = tasks.iter().filter(|task| task.rows.start == 0);
            (format!("{format:?} {stack}{outputs}x{inputs}"), first_readers.map(bytes).sum())
        });
        pool.run(tasks.len(), |task| {
            let Task { outputs, rows, .. } = &tasks[task];
            let product = product(tasks[task].product);
            let shifted = |range: &Range<usize>, by: usize| range.start + by..range.end + by;
            // SAFETY: tasks tile their product's rectangle, and the caller keeps those apart.
            let out = unsafe {
                product
                    .out
                    .part(shifted(rows, product.out_row), shifted(outputs, product.out_column))
            };
            let rows = &rows_of(&product)[rows.clone()];
            let input = Input { floats: x, blocks, rows, column: product.input_column };
            kernels.multiply(product.matrix.panels(product.index, outputs.clone()), input, out);
        });
    }
}

/// Cuts `0..len` into runs of at most `longest`.
fn runs(len: usize, longest: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(longest).map(move |start| start..len.min(start + longest))
}
