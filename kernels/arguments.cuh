// The constants and argument structs that the host and the kernels share.
//
// `build.rs` translates this file to Rust line by line. So write one constant or field to a line,
// use only `int`, `float`, `uint64_t`, pointers, arrays and structs from this file, and leave no
// padding between fields. A `_step` is a stride, counted in elements.
#pragma once

#include <stdint.h>

constexpr int PAGE_TOKENS = 16;
constexpr int ROW_THREADS = 128;  // the block size of most kernels

// Weight formats. IQ4_XS and the IQ3 formats are repacked as TABLE_4, and the IQ2 formats as
// TABLE_3: codes of 4 or 3 bits that index a table of levels.
constexpr int FORMAT_F32 = 0;
constexpr int FORMAT_F16 = 1;
constexpr int FORMAT_BF16 = 2;
constexpr int FORMAT_FP8 = 3;
constexpr int FORMAT_Q8_0 = 4;
constexpr int FORMAT_Q4_0 = 5;
constexpr int FORMAT_Q4_1 = 6;
constexpr int FORMAT_Q5_0 = 7;
constexpr int FORMAT_Q5_1 = 8;
constexpr int FORMAT_IQ4_NL = 9;
constexpr int FORMAT_MXFP4 = 10;
constexpr int FORMAT_Q2_K = 11;
constexpr int FORMAT_Q3_K = 12;
constexpr int FORMAT_Q4_K = 13;
constexpr int FORMAT_Q5_K = 14;
constexpr int FORMAT_Q6_K = 15;
constexpr int FORMAT_TABLE_4 = 16;
constexpr int FORMAT_TABLE_3 = 17;

// Matrix products. See products.cuh. An item is one input vector (see `Product`), and a record is
// one group of its values, converted for the multiply.
constexpr int GROUP = 32;                // columns that share one int8 activation scale
constexpr int SEGMENT = 256;             // columns in one partial sum: the unit of split-K
constexpr int PANEL = 32;                // matrix rows that are interleaved in quantised weights
constexpr int MMA_ROWS = 16;             // the M of a tensor-core tile
constexpr int MAX_PRODUCTS = 4;          // in one launch
constexpr int INT8_RECORD_BYTES = 48;    // a group of activations as int8
constexpr int SPLIT_RECORD_BYTES = 128;  // a group of activations as two bf16 terms each
constexpr int MATVEC_ITEMS = 8;
constexpr int MATVEC_MAX_WARPS = 16;
constexpr int MATVEC_SUMS_BYTES = MATVEC_ITEMS * PANEL * 4;
constexpr int MATVEC_STAGING_BYTES = MATVEC_ITEMS * SEGMENT / GROUP * INT8_RECORD_BYTES;
constexpr int GEMM_MAX_ITEMS = 64;
constexpr int GEMM_MAX_WARPS = 8;
// One item's share of a pipeline stage in shared memory, padded against bank conflicts.
constexpr int GEMM_INT8_ROW_BYTES = 4 * INT8_RECORD_BYTES + 16;
constexpr int GEMM_SPLIT_ROW_BYTES = 2 * SPLIT_RECORD_BYTES + 64;

// The items `order[first .. first + count]`, which were all routed to `expert`.
struct ExpertTile {
    int expert;
    int first;
    int count;
};

