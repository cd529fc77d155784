//! The launches of GEMV and GEMM. One launch runs up to `MAX_PRODUCTS` products whose weights have
//! one format. See `kernels/products.cuh`.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::{
    allocation::Allocation,
    arguments::{self, *},
    buffer::View,
    device::Device,
    driver::MAX_SHARED_BYTES,
    kernel::Kernel,
    matrix::Matrix,
    queue::Launch,
    tuning::{MOST_MIN_BLOCKS, Tuning},
};

/// Bounds the scratch memory for split-K. A launch that would need more is not split.
pub const SPLIT_K_BYTES: usize = 48 << 20;

/// The GEMV kernel or the GEMM kernel. Both give the same bits.
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Matvec,
    Gemm,
}

impl Method {
    pub fn for_rows(rows: usize, tuning: &Tuning) -> Self {
        if rows <= tuning.matvec_rows { Self::Matvec } else { Self::Gemm }
    }

    /// The most items that one block takes, in a product of so many rows.
    pub fn tile_items(self, rows: usize) -> usize {
        rows.clamp(1, if self == Self::Matvec { MATVEC_ITEMS } else { GEMM_ITEMS })
    }
}

/// The output of the `route` kernel: the addresses of the items sorted by expert (`order`), and of
/// the `tiles` that cut those into blocks.
#[derive(Clone, Copy)]
pub struct Routed {
    pub chosen: usize,
    pub tiles: u64,
    pub tile_count: usize,
    pub order: u64,
}

/// One product of a launch. Each row of `x` has several *parts*: one for each matrix of the stack,
/// or if `routed`, one for each chosen expert. An *item* is one part of one row.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub matrix: &'a Matrix,
    pub x: View,
    /// If set, the input is `silu(x) * up`.
    pub up: Option<View>,
    /// The columns from one part of `x` to the next. 0 gives all parts the same input.
    pub x_part_step: usize,
    /// `[rows, parts, outputs]`, from `out_column` on.
    pub out: View,
    pub out_column: usize,
    pub routed: Option<Routed>,
    /// The address of a routing weight for each item, which scales its output; or 0 for none.
    pub factors: u64,
}

impl<'a> Product<'a> {
    pub fn new(matrix: &'a Matrix, x: View, out: View) -> Self {
        let x_part_step = x.width / matrix.count;
        Self { matrix, x, up: None, x_part_step, out, out_column: 0, routed: None, factors: 0 }
    }

    fn parts(&self) -> usize {
        self.routed.map_or(self.matrix.count, |routed| routed.chosen)
    }

    fn check(&self) {
        let Self { matrix, x, up, out, .. } = self;
        assert!((self.parts() - 1) * self.x_part_step + matrix.inputs <= x.width);
        assert!(x.width.is_multiple_of(GROUP) && self.x_part_step.is_multiple_of(GROUP));
        assert!(up.is_none_or(|up| (up.rows, up.width) == (x.rows, x.width)));
        assert!(
            !matrix.outputs.is_multiple_of(4) || (out.width | self.out_column).is_multiple_of(4)
        );
        assert!(out.rows == x.rows && self.out_column + self.parts() * matrix.outputs <= out.width);
    }

    fn tiles(&self, tile_items: usize, tile_outputs: usize) -> usize {
        let dense = self.matrix.count * self.x.rows.div_ceil(tile_items);
        self.routed.map_or(dense, |routed| routed.tile_count)
            * self.matrix.outputs.div_ceil(tile_outputs)
    }

    fn segments(&self) -> usize {
        self.matrix.inputs.div_ceil(SEGMENT)
    }

    /// The bytes of weights read, for the profile. The host does not know which experts were
    /// chosen, so for those it is the expected value under uniform routing.
    fn weight_bytes(&self) -> usize {
        let unused =
            (1.0 - self.parts() as f64 / self.matrix.count as f64).powi(self.x.rows as i32);
        ((1.0 - unused) * (self.matrix.count * self.matrix.bytes) as f64) as usize
    }
}

