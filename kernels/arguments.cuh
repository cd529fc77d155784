// The constants and argument structs that the host and the kernels share.
//
// `build.rs` translates this file to Rust. So declare one constant or field in each statement, use
// only `int`, `float`, `uint64_t`, pointers, arrays and structs from this file, and leave no
// padding between fields. A `_step` is a stride, counted in elements.
#pragma once

#include <stdint.h>

constexpr int PAGE_TOKENS = 16;
constexpr int ROW_THREADS = 128;   // the block size of most kernels
constexpr int HEADER_BYTES = 128;  // of shared memory, for `keep_in_header`

// Matrix products. See products.cuh. An item is one input vector (see `Product`), and a record is
// one group of its values, converted for the multiply.
constexpr int GROUP = 32;                // columns that share one int8 activation scale
constexpr int SEGMENT = 256;             // columns in one partial sum: the unit of split-K
constexpr int PANEL = 32;                // matrix rows that are interleaved in quantised weights
constexpr int MMA_ROWS = 16;             // the M of a tensor-core tile
constexpr int MAX_PRODUCTS = 4;          // in one launch
constexpr int INT8_RECORD_BYTES = 48;    // a group of activations as int8
constexpr int SPLIT_RECORD_BYTES = 128;  // a group of activations as two bf16 terms each
// Kernels read rows in runs of up to four groups. A matrix whose rows end within a run is followed
// by this many zero bytes.
constexpr int MATRIX_PADDING = 4 * PANEL * (GROUP + 2);
constexpr int MATVEC_ITEMS = 8;
constexpr int MATVEC_MAX_WARPS = 16;
// One item's segment of records in shared memory, padded against bank conflicts.
constexpr int MATVEC_INT8_BYTES = SEGMENT / GROUP * INT8_RECORD_BYTES + 32;
constexpr int MATVEC_SPLIT_BYTES = SEGMENT / GROUP * SPLIT_RECORD_BYTES + 64;
constexpr int GEMM_ITEMS = 64;
constexpr int GEMM_OUTPUTS = 128;
constexpr int GEMM_THREADS = 128;
constexpr int GEMM_SHARED_BYTES = 48 << 10;  // two blocks fit on a consumer GPU's multiprocessor

// The items `order[first .. first + count]`, which were all routed to `expert`.
struct ExpertTile {
    int expert;
    int first;
    int count;
};

// What a format's codes stand for.
struct Codebook {
    const uint16_t* grid;  // for IQ1, IQ2 and IQ3
    int levels[4];         // 16 signed bytes, for formats whose codes index a table
};

// One matrix product, `out = x · weightsᵀ`. A row of `x` and of `out` has `parts` parts: one for
// each MLA head, one for each chosen expert, or just one for a dense matrix. An item is one part of
// one row, numbered `row * parts + part`. So 3 tokens with 8 experts each are 24 items.
struct Product {
    const char* weights;  // a stack of [outputs, inputs], `matrix_bytes` apart
    uint64_t matrix_bytes;
    const float* x;           // [rows, parts, inputs], by `x_row_step` and `x_part_step`
    const float* up;          // if set, the input is silu(x) * up
    const char* records;      // the converted input; `matvec` can do without it
    float* out;               // [rows, parts, outputs], by `out_row_step` and `out_part_step`
    const float* factors;     // if set, [items]: routing weights that scale the outputs
    const ExpertTile* tiles;  // if set, names each item's matrix; else part p takes matrix p
    const int* order;         // the items sorted by expert
    float* partials;          // for `splits`: [tiles, splits, tile_items, GEMM_OUTPUTS]
    int* counters;            // for `splits`: [tiles, 2], for `is_last_block`
    Codebook codebook;
    int outputs;
    int inputs;
    int rows;
    int parts;
    int x_row_step;
    int x_part_step;
    int out_row_step;
    int out_part_step;
    int tile_outputs;  // a block's tile is so many outputs of up to `tile_items` items
    int tile_items;
    int splits;     // blocks for each tile: 1, or in `gemm` one for each segment
    int end_block;  // one past this product's last blockIdx.x
};