// One matrix product, `out = x · weightsᵀ`. A row of `x` and of `out` has `parts` parts: one for
// each MLA head, one for each chosen expert, or just one for a dense matrix. An item is one part of
// one row, numbered `row * parts + part`. So 3 tokens with 8 experts each are 24 items.
struct Product {
    const char* weights;  // a stack of [outputs, inputs], `matrix_bytes` apart
    uint64_t matrix_bytes;
    const float* x;           // [rows, parts, inputs], by `x_row_step` and `x_part_step`
    const float* up;          // if set, the input is silu(x) * up
    const char* records;      // the input as `prepare` wrote it, for `gemm`
    float* out;               // [rows, parts, outputs], by `out_row_step` and `out_part_step`
    const float* factors;     // if set, [items]: routing weights that scale the outputs
    const ExpertTile* tiles;  // if set, names each item's matrix; else part p takes matrix p
    const int* order;         // the items sorted by expert
    int levels[4];            // 16 signed bytes, for formats whose codes index a table
    int format;
    int outputs;
    int inputs;
    int rows;
    int parts;
    int x_row_step;
    int x_part_step;
    int out_row_step;
    int out_part_step;
    int output_tiles;  // blocks across the outputs
    int tile_items;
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

struct CopyRowsArguments {
    const float* from;
    float* to;
    const int* moves;  // pairs of source and target row; if null, row i goes to row i
    int width;
    int copies;  // of each row, side by side in the target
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

// RoPE.
struct Rotation {
    const float* frequencies;  // [width / 2]
    int width;
    int pairs_adjacent;  // pairs are (2i, 2i + 1); otherwise (i, i + width / 2), as in NeoX
    float magnitude;     // scales the sines and cosines
    int head_width;      // the last `width` values of each head are rotated
};

// A layer's paged KV cache, and where the step's rows lie in it. See `Batch` in
// src/backend/operands.rs.
struct Paging {
    const int* positions;  // [rows]
    const int* tables;     // [rows]: where the row's page table starts in `pages`
    const int* pages;      // the sequences' page tables, end to end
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

// To bound scratch memory, the indexer and attention may take a step's rows in several launches. A
// slab is the rows of one launch, from `first_row` on.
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

constexpr int ATTEND_THREADS = 128;
constexpr int ATTEND_TOKENS = 32;        // positions in a KV tile
constexpr int ATTEND_MAX_COLUMNS = 576;  // of a KV head's key and value together
constexpr int ATTEND_MAX_VALUE = 512;
constexpr int ATTEND_ROW_PADDING = 8;  // against bank conflicts
constexpr int ATTEND_SCORE_STEP = ATTEND_TOKENS + 8;

// The kernel assembles each query head as [absorbed | RoPE part]. The RoPE part is the last
// `rotation.width` values of the head in `queries`, and the kernel rotates it. Only MLA has an
// absorbed part; in GQA the RoPE part is the whole head.
struct AttendArguments {
    Paging paging;
    Rotation rotation;
    const float* absorbed;  // [rows, heads, key_width - rotation.width]
    const float* queries;   // [rows, heads, rotation.head_width]
    float* partials;        // [slab rows, heads, live_chains, value_width + 2]
    float* out;             // [rows, heads, value_width]
    int first_row;
    int heads;
    int kv_heads;
    int key_width;
    int value_width;
    int value_column;  // where the values start in a cache row; 0 for MLA, whose key holds them
    int chunk_tokens;
    int chains;
    int live_chains;  // split-KV blocks for each row (see attention.cu); 1 for no split
    float scale;
};

// Hyper-connections. A row's gates are [pre | post | comb], which `HyperConnection` in
// src/backend/ops.rs explains.
constexpr int STREAMS = 4;
constexpr int GATES = (2 + STREAMS) * STREAMS;
constexpr int BOUNDARY_SHARED_BYTES = (GATES + 1) * (ROW_THREADS + 1) * 4;

struct BoundaryArguments {
    NormPart norm;            // from the collapsed streams to the output
    float* streams;           // [rows, stream_count, hidden]
    float* mixing;            // [rows, post | comb]
    const float* update;      // [rows, update_parts, hidden]
    const float* projection;  // [GATES, STREAMS, hidden]; without it, the streams' mean is read
    const float* base;        // [GATES]
    const float* scale;       // [3]
    float* partials;          // [rows, slices, GATES + 1]
    int* counters;            // [runs of rows], for `is_last_block`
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

constexpr int SHORTLIST_THREADS = 512;
constexpr int SHORTLIST_RANK = 128;
constexpr int SHORTLIST_CAPACITY = 255;

struct ShortlistEntry {
    int token;
    float logit;
};

struct ShortlistRow {
    int count;  // if above SHORTLIST_CAPACITY, `entries` is incomplete
    float floor;
    ShortlistEntry entries[SHORTLIST_CAPACITY];
};

struct ShortlistArguments {
    const float* logits;  // [rows, vocabulary]
    ShortlistRow* out;
    uint64_t vocabulary;
};
