//! Matrices on the GPU, and the launches of GEMV and GEMM. One launch runs up to `MAX_PRODUCTS`
//! products, which may differ in format. See `kernels/products.cuh`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::Zeroable;

use super::{
    arguments::{self, *},
    buffer::Buffer,
    device::{Allocation, Device},
    kernel::Kernel,
    queue::Launch,
    tuning::Tuning,
};
use crate::{
    backend::cpu::Packed,
    quant::{Format, Levels},
    weights::HostMatrix,
};

/// A stack of matrices, `[count, outputs, inputs]`. Floats stay row-major. Quantised formats are
/// repacked into the CPU back end's panel layout, with 32 rows to a panel.
pub struct Matrix {
    pub memory: Allocation,
    pub format: Format,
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
        let upload = |bytes: &[u8]| (Allocation::with(device, bytes), bytes.len() / stack.len());
        let (memory, bytes) = match stack {
            _ if format.is_quantized() => upload(Packed::plain(stack, PANEL)?.bytes()),
            [only] => upload(&only.bytes),
            _ => upload(&Vec::from_iter(stack.iter().map(|matrix| &*matrix.bytes)).concat()),
        };
        stack.iter().for_each(|matrix| matrix.bytes.release());
        device.wait()?;
        Ok(Self { memory, format, count: stack.len(), outputs, inputs, bytes })
    }

    fn format_code(&self) -> usize {
        match self.format {
            Format::F32 => FORMAT_F32,
            Format::F16 => FORMAT_F16,
            Format::Bf16 => FORMAT_BF16,
            Format::Fp8 => FORMAT_FP8,
            Format::Q8_0 => FORMAT_Q8_0,
            Format::Q4_0 => FORMAT_Q4_0,
            Format::Q4_1 => FORMAT_Q4_1,
            Format::Q5_0 => FORMAT_Q5_0,
            Format::Q5_1 => FORMAT_Q5_1,
            Format::Iq4Nl => FORMAT_IQ4_NL,
            Format::Mxfp4 => FORMAT_MXFP4,
            Format::Q2K => FORMAT_Q2_K,
            Format::Q3K => FORMAT_Q3_K,
            Format::Q4K => FORMAT_Q4_K,
            Format::Q5K => FORMAT_Q5_K,
            Format::Q6K => FORMAT_Q6_K,
            Format::Iq4Xs | Format::Iq3Xxs | Format::Iq3S => FORMAT_TABLE_4,
            Format::Iq2Xxs | Format::Iq2Xs | Format::Iq2S => FORMAT_TABLE_3,
        }
    }
}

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

    /// The most items that one block takes.
    pub fn tile_items(self, tuning: &Tuning) -> usize {
        if self == Self::Matvec { MATVEC_ITEMS } else { tuning.gemm_items }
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
    pub x: &'a Buffer,
    /// If set, the input is `silu(x) * up`.
    pub up: Option<&'a Buffer>,
    /// The columns from one part of `x` to the next. 0 gives all parts the same input.
    pub x_part_step: usize,
    /// `[rows, parts, outputs]`, from `out_column` on.
    pub out: &'a Buffer,
    pub out_column: usize,
    pub routed: Option<Routed>,
    /// The address of a routing weight for each item, which scales its output; or 0 for none.
    pub factors: u64,
}

impl<'a> Product<'a> {
    pub fn new(matrix: &'a Matrix, x: &'a Buffer, out: &'a Buffer) -> Self {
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
        assert!(out.rows == x.rows && self.out_column + self.parts() * matrix.outputs <= out.width);
    }

    /// The bytes of weights read, for the profile. The host does not know which experts were
    /// chosen, so for those it is the expected value under uniform routing.
    fn weight_bytes(&self) -> usize {
        let unused =
            (1.0 - self.parts() as f64 / self.matrix.count as f64).powi(self.x.rows as i32);
        ((1.0 - unused) * (self.matrix.count * self.matrix.bytes) as f64) as usize
    }
}

pub struct Matmul {
    device: Arc<Device>,
    /// For each product of a launch, its activations as `prepare` converts them for `gemm`.
    records: [Allocation; MAX_PRODUCTS],
}

impl Matmul {
    pub fn new(device: &Arc<Device>) -> Self {
        Self {
            device: Arc::clone(device),
            records: std::array::from_fn(|_| Allocation::empty(device)),
        }
    }

    pub fn run(&mut self, products: &[Product]) {
        self.run_as(Method::for_rows(products[0].x.rows, &self.device.tuning), products);
    }

