// GEMM: matrix products in tiles of 128 outputs by 64 items, as in prefill.
//
// Each of four warps has 32 outputs for all the items, and reads its weights straight into
// registers. The activations' records pass through shared memory in double-buffered stages:
// cp.async fills one while the other is used. With float weights the tensor cores bound the speed,
// and with quantised weights, scaling each group's integer sums to f32 does.
//
// Split-K: if the tiles are too few to fill the GPU, each segment of a tile gets its own block, and
// the last of those to finish adds up their sums.
//
// Shared memory: header; stages [2, pieces of a stage's records, items] and some totals;
// afterwards, sums [items, outputs].
#include "products.cuh"

// Converts activations to records, once for all the blocks that will read them. Four threads take a
// group. Bound by memory.
KERNEL(prepare, ROW_THREADS, PrepareArguments) {
    const size_t group = (size_t(blockIdx.x) * ROW_THREADS + threadIdx.x) / 4;
    const bool exists = group < size_t(a.groups);
    const Eight x = load_input(a.x, a.up, (exists ? group : 0) * GROUP + lane_t() * 8);
    if (a.is_int8) {
        Int8Record::convert(x, a.records + group * INT8_RECORD_BYTES, exists);
    } else {
        SplitRecord::convert(x, a.records + group * SPLIT_RECORD_BYTES, exists);
    }
}

// Four outputs of an item, in the tile of sums in shared memory.
DEVICE float4& tile_sums(int item, int quad) {
    return reinterpret_cast<float4*>(after_header())[item * (GEMM_OUTPUTS / 4 + 1) + quad];
}

// ITEMS is GEMM_ITEMS or half of that. The loop has no other branch on the number of items, so that
// the compiler can overlap its MMAs.
template <class Weights, int ITEMS>
struct Gemm {
    using Record = typename Weights::Record;
    using Sums = float[ITEMS / 8][Weights::TILES][4];
    static constexpr bool IS_INT8 = Record::BYTES == INT8_RECORD_BYTES;
    static constexpr int STAGE_GROUPS = IS_INT8 ? 4 : 2, PIECES = Record::BYTES / PIECE_BYTES;
    // The padding keeps `Record::load` free of bank conflicts.
    static constexpr int PIECE_STEP = GEMM_ITEMS * PIECE_BYTES + (IS_INT8 ? 64 : 32);
    static constexpr int STAGE_BYTES = STAGE_GROUPS * PIECES * PIECE_STEP;
    // A lane has a float4 of totals for each MMA tile. For all the items, they would leave too few
    // registers, so only the first KEPT stay there, and the rest go to shared memory.
    static constexpr int MMA_TILES = ITEMS / 8 * Weights::TILES;
    static constexpr int KEPT = ITEMS < GEMM_ITEMS ? MMA_TILES : IS_INT8 ? 5 : 10;
    static constexpr int STORED_BYTES = (MMA_TILES - KEPT) * GEMM_THREADS * sizeof(float4);
    static_assert(HEADER_BYTES + 2 * STAGE_BYTES + STORED_BYTES <= GEMM_SHARED_BYTES);
    // Four threads copy each item's records, so a thread copies for this many items.
    static constexpr int COPIED = ITEMS * 4 / GEMM_THREADS;

    // The sum of the finished segments.
    struct Totals {
        float4 kept[KEPT];

        METHOD float4& at(int i) {
            float4* stored = reinterpret_cast<float4*>(after_header() + 2 * STAGE_BYTES);
            return i < KEPT ? kept[i % KEPT] : stored[(i - KEPT) * GEMM_THREADS + threadIdx.x];
        }

        METHOD Totals() {
#pragma unroll
            for (int i = 0; i < MMA_TILES; i++) at(i) = {};
        }

        METHOD void add_and_clear(Sums& sums) {
#pragma unroll
            for (int i = 0; i < MMA_TILES; i++) {
                float* own = sums[i / 2][i % 2];
                at(i) = add(at(i), {own[0], own[1], own[2], own[3]});
                own[0] = own[1] = own[2] = own[3] = 0.0f;
            }
        }

        METHOD void move_to_tile_sums() {
            float4 all[MMA_TILES];
#pragma unroll
            for (int i = 0; i < MMA_TILES; i++) all[i] = at(i);
            __syncthreads();
#pragma unroll
            for (int i = 0; i < MMA_TILES; i += 2) {
                const float4 top = all[i], bottom = all[i + 1];
                const int item = 4 * i + 2 * lane_t();
                tile_sums(item, threadIdx.x / 4) = {top.x, top.z, bottom.x, bottom.z};
                tile_sums(item + 1, threadIdx.x / 4) = {top.y, top.w, bottom.y, bottom.w};
            }
            __syncthreads();
        }
    };

    // Starts to copy the stage from `first` on. Groups from `end` on become zeroes, and add
    // nothing.
    DEVICE void start_stage(const Product& p, const uint32_t (&records)[COPIED], char* stage,
                            int first, int end) {
        char* own = stage + lane_t() * PIECE_STEP + threadIdx.x / 4 * PIECE_BYTES;
        const int pieces = (end - first) * PIECES - lane_t();
#pragma unroll
        for (int i = 0; i < COPIED; i++) {
#pragma unroll
            for (int piece = 0; piece < STAGE_GROUPS * PIECES; piece += 4) {
                copy_async(own + piece * PIECE_STEP + i * GEMM_THREADS / 4 * PIECE_BYTES,
                           p.records + size_t(records[i] + first * PIECES) * PIECE_BYTES +
                               piece * PIECE_BYTES,
                           piece < pieces);
            }
        }
    }