struct Products {
    Product list[MAX_PRODUCTS];
};

struct PrepareArguments {
    const float* x;   // [groups, GROUP]
    const float* up;  // if set, the input is silu(x) * up
    char* records;    // one for each group
    int groups;
    int is_int8;
};

struct EmbedArguments {
    const char* weights;  // [vocabulary, width]
    const int* tokens;
    const int* moves;  // pairs of a place in `tokens` and a row of `out`
    float* out;        // [rows, width]
    Codebook codebook;
    int vocabulary;
    int width;
};

struct CopyRowsArguments {
    const float* from;
    float* to;
    const int* moves;  // pairs of source and target row; if null, row i goes to row i
    int width;
    int copies;  // of each row, side by side in the target
};

struct CombineArguments {
    float* x;
    const float* other;
    int width;
    int is_swiglu;  // x = silu(x) * other; otherwise x += factor * other
    float factor;
    int unused;
};

// Experts in host memory. See host_experts.cu.
constexpr int REGROUP_BLOCK_BYTES = 16 << 10;  // what one thread block writes

// A field of one row's block. See src/backend/cpu/kernels/panel.rs.
struct FieldPlace {
    int start;
    int bytes;
};

struct RegroupArguments {
    const char* from;          // [matrices, panels, blocks, fields, lanes]
    char* to;                  // [matrices, to_bytes]
    const FieldPlace* fields;  // [block_bytes]: the field that each byte belongs to
    int from_bytes;            // of one matrix
    int to_bytes;
    int lanes;  // the rows in one of the CPU's panels
    int block_bytes;
    int blocks;  // in a row
    int is_quantized;
    float first_word_factor;  // the CPU keeps FP8's scales multiplied by a constant
    int unused;
};

struct PlaceSumsArguments {
    const float* sums;  // [rows, hidden]
    float* out;         // [rows, parts, hidden], by `out_row_step`
    int hidden;
    int out_row_step;
};

// An RMSNorm of the first `width` values of each row.
struct NormPart {
    const float* x;
    const float* weight;
    float* out;
    int width;
    int x_row_step;
    int out_row_step;
    int parts;  // the input is the sum of this many runs of `x`, `part_step` apart
    int part_step;
    float epsilon;
};

struct NormArguments {
    NormPart parts[2];
};

// GQA's queries, keys or values.
struct HeadsPart {
    float* x;             // [rows, heads, head_width]
    const float* bias;    // if set, [heads, head_width]
    const float* weight;  // if set, [head_width]: an RMSNorm of each head
    int heads;
    int head_width;
    float epsilon;
    int unused;
};

struct BiasAndNormArguments {
    HeadsPart parts[3];
};

// RoPE.
struct Rotation {
    const float* frequencies;  // [width / 2]
    int width;
    int pairs_adjacent;  // pairs are (2i, 2i + 1); otherwise (i, i + width / 2), as in NeoX
    float magnitude;     // scales the sines and cosines
    int head_width;
    int start;  // the first of a head's `width` rotated values
    int unused;
};

// A layer's paged KV cache, and where the step's rows lie in it. See `Batch` in
// src/backend/operands.rs.
struct Paging {
    const int* positions;  // [rows]
    const int* tables;     // [rows]: where the row's page table starts in `pages`
    const int* pages;      // the sequences' page tables, end to end; see `Context` if null
    int* selection;        // if set, the cache rows to attend to: [rows, sinks + most_selected]
    char* cache;           // [pages, PAGE_TOKENS, row_bytes]
    int cache_width;       // values in a cache row
    int row_bytes;
    int is_q8_0;
    int first_position;
    int sinks;
    int most_selected;
};

struct StoreArguments {
    Paging paging;
    Rotation rotation;
    NormPart keys;        // if there is a weight, the first `width` are normed; `out` is not used
    NormPart beside;      // an unrelated norm that shares the launch, if its `width` is not 0
    const float* values;  // [rows, cache_width - keys.x_row_step]; MLA has none
};

