//! The arguments of ops: where a step's rows lie, and the small parameters of norms, RoPE,
//! hyper-connections and MoE routing. Those that hold matrices are in `ops`.

use std::ops::Range;

use anyhow::Result;

use super::memory::Memory;

/// Positions in one page of the KV cache.
pub const PAGE_TOKENS: usize = 16;
/// Limits on a model, which let ops use fixed arrays.
pub const MAX_STREAMS: usize = 8;
pub const MAX_CHOSEN_EXPERTS: usize = 16;
pub const MAX_EXPERT_GROUPS: usize = 32;
/// The width of a convolution: two earlier positions, and the row's own.
pub const TAPS: usize = 3;

/// The sizes of a model that a back end may have limits on.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "the host back ends have none"))]
pub struct KernelNeeds {
    pub streams: usize,
    pub experts: usize,
    /// The widths of one KV head's key and value.
    pub key_width: usize,
    pub value_width: usize,
    /// What one KV head takes of a cache row. For MLA that is the key alone, which holds the value.
    pub head_columns: usize,
    /// See `GroupedHeads::window`.
    pub has_window: bool,
    /// The width of a row's indexer queries, all heads together.
    pub index_query_width: usize,
}

/// Where each row of a step lies, in its sequence and in the KV cache. A sequence's rows are
/// consecutive. Position `p` of a row's sequence is in page `pages[tables[row] + p / PAGE_TOKENS]`.
pub struct Batch<M: Memory> {
    /// `[rows]`
    pub positions: M::Index,
    /// `[rows]`: where the page table of the row's sequence starts in `pages`.
    pub tables: M::Index,
    /// The sequences' page tables, end to end.
    pub pages: M::Index,
    /// The first position that has a cache row: 0, or more for an MTP head. A row attends from here
    /// up to its own position, and RoPE and convolutions count from here.
    pub first_position: usize,
    pub selection: Option<Selection<M>>,
}

impl<M: Memory> Batch<M> {
    pub fn new(memory: &M, selection: Option<Selection<M>>) -> Self {
        let [positions, tables, pages] = [(); 3].map(|()| memory.index());
        Self { positions, tables, pages, first_position: 0, selection }
    }
}

/// Sparse attention: each row attends to a list of cache rows, in place of its whole context. The
/// list holds the attention sinks, then a sliding window or the indexer's top k.
pub struct Selection<M: Memory> {
    /// `[rows, sinks | most]`. A row with fewer than `most` positions leaves the end unused.
    pub cache_rows: M::Index,
    /// The cache rows of the attention sinks, which every row sees.
    pub sinks: Range<usize>,
    /// The most positions in a list: the window's size, or k.
    pub most: usize,
}

impl<M: Memory> Selection<M> {
    pub fn width(&self) -> usize {
        self.sinks.len() + self.most
    }

    /// The length of the list for a row that has so many `positions` to choose from.
    pub fn count(&self, positions: usize) -> usize {
        self.sinks.len() + positions.min(self.most)
    }
}

/// RMSNorm: `weight * x / sqrt(mean(x²) + epsilon)`.
pub struct Norm<M: Memory> {
    pub weight: M::Vector,
    pub epsilon: f32,
}

/// What is done to GQA's queries, keys or values between their projection and RoPE.
pub struct BiasAndNorm<M: Memory> {
    /// `[heads, width]`. It is added first.
    pub bias: Option<M::Vector>,
    /// For each head on its own.
    pub norm: Option<Norm<M>>,
}

/// Which two values of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pairing {
    /// `(2i, 2i + 1)`, as in GPT-J.
    Adjacent,
    /// `(i, i + width / 2)`, as in GPT-NeoX.
    Halves,
}

/// RoPE: pair `i` is rotated by the angle `position * frequencies[i]`.
pub struct Rope<M: Memory> {
    pub frequencies: M::Vector,
    pub pairing: Pairing,
    /// Scales the sines and cosines, as YaRN does.
    pub magnitude: f32,
    /// How many values at the end of each head are left as they are. The rotated ones come just
    /// before those.
    pub unrotated_tail: usize,
}

