//! The memory that a machine has, and that each of its devices needs for its part of a model.

use std::ops::Range;

use super::wishes::Wishes;
use crate::{
    app::machine::MemoryBudget,
    backend::PAGE_TOKENS,
    model::{Footprint, ModelConfig},
    weights::Checkpoint,
    worker::CATCH_UP_ROWS,
};

/// An allowance for what the footprint leaves out on a GPU, such as routers in f32. The weights' size is
/// divided by this.
const UNCOUNTED_DIVISOR: usize = 128;

#[derive(Clone)]
pub struct Machine {
    pub host: MemoryBudget,
    /// Those that the flags allow, in the order in which they would get layers.
    pub gpus: Vec<GpuMemory>,
}

#[derive(Clone, Copy)]
pub struct GpuMemory {
    pub number: u16,
    pub free: usize,
    /// What the back end takes besides weights, KV cache and activations.
    pub overhead: usize,
}

/// A model, of which only the tensors' sizes are read.
#[derive(Clone, Copy)]
pub struct ModelSizes<'a> {
    pub config: &'a ModelConfig,
    pub trunk: &'a Checkpoint,
    /// Where the MTP heads come from, if they are to be loaded.
    pub mtp: Option<&'a Checkpoint>,
    pub draft: Option<(&'a ModelConfig, &'a Checkpoint)>,
}

impl ModelSizes<'_> {
    pub fn footprint(self) -> Footprint {
        let trunk = Footprint::of(self.config, self.trunk, self.mtp);
        self.draft
            .into_iter()
            .fold(trunk, |trunk, (config, draft)| trunk.with_draft_model(config, draft))
    }
}

/// A placement, before its layers are divided among the GPUs.
#[derive(Clone, Copy)]
pub struct Shape {
    pub step_rows: usize,
    /// The first layers run wholly on the CPU. If that is all of them, so do the heads.
    pub cpu_layers: usize,
    pub host_expert_layers: usize,
}

/// One device's needs, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub weights: usize,
    /// The part of `weights` that is locked in host memory.
    pub pinned: usize,
    pub rings: usize,
    pub working: usize,
    pub per_page: usize,
}

impl Usage {
    pub fn pages_bytes(self, tokens: usize) -> usize {
        tokens.div_ceil(PAGE_TOKENS).saturating_mul(self.per_page)
    }

    pub fn with(self, tokens: usize) -> usize {
        self.pages_bytes(tokens).saturating_add(self.weights + self.rings + self.working)
    }

    /// How many tokens' pages fit in so many bytes.
    pub fn tokens_in(self, bytes: usize) -> usize {
        bytes.checked_div(self.per_page).map_or(usize::MAX, |pages| pages * PAGE_TOKENS)
    }
}

/// What the whole model needs on the CPU, and the size of step that this is for.
pub fn usage_on_cpu(model: ModelSizes, wishes: &Wishes) -> (Usage, usize) {
    let needs = Needs { config: model.config, footprint: &model.footprint(), wishes };
    let step_rows = wishes.step_sizes(needs.layers(), needs.layers())[0];
    (
        needs.on_host(Shape { step_rows, cpu_layers: needs.layers(), host_expert_layers: 0 }),
        step_rows,
    )
}

#[derive(Clone, Copy)]
pub struct Needs<'a> {
    pub config: &'a ModelConfig,
    pub footprint: &'a Footprint,
    pub wishes: &'a Wishes,
}

impl Needs<'_> {
    pub fn layers(self) -> usize {
        self.config.layers.len()
    }

    pub fn wished_cpu_layers(self) -> usize {
        self.layers().saturating_sub(self.wishes.gpu_layers.unwrap_or(usize::MAX))
    }

    /// For a GPU with these `layers` of the trunk. If they are the last, it has the heads too.
    pub fn on_gpu(self, shape: Shape, layers: Range<usize>, overhead: usize) -> Usage {
        let (mut usage, is_last) =
            (self.without_weights(shape, &layers), layers.end == self.layers());
        let mut largest_streamed = 0;
        for number in self.with_mtp_heads(&layers) {
            let layer = self.footprint.layers[number];
            usage.weights += layer.rest.on_gpu;
            if number >= shape.host_expert_layers {
                usage.weights += layer.experts.on_gpu;
            } else if number < layers.end {
                largest_streamed = layer.experts.on_gpu.max(largest_streamed);
            }
        }
        usage.weights += if is_last { self.footprint.lm_head.on_gpu } else { 0 };
        let back_ends = 1 + usize::from(is_last && self.footprint.draft_model.is_some());
        // One layer's experts arrive from the host while another's are in use.
        usage.working +=
            back_ends * overhead + 2 * largest_streamed + usage.weights / UNCOUNTED_DIVISOR;
        usage
    }

    pub fn on_host(self, shape: Shape) -> Usage {
        let (layers, footprint) = (0..shape.cpu_layers, self.footprint);
        let (mut usage, whole) =
            (self.without_weights(shape, &layers), self.with_mtp_heads(&layers));
        for (number, layer) in footprint.layers.iter().enumerate() {
            if whole.contains(&number) {
                usage.weights += layer.rest.on_cpu + layer.experts.on_cpu;
            } else if number < shape.host_expert_layers {
                // These keep a form that the GPU can use.
                usage.weights += layer.experts.on_gpu;
                usage.pinned += layer.experts.on_gpu;
            }
        }
        usage.weights += if layers.end == self.layers() { footprint.lm_head.on_cpu } else { 0 };
        if usage.weights == 0 { Usage::default() } else { usage }
    }

    fn with_mtp_heads(self, layers: &Range<usize>) -> Range<usize> {
        layers.start..if layers.end == self.layers() {
            self.footprint.layers.len()
        } else {
            layers.end
        }
    }

    fn without_weights(self, shape: Shape, layers: &Range<usize>) -> Usage {
        let size = self.wishes.options.kv_cache_size(self.config, shape.step_rows);
        let kv = size.bytes(self.config, self.with_mtp_heads(layers), self.wishes.kv_format);
        let (mut working, mut per_page) = (shape.step_rows * self.footprint.per_row, kv.page);
        if let Some((draft, per_row)) = &self.footprint.draft_model
            && layers.end == self.layers()
        {
            working += CATCH_UP_ROWS * per_row;
            per_page += size.bytes(draft, 0..draft.layers.len(), self.wishes.kv_format).page;
        }
        Usage { weights: 0, pinned: 0, rings: size.rings * kv.ring, working, per_page }
    }
}