/// How a launch divides its products among blocks.
struct Plan {
    kernel: Kernel,
    threads: usize,
    shared_bytes: usize,
    tile_items: usize,
    tile_outputs: usize,
    /// Whether each segment of a tile gets its own block.
    is_split: bool,
}

impl Plan {
    fn matvec(products: &[Product], tuning: &Tuning) -> Self {
        let tile_items = Method::Matvec.tile_items(products[0].x.rows);
        let blocks: usize = products.iter().map(|p| p.tiles(tile_items, MMA_ROWS)).sum();
        let (tile_outputs, records_bytes) = match products[0].matrix.format.is_quantized() {
            true => (PANEL, MATVEC_INT8_BYTES),
            // These would be too few to fill the GPU. GEMV is bound by memory, so half-empty MMAs cost
            // nothing.
            false if blocks < tuning.min_blocks => (MMA_ROWS / 2, MATVEC_SPLIT_BYTES),
            false => (MMA_ROWS, MATVEC_SPLIT_BYTES),
        };
        let sums_bytes = tile_items * PANEL * size_of::<f32>();
        let (fixed, each) = (HEADER_BYTES + sums_bytes, sums_bytes + tile_items * records_bytes);
        let most_warps = tuning.matvec_warps.min((MAX_SHARED_BYTES - fixed) / each);
        let segments = products.iter().map(Product::segments).fold(1, usize::max);
        let warps = segments.div_ceil(segments.div_ceil(most_warps));
        Self {
            kernel: Kernel::Matvec,
            threads: 32 * warps,
            shared_bytes: fixed + warps * each,
            tile_items,
            tile_outputs,
            is_split: false,
        }
    }

    fn gemm(products: &[Product], tuning: &Tuning) -> Self {
        let tile_items = Method::Gemm.tile_items(products[0].x.rows);
        let tiles = |p: &Product| p.tiles(tile_items, GEMM_OUTPUTS);
        let split_blocks: usize = products.iter().map(|p| tiles(p) * p.segments()).sum();
        Self {
            kernel: Kernel::Gemm,
            threads: GEMM_THREADS,
            shared_bytes: GEMM_SHARED_BYTES,
            tile_items,
            tile_outputs: GEMM_OUTPUTS,
            is_split: products.iter().map(tiles).sum::<usize>() < tuning.min_blocks
                && split_blocks * partial_bytes(tile_items) <= SPLIT_K_BYTES,
        }
    }
}

/// What one block of `gemm` writes under split-K.
fn partial_bytes(tile_items: usize) -> usize {
    tile_items * GEMM_OUTPUTS * size_of::<f32>()
}

pub struct Matmul {
    device: Arc<Device>,
    /// For each product of a launch, its activations as `prepare` converts them.
    records: [Allocation; MAX_PRODUCTS],
    /// For split-K.
    partials: Allocation,
    counters: Allocation,
}

impl Matmul {
    pub fn new(device: &Arc<Device>) -> Self {
        Self {
            device: Arc::clone(device),
            records: std::array::from_fn(|_| Allocation::empty(device)),
            partials: Allocation::empty(device),
            counters: Allocation::empty(device),
        }
    }

    /// Makes room for split-K, and returns the addresses of the partial sums and the counters.
    pub fn reserve_split_k(&mut self, bytes: usize) -> [u64; 2] {
        let counters = self.counters.reserve_zeroed(2 * MOST_MIN_BLOCKS * size_of::<u32>());
        [self.partials.reserve(bytes), counters]
    }

    pub fn run(&mut self, products: &[Product]) {
        self.run_as(Method::for_rows(products[0].x.rows, &self.device.tuning), products);
    }

    pub fn run_as(&mut self, method: Method, products: &[Product]) {
        products.iter().for_each(Product::check);
        let mut left =
            Vec::from_iter((0..products.len()).map(|i| self.prepared(method, products, i)));
        while let Some(format) = left.first().map(|product| product.matrix.format) {
            let alike = left.extract_if(.., |product| product.matrix.format == format);
            self.launch(method, &Vec::from_iter(alike));
        }
    }