/// The residual, which is several streams under hyper-connections and otherwise one.
pub struct Residual<M: Memory> {
    /// `[rows, streams, hidden]`
    pub streams: M::Buffer,
    /// `[rows, post | comb[to][from]]`: the gates that the next `boundary` uses to mix the current
    /// sub-block's output into the streams. See `HyperConnection`.
    pub mixing: M::Buffer,
    /// `[rows, hidden]`: the running sub-block's input, before its norm.
    pub collapsed: M::Buffer,
}

/// How a hyper-connection turns logits into gates. Sinkhorn's iteration normalises the rows and
/// columns of `comb` in turn, which makes it nearly doubly stochastic.
#[derive(Clone, Copy)]
pub struct HyperRule {
    pub streams: usize,
    pub sinkhorn_rounds: usize,
    pub sinkhorn_epsilon: f32,
    /// Bounds on the logits of `comb`.
    pub clamp: (f32, f32),
    /// Added to each `pre`, and to `comb` after its rows are first normalised.
    pub floor: f32,
    /// Whether the projection gives `comb` as `[from][to]`. It is then transposed after Sinkhorn.
    pub is_transposed: bool,
}

/// The heads of grouped-query attention, each `width` wide, and its softmax scale.
#[derive(Clone, Copy)]
pub struct GroupedHeads {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub width: usize,
    pub scale: f32,
    /// A sliding window: each row attends only to so many positions, its own included.
    pub window: Option<usize>,
    pub query_gain: Option<QueryGain>,
}

/// Llama 4's attention temperature: later queries are scaled up, so that attention stays sharp in
/// a long context.
#[derive(Clone, Copy)]
pub struct QueryGain {
    pub beta: f32,
    /// The gain rises once in so many positions.
    pub period: usize,
}

impl QueryGain {
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((1 + position / self.period) as f32).ln()
    }
}

impl GroupedHeads {
    /// The number of query heads that share one KV head.
    pub fn group(self) -> usize {
        self.query_heads / self.kv_heads
    }

    /// Where a KV head's key and value lie in a cache row.
    pub fn columns(self, kv_head: usize) -> (Range<usize>, Range<usize>) {
        let head = |index: usize| index * self.width..(index + 1) * self.width;
        (head(kv_head), head(self.kv_heads + kv_head))
    }
}

/// SwiGLU: `down · (silu(gate · x) * (up · x))`. For routed experts, each matrix is a stack.
pub struct Glu<M> {
    pub gate: M,
    pub up: M,
    pub down: M,
}

impl<M> Glu<M> {
    #[cfg(feature = "cuda")]
    pub fn all(&self) -> [&M; 3] {
        [&self.gate, &self.up, &self.down]
    }

    pub fn map_ref<'a, N>(&'a self, view: impl Fn(&'a M) -> N) -> Glu<N> {
        Glu { gate: view(&self.gate), up: view(&self.up), down: view(&self.down) }
    }

    pub fn try_map<N>(self, load: impl Fn(M) -> Result<N>) -> Result<Glu<N>> {
        Ok(Glu { gate: load(self.gate)?, up: load(self.up)?, down: load(self.down)? })
    }
}

/// How a MoE router's logits become a row's experts and their weights.
#[derive(Clone, Copy)]
pub struct Routing {
    /// Experts for each row: the k of top-k.
    pub chosen: usize,
    /// Whether the scores are a softmax over all experts. Otherwise each is a sigmoid.
    pub is_softmax: bool,
    pub groups: Option<Groups>,
    /// Whether the chosen experts' scores are divided by their sum, before `scale`.
    pub normalize: bool,
    pub scale: f32,
}

/// Group-limited routing: the experts form `count` equal groups, and a row may choose only from its
/// best `kept` groups.
#[derive(Clone, Copy)]
pub struct Groups {
    pub count: usize,
    pub kept: usize,
    /// Whether a group's score is the sum of its two best experts' scores, and not its best one's.
    pub counts_two: bool,
}

/// A LoRA adapter's change to a matrix: `factor * up · down`. Both matrices are F16.
pub struct LowRank<M> {
    /// `[rank, inputs]`
    pub down: M,
    /// `[outputs, rank]`
    pub up: M,
    /// It is kept apart because adapters' weights are often too small for F16.
    pub factor: f32,
}