    // Multiplies the tile's items from `first_item` on, and leaves the result in `tile_sums`.
    DEVICE void multiply(const Work& work, int first_item) {
        const Product& p = work.product();
        const int begin = work.tile.split * SEGMENT_GROUPS;
        const int end = min(p.inputs / GROUP, p.splits > 1 ? begin + SEGMENT_GROUPS : p.inputs);
        // Where the items' records start, in pieces. The tile is padded by repeating its last item.
        uint32_t records[COPIED];
#pragma unroll
        for (int i = 0; i < COPIED; i++) {
            const int item = first_item + threadIdx.x / 4 + i * GEMM_THREADS / 4;
            records[i] = work.x_offset(min(item, work.tile.count - 1)) / GROUP * PIECES + lane_t();
        }
        start_stage(p, records, after_header(), begin, end);
        const int first_output = work.tile.first_output + warp() * PANEL;
        const bool has_outputs = first_output < p.outputs;
        const Weights weights(work.matrix(), p.inputs, first_output, work.last_output());
        // With 64 items, fetching one or two groups ahead hides the latency. With 32, up to four.
        constexpr int FOR_WHOLE = IS_INT8 && Weights::RAW_WORDS > 10 ? 1 : 2;
        Prefetched<Weights, ITEMS == GEMM_ITEMS ? FOR_WHOLE * Weights::RAW_WORDS : 36> ahead = {
            weights, {}};
        static_assert(STAGE_GROUPS % ahead.DEPTH == 0);
        if (has_outputs) ahead.start(begin);

        Sums sums = {};
        Totals totals;
#pragma unroll 1
        for (int first = begin, stage = 0; first < end; stage = STAGE_BYTES - stage) {
            const int next = first + STAGE_GROUPS;
            wait_for_copies();
            __syncthreads();
            if (next < end)
                start_stage(p, records, after_header() + STAGE_BYTES - stage, next, end);
            if (has_outputs) {
#pragma unroll
                for (int g = 0; g < STAGE_GROUPS; g++) {
                    const int due = g + ahead.DEPTH;
                    const int from = due < STAGE_GROUPS || next >= end ? first : next;
                    add_group(sums, ahead.take(g, from, due % STAGE_GROUPS, p.codebook),
                              after_header() + stage + g * PIECES * PIECE_STEP);
                }
            }
            if (next % SEGMENT_GROUPS == 0 || next >= end) totals.add_and_clear(sums);
            first = next;
        }
        totals.move_to_tile_sums();
    }

    DEVICE void add_group(Sums& sums, const typename Weights::Group& weights, const char* records) {
#pragma unroll
        for (int tile = 0; tile < ITEMS / 8; tile++) {
            weights.add(sums[tile], Record::load([&](int item, int piece) {
                            return records + piece * PIECE_STEP + (8 * tile + item) * PIECE_BYTES;
                        }));
        }
    }
};

// Writes `tile_sums` to `count` items of the output, a warp to an item. Under split-K, they go
// through `partials`.
DEVICE void write_items(const Work& work, int first_item, int count) {
    const Product& p = work.product();
    const Tile tile = work.tile;
    const auto partial = [&](int split, int i) {
        const size_t row = (size_t(tile.number) * p.splits + split) * p.tile_items + first_item + i;
        return reinterpret_cast<float4*>(p.partials + row * GEMM_OUTPUTS) + lane();
    };
    if (p.splits > 1) {
        for (int i = warp(); i < count; i += warps())
            *partial(tile.split, i) = tile_sums(i, lane());
        if (!is_last_block(p.counters + 2 * tile.number + (first_item > 0), p.splits)) return;
    }
#pragma unroll 1
    for (int i = warp(); i < count; i += warps()) {
        float4 total = p.splits > 1 ? float4{} : tile_sums(i, lane());
        in_batches<16>(
            0, 1, p.splits > 1 ? p.splits : 0, [&](int split) { return __ldcg(partial(split, i)); },
            [&](int, float4 sums) { total = add(total, sums); });
        work.write(first_item + i, tile.first_output + 4 * lane(), total);
    }
}

template <class Weights>
DEVICE void gemm(const Work& work) {
    constexpr int HALF_TILE = GEMM_ITEMS / 2;
    // Formats that take more registers would spill with 64 items, so they make two passes of 32.
    if constexpr (Weights::IS_LIGHT) {
        if (work.tile.count > HALF_TILE) {
            Gemm<Weights, GEMM_ITEMS>::multiply(work, 0);
            return write_items(work, 0, work.tile.count);
        }
    }
#pragma unroll 1
    for (int first = 0; first < work.tile.count; first += HALF_TILE) {
        if (first > 0) __syncthreads();
        Gemm<Weights, HALF_TILE>::multiply(work, first);
        write_items(work, first, min(HALF_TILE, work.tile.count - first));
    }
}

#define GEMM(format, registers, ...) \
    KERNEL(gemm_##format, GEMM_THREADS, Products) { gemm<__VA_ARGS__>(find_work(a)); }
FOR_EACH_FORMAT(GEMM)