struct ConvolveArguments {
    Paging paging;  // its cache holds the earlier inputs, in f32
    float* x;
    const float* taps;  // [3, channels]
    int rows;
    int x_row_step;
};

constexpr int INDEX_MAX_QUERY = 8192;
constexpr int SELECT_THREADS = 256;

// To bound scratch memory, the indexer may take a step's rows in several launches. A slab is the
// rows of one launch, from `first_row` on.
struct SelectArguments {
    Paging paging;
    Rotation rotation;
    const float* queries;  // [rows, heads, paging.cache_width]
    const float* weights;  // [rows, heads]
    float* scores;         // [slab rows, score_step]
    int first_row;
    int heads;
    int score_step;
    int first_sink;
};

// What an attention kernel is compiled for. It also serves narrower heads. See attention.cu.
struct AttendShape {
    int key;
    int value;
    int is_latent;  // the value is the first part of the key, as in MLA's absorbed form
    int is_q8_0;    // the KV cache's format; otherwise f16
    int tokens;     // positions in a KV tile
    int queries;    // in a block
    int parts;      // warps that share 16 queries, each with a part of the columns
};

// A Q8_0 cache gets more queries in a block where they fit, since they share its dequantising.
constexpr AttendShape SHAPE_64 = {64, 64, 0, 0, 64, 64, 1};
constexpr AttendShape SHAPE_64_Q8_0 = {64, 64, 0, 1, 64, 128, 1};
constexpr AttendShape SHAPE_128 = {128, 128, 0, 0, 64, 64, 1};
constexpr AttendShape SHAPE_128_Q8_0 = {128, 128, 0, 1, 64, 128, 1};
constexpr AttendShape SHAPE_192 = {192, 128, 0, 0, 64, 128, 1};
constexpr AttendShape SHAPE_256 = {256, 256, 0, 0, 32, 128, 1};
constexpr AttendShape SHAPE_256_Q8_0 = {256, 256, 0, 1, 32, 128, 1};
constexpr AttendShape SHAPE_576 = {576, 512, 1, 0, 32, 64, 2};
constexpr AttendShape SHAPE_576_Q8_0 = {576, 512, 1, 1, 32, 64, 2};
// Only the shapes with this key width can mask a sliding window. The narrower ones have no
// instructions to spare, and the wider ones no registers.
constexpr int WINDOW_KEY = 128;
constexpr int KV_TILE_PADDING = 8;  // of each row, against bank conflicts
constexpr int ATTEND_MAX_ROW_TILES = 126;

// A packed query is [plain | RoPE part | zeroes] in f16. The RoPE part is the head in `queries`
// from `rotation.start` on, rotated. For GQA it is the whole head.
struct PackArguments {
    Rotation rotation;
    const int* positions;  // [rows]
    const float* plain;    // [rows, heads, plain_step]
    const float* queries;  // [rows, heads, rotation.head_width]
    char* out;             // [rows, heads, packed_width]
    int first_position;
    int plain_width;
    int plain_step;
    int packed_width;
    float gain_beta;  // as in `QueryGain`
    int gain_period;
};

struct AttendArguments {
    Paging paging;
    const char* queries;  // packed: [rows, heads, the shape's `key`]
    float* partials;      // [rows, heads, chains, value_width + 2]
    float* out;           // [rows, heads, value_width]
    int heads;
    int kv_heads;
    int key_width;
    int value_width;
    int value_column;  // where the values start in a cache row; 0 for MLA, whose key holds them
    int start;         // the launch covers the positions from `start` to `end`
    int end;
    int window;        // the most positions that a row attends to
    int chunk_tokens;  // a power of two
    int chains;        // 1 for bulk rows; else one for each chunk, up to `attention_chains`
    float scale;       // of the scores, times log2(e)
    // Row tile i is the rows from entry i to entry i + 1, which are all of one sequence.
    int row_tiles[ATTEND_MAX_ROW_TILES + 1];
};

constexpr int EXPAND_OUTPUTS = 128;  // in a block
constexpr int EXPAND_TOKENS = 512;   // in a block