    /// Product `index`, with `x.records` set to the records that its weights need. It has none if
    /// `matvec` is to convert the few rows itself.
    fn prepared<'a>(
        &mut self,
        method: Method,
        products: &[Product<'a>],
        index: usize,
    ) -> Product<'a> {
        let input = |p: &Product| (p.x, p.up, p.matrix.format.is_quantized());
        let (product, (x, up, is_int8)) = (products[index], input(&products[index]));
        let first = products.iter().position(|p| input(p) == (x, up, is_int8)).unwrap_or(index);
        let records = if is_int8 && up.is_none() && x.records.is_some() {
            x.records
        } else if method == Method::Matvec && x.rows <= self.device.tuning.convert_rows {
            None
        } else if first < index {
            Some(self.records[first].address())
        } else {
            let groups = x.rows * x.width / GROUP;
            let record_bytes = if is_int8 { INT8_RECORD_BYTES } else { SPLIT_RECORD_BYTES };
            let arguments = PrepareArguments {
                x: x.address,
                up: up.map_or(0, |up| up.address),
                records: self.records[index].reserve(groups * record_bytes),
                groups: groups as u32,
                is_int8: is_int8.into(),
            };
            let grid = [(4 * groups).div_ceil(ROW_THREADS), 1, 1];
            let launch = Launch::new(Kernel::Prepare, grid, ROW_THREADS, 0);
            // SAFETY: there is a record for each group of the input.
            unsafe { self.device.queue().push(launch, &arguments) };
            Some(arguments.records)
        };
        Product { x: View { records, ..x }, ..product }
    }

    fn launch(&mut self, method: Method, products: &[Product]) {
        let plan = match method {
            Method::Matvec => Plan::matvec(products, &self.device.tuning),
            Method::Gemm => Plan::gemm(products, &self.device.tuning),
        };
        let Plan { tile_items, tile_outputs, is_split, .. } = plan;
        let tiles = |p: &Product| p.tiles(tile_items, tile_outputs);
        let splits = |p: &Product| if is_split { p.segments() } else { 1 };
        let all_blocks: usize = products.iter().map(|p| tiles(p) * splits(p)).sum();
        let [partials, mut counters] = match is_split {
            true => self.reserve_split_k(all_blocks * partial_bytes(tile_items)),
            false => [0; 2],
        };
        let (mut arguments, mut blocks) = (Products::zeroed(), 0);
        for (entry, product) in arguments.list.iter_mut().zip(products) {
            let Product { matrix, x, out, routed, .. } = *product;
            let end_block = blocks + tiles(product) * splits(product);
            *entry = arguments::Product {
                weights: matrix.memory.address(),
                matrix_bytes: matrix.bytes as u64,
                x: x.address,
                up: product.up.map_or(0, |up| up.address),
                records: x.records.unwrap_or(0),
                out: out.address + (product.out_column * size_of::<f32>()) as u64,
                factors: product.factors,
                tiles: routed.map_or(0, |routed| routed.tiles),
                order: routed.map_or(0, |routed| routed.order),
                partials: partials + (blocks * partial_bytes(tile_items)) as u64,
                counters,
                codebook: matrix.codebook(),
                outputs: matrix.outputs as u32,
                inputs: matrix.inputs as u32,
                rows: x.rows as u32,
                parts: product.parts() as u32,
                x_row_step: x.width as u32,
                x_part_step: product.x_part_step as u32,
                out_row_step: out.width as u32,
                out_part_step: matrix.outputs as u32,
                tile_outputs: tile_outputs as u32,
                tile_items: tile_items as u32,
                splits: splits(product) as u32,
                end_block: end_block as u32,
            };
            blocks = end_block;
            counters += (2 * tiles(product) * size_of::<u32>()) as u64;
        }
        let (first, bytes) = (products[0].matrix, products.iter().map(Product::weight_bytes).sum());
        let launch = Launch::new(plan.kernel, [blocks, 1, 1], plan.threads, plan.shared_bytes)
            .variant(first.format as usize)
            .reading([first.outputs, first.inputs], bytes);
        // SAFETY: `check` asserted that each product fits its buffers, and `route` sized any expert
        // tiles for this `method`.
        unsafe { self.device.queue().push(launch, &arguments) };
    }
}
