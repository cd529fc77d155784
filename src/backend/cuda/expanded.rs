//! MLA's expanded form, for bulk rows.
//!
//! The context is taken in stretches. For each, `kernels/expand.cu` makes every head's keys and
//! values, and the attention kernel carries each query's softmax on through them. That costs less
//! than a third of the absorbed form's multiply-adds for each query and position.

use std::sync::Arc;

use anyhow::Result;
use half::f16;
use rayon::prelude::*;

use super::{
    allocation::Allocation,
    arguments::*,
    attention::{Attention, Heads, Job, block_threads, kv_tiles_bytes},
    buffer::{Index, Vector},
    device::Device,
    kernel::Kernel,
    queue::Launch,
};
use crate::{backend::memory::Memory, weights::HostMatrix};

/// The up-projections of all heads' keys and values, in the order that `kernels/expand.cu` gives.
pub struct UpProjection {
    memory: Allocation,
    heads: usize,
    nope_dim: usize,
    value_dim: usize,
}

impl UpProjection {
    /// The shapes are those of `LatentHeads`. `None` if the kernel cannot take them.
    pub fn load(
        device: &Arc<Device>,
        absorb: &[HostMatrix],
        expand: &[HostMatrix],
    ) -> Result<Option<Self>> {
        let (heads, latent) = (absorb.len(), expand[0].columns);
        let (nope_dim, value_dim) = (absorb[0].columns, expand[0].rows);
        let is_whole =
            [latent, nope_dim, value_dim].iter().all(|width| width.is_multiple_of(GROUP));
        if latent > SHAPE_576.value as usize || !is_whole {
            return Ok(None);
        }
        let keys = absorb.par_iter().map(|head| {
            let values = head.to_f32();
            in_register_order(nope_dim, latent, |row, column| values[column * nope_dim + row])
        });
        let values = expand.par_iter().map(|head| {
            let values = head.to_f32();
            in_register_order(value_dim, latent, |row, column| values[row * latent + column])
        });
        let memory = Allocation::with(device, &keys.chain(values).collect::<Vec<_>>().concat());
        device.wait().map(|()| Some(Self { memory, heads, nope_dim, value_dim }))
    }

    /// The heads that attention then sees, if it has a kernel for them.
    pub fn heads(&self, rope_dim: usize, scale: f32) -> Option<Heads> {
        let key_width = self.nope_dim + rope_dim;
        let heads = Heads {
            count: self.heads,
            kv_heads: self.heads,
            key_width,
            value_width: self.value_dim,
            value_column: self.heads * key_width,
            is_q8_0: false,
            scale,
            window: None,
            query_gain: None,
        };
        heads.variant().map(|_| heads)
    }
}

/// One head's matrix, in tiles of 16 rows.
fn in_register_order(
    rows: usize,
    columns: usize,
    weight: impl Fn(usize, usize) -> f32,
) -> Vec<f16> {
    let element = |i: usize| {
        let (first_row, i) = (i / (16 * columns) * 16, i % (16 * columns));
        let (step, g, t, mma, word) = (i / 256, i / 32 % 8, i / 8 % 4, i / 4 % 2, i / 2 % 2);
        let row = first_row + 4 * (g / 2) + 2 * mma + g % 2;
        let column = 16 * step + 8 * word + 2 * t + i % 2;
        f16::from_f32(weight(row, column))
    };
    (0..rows * columns).map(element).collect()
}

pub struct Expanded {
    device: Arc<Device>,
    /// One stretch of keys and values, as `ExpandArguments::out`.
    stretch: Allocation,
}

impl Expanded {
    pub fn new(device: &Arc<Device>) -> Self {
        Self { device: Arc::clone(device), stretch: Allocation::empty(device) }
    }

    /// `job` has `weights.heads()`, and the rows of one sequence.
    pub fn attend<M: Memory<Index = Index, Vector = Vector>>(
        &mut self,
        attention: &mut Attention,
        weights: &UpProjection,
        job: &Job<M>,
    ) {
        let Heads { count, key_width, value_width, .. } = job.heads;
        let (row_bytes, stretch) =
            (2 * count * (key_width + value_width), self.device.tuning.attention_stretch);
        let out = self.stretch.reserve(stretch * row_bytes);
        for mut slab in attention.prepare(job) {
            let latents = slab.arguments.paging;
            slab.arguments.paging =
                Paging { cache: out, pages: 0, is_q8_0: 0, row_bytes: row_bytes as u32, ..latents };
            for start in (0..slab.longest).step_by(stretch) {
                let end = slab.longest.min(start + stretch);
                let arguments = ExpandArguments {
                    paging: latents,
                    weights: weights.memory.address(),
                    out,
                    heads: count as u32,
                    nope_dim: weights.nope_dim as u32,
                    rope_dim: (key_width - weights.nope_dim) as u32,
                    value_width: value_width as u32,
                    start: start as u32,
                    end: end as u32,
                };
                let outputs = count * (weights.nope_dim + value_width);
                let launch = Launch::new(
                    Kernel::Expand,
                    [outputs.div_ceil(EXPAND_OUTPUTS), (end - start).div_ceil(EXPAND_TOKENS), 1],
                    block_threads(SHAPE_576),
                    kv_tiles_bytes(SHAPE_576),
                );
                // SAFETY: the stretch has room for these positions, which are in the sequence's pages.
                unsafe {
                    self.device.queue().push(launch.variant(latents.is_q8_0 as usize), &arguments)
                };
                (slab.arguments.start, slab.arguments.end) = (arguments.start, arguments.end);
                slab.attend(&self.device);
                self.device.pace();
            }
            slab.merge(&self.device);
        }
    }
}