    pub fn run_as(&mut self, method: Method, products: &[Product]) {
        let tuning = self.device.tuning;
        let tile_items = method.tile_items(&tuning);
        let (mut arguments, mut blocks) = (Products::zeroed(), 0);
        for (i, product) in products.iter().enumerate() {
            product.check();
            let Product { matrix, x, out, routed, .. } = *product;
            let output_tiles = matrix.outputs.div_ceil(match method {
                Method::Matvec if matrix.format.is_quantized() => PANEL,
                Method::Matvec => MMA_ROWS,
                Method::Gemm => MMA_ROWS * tuning.gemm_warps,
            });
            blocks += output_tiles
                * routed.map_or(matrix.count * x.rows.div_ceil(tile_items), |r| r.tile_count);
            arguments.list[i] = arguments::Product {
                weights: matrix.memory.address(),
                matrix_bytes: matrix.bytes as u64,
                x: x.address(),
                up: product.up.map_or(0, Buffer::address),
                records: if method == Method::Gemm { self.prepare(products, i) } else { 0 },
                out: out.address() + (product.out_column * size_of::<f32>()) as u64,
                factors: product.factors,
                tiles: routed.map_or(0, |routed| routed.tiles),
                order: routed.map_or(0, |routed| routed.order),
                levels: match matrix.format.levels() {
                    Levels::Table(table) => bytemuck::cast(table),
                    Levels::Minus(_) => [0; 4],
                },
                format: matrix.format_code() as u32,
                outputs: matrix.outputs as u32,
                inputs: matrix.inputs as u32,
                rows: x.rows as u32,
                parts: product.parts() as u32,
                x_row_step: x.width as u32,
                x_part_step: product.x_part_step as u32,
                out_row_step: out.width as u32,
                out_part_step: matrix.outputs as u32,
                output_tiles: output_tiles as u32,
                tile_items: tile_items as u32,
                end_block: blocks as u32,
            };
        }
        let (kernel, warps, shared_bytes) = block_shape(method, products, &tuning);
        let (first, bytes) = (products[0].matrix, products.iter().map(Product::weight_bytes).sum());
        let launch = Launch::new(kernel, [blocks, 1, 1], 32 * warps, shared_bytes)
            .reading([first.outputs, first.inputs], bytes);
        // SAFETY: `check` asserted that each product fits its buffers, and `route` sized any expert
        // tiles for this `method`.
        unsafe { self.device.queue().push(launch, &arguments) };
    }

    /// Queues the conversion of product `index`'s activations, unless an earlier product shares
    /// them. Returns their address.
    fn prepare(&mut self, products: &[Product], index: usize) -> u64 {
        let input = |p: &Product| (p.x.address(), p.matrix.format.is_quantized());
        if let Some(earlier) =
            products[..index].iter().position(|p| input(p) == input(&products[index]))
        {
            return self.records[earlier].address();
        }
        let Product { x, up, matrix, .. } = products[index];
        let (groups, is_int8) = (x.rows * x.width / GROUP, matrix.format.is_quantized());
        let records = self.records[index]
            .reserve(groups * if is_int8 { INT8_RECORD_BYTES } else { SPLIT_RECORD_BYTES });
        let arguments = PrepareArguments {
            x: x.address(),
            up: up.map_or(0, Buffer::address),
            records,
            groups: groups as u32,
            is_int8: is_int8.into(),
        };
        let launch = Launch::new(
            Kernel::Prepare,
            [(4 * groups).div_ceil(ROW_THREADS), 1, 1],
            ROW_THREADS,
            0,
        );
        // SAFETY: there is a record for each group of the input.
        unsafe { self.device.queue().push(launch, &arguments) };
        records
    }
}

/// The kernel to launch, with the warps and the bytes of shared memory of each block.
fn block_shape(method: Method, products: &[Product], tuning: &Tuning) -> (Kernel, usize, usize) {
    let most = |measure: &dyn Fn(&Matrix) -> usize| {
        products.iter().map(|p| measure(p.matrix)).fold(0, usize::max)
    };
    if method == Method::Matvec {
        let segments = most(&|matrix| matrix.inputs.div_ceil(SEGMENT));
        let warps = segments.div_ceil(segments.div_ceil(tuning.matvec_warps));
        let staging =
            most(&|matrix| if matrix.format.is_quantized() { MATVEC_STAGING_BYTES } else { 0 });
        return (Kernel::Matvec, warps, MATVEC_SUMS_BYTES + warps * (MATVEC_SUMS_BYTES + staging));
    }
    let int8_bytes = (2 * tuning.gemm_items + MMA_ROWS * tuning.gemm_warps) * GEMM_INT8_ROW_BYTES;
    let split_bytes = 2 * tuning.gemm_items * GEMM_SPLIT_ROW_BYTES;
    (
        Kernel::Gemm,
        tuning.gemm_warps,
        most(&|matrix| if matrix.format.is_quantized() { int8_bytes } else { split_bytes }),
    )
}