struct ExpandArguments {
    Paging paging;        // row 0 names the sequence
    const char* weights;  // [heads * nope_dim | heads * value_width, latent]; see expand.cu
    char* out;            // f16 [end - start, heads * (nope_dim | rope_dim) | heads * value_width]
    int heads;
    int nope_dim;
    int rope_dim;
    int value_width;
    int start;
    int end;
};

// Hyper-connections. A row's gates are [pre | post | comb], which `HyperConnection` in
// src/backend/ops.rs explains.
constexpr int STREAMS = 4;
constexpr int GATES = (2 + STREAMS) * STREAMS;
constexpr int MIX_SHARED_BYTES = (GATES + 1) * (ROW_THREADS + 1) * 4;
constexpr int COLLAPSE_MAX_THREADS = 512;
constexpr int COLLAPSE_SUMS_BYTES = COLLAPSE_MAX_THREADS / 32 * 4;

struct BoundaryArguments {
    float* streams;           // [rows, stream_count, hidden]
    float* mixing;            // [rows, post | comb]
    const float* update;      // [rows, update_parts, hidden]
    const float* projection;  // [GATES, STREAMS, hidden]; without it, the streams' mean is read
    const float* base;        // [GATES]
    const float* scale;       // [3]
    float* partials;          // [rows, slices of ROW_THREADS columns, GATES + 1]
    float* collapsed;         // [rows, hidden]: the norm's input
    const float* weight;      // [hidden]: the norm's
    float* out;               // [rows, hidden]
    char* records;            // `out` as int8
    int hidden;
    float epsilon;
    int rows;
    int block_rows;
    int stream_count;
    int update_parts;
    int sinkhorn_rounds;
    float sinkhorn_epsilon;
    float clamp_low;
    float clamp_high;
    float floor;
    int is_transposed;
};

constexpr int ROUTE_ROWS = 8;
constexpr int ROUTE_MAX_EXPERTS = 1024;

struct RouteArguments {
    const float* x;       // [rows, hidden]
    const float* router;  // [expert_count, hidden]
    const float* bias;    // [expert_count]
    float* logits;        // [rows, expert_count]
    int* experts;         // [rows, chosen]
    float* factors;       // [rows, chosen]: the routing weights
    int* order;           // [rows * chosen]: the items sorted by expert
    ExpertTile* tiles;    // [tile_count]
    int* counters;        // [1 + runs of rows], for `is_last_block`
    int rows;
    int hidden;
    int expert_count;
    int chosen;
    int is_softmax;
    int groups;  // of experts; 0 if routing is not group-limited
    int kept_groups;
    int counts_two;  // a group scores the sum of its top two experts; otherwise its top one
    int normalize;
    float scale;
    int tile_items;
    int tile_count;
};

// Choosing tokens. See shortlist.cu.
constexpr int PEAKS = 1024;
constexpr int PEAK_THREADS = 256;
constexpr int SHORTLIST_SLICES = 16;
constexpr int SHORTLIST_CAPACITY = 999;

struct TokenLogit {
    int token;
    float logit;
};

// The GPU's form of `TailRequest` in src/token.rs.
struct TailOptions {
    int is_wanted;
    float factors[2];  // of a penalised logit: if it is at most 0, and if it is more
    float scale;
};

// Sums over the logits x that are not in a shortlist, with d = x after its penalty, less the floor.
struct TailSums {
    float weight;  // e^(d * scale)
    float sum;
    float squares;
};

struct ShortlistRow {
    int count;  // if above SHORTLIST_CAPACITY, `entries` is incomplete
    float floor;
    TailSums tails[SHORTLIST_SLICES];
    TokenLogit entries[SHORTLIST_CAPACITY];
};

struct ShortlistArguments {
    const float* logits;         // [rows, vocabulary]
    TokenLogit* peaks;           // [rows, PEAKS]
    const TailOptions* options;  // [rows], if any row's tail is wanted
    const int* penalized;        // [rows, a bit for each token]
    ShortlistRow* out;           // [rows], for `shortlist`
    int* best;                   // [rows], for `best_tokens`
    uint64_t vocabulary;
};
