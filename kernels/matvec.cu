// GEMV: matrix products for up to eight items a block, as in decode. Bound by reading the weights.
//
// A block takes 16 outputs of float weights (8 if blocks would be too few), or 32 of quantised
// ones. It splits K among its warps,
// a segment of 256 columns to each. The items are the eight columns of a tensor-core tile. While a
// warp's first weights are on their way, it brings its segment's activations into shared memory.
// It converts them itself if the product has no records, which saves the launch of `prepare`.
//
// Shared memory: header; totals [tile_items, PANEL]; for each warp, its sums [tile_items, PANEL]
// and its activations [tile_items, SEGMENT_GROUPS records].
#include "products.cuh"

template <class Weights>
struct Matvec {
    using Record = typename Weights::Record;
    static constexpr bool IS_INT8 = Record::BYTES == INT8_RECORD_BYTES;
    static constexpr int ITEM_BYTES = IS_INT8 ? MATVEC_INT8_BYTES : MATVEC_SPLIT_BYTES;
    static constexpr int SUMS_BYTES = PANEL * sizeof(float);
    const Work& work;

    METHOD const Product& p() const { return work.product(); }

    METHOD char* own_memory(int w) const {
        return after_header() + p().tile_items * (SUMS_BYTES + w * (SUMS_BYTES + ITEM_BYTES));
    }
    METHOD char* records(int item) const {
        return own_memory(warp()) + p().tile_items * SUMS_BYTES + item * ITEM_BYTES;
    }

    // Past the end of a row, the segment is filled with zeroes, which add nothing.
    METHOD void stage_activations(int first_group, int groups) const {
#pragma unroll 1
        for (int i = 0; i < work.tile.count; i++) {
            const size_t offset = work.x_offset(i) + first_group * GROUP;
            if (p().records) {
                const char* from = p().records + offset / GROUP * Record::BYTES;
#pragma unroll 1
                for (int at = lane() * PIECE_BYTES; at < SEGMENT_GROUPS * Record::BYTES;
                     at += WARP * PIECE_BYTES)
                    copy_async(records(i) + at, from + at, at < groups * Record::BYTES);
            } else {
                const Eight x =
                    lane_g() < groups ? load_input(p().x, p().up, offset + 8 * lane()) : Eight{};
                Record::convert(x, records(i) + lane_g() * Record::BYTES, true);
            }
        }
        wait_for_copies();
        __syncwarp();
    }

    METHOD void sum_segment(int first_group) const {
        const int groups = min(SEGMENT_GROUPS, p().inputs / GROUP - first_group);
        const Weights weights(work.matrix(), p().inputs, work.tile.first_output,
                              work.last_output());
        // With the whole segment on its way to the L2 cache, few registers need wait for it.
        weights.prefetch_groups(first_group, groups);
        Prefetched<Weights, IS_INT8 ? 12 : 16> ahead = {weights, {}};
        ahead.start(first_group);
        stage_activations(first_group, groups);

        float sums[Weights::TILES][4] = {};
#pragma unroll 1
        for (int first = 0; first < groups; first += ahead.DEPTH) {
            const int next = first_group + first + (first + ahead.DEPTH < groups ? ahead.DEPTH : 0);
#pragma unroll
            for (int i = 0; i < ahead.DEPTH; i++) {
                const Record x = Record::load([&](int item, int piece) {
                    return records(min(item, work.tile.count - 1)) + (first + i) * Record::BYTES +
                           piece * PIECE_BYTES;
                });
                ahead.take(i, next, i, p().codebook).add(sums, x);
            }
        }
        float* out = reinterpret_cast<float*>(own_memory(warp())) + Weights::ROWS * lane_g();
#pragma unroll
        for (int i = 0; i < 4 * Weights::TILES; i++) {
            const int item = 2 * lane_t() + i % 2;
            if (item < work.tile.count) out[item * PANEL + i / 2] = sums[i / 4][i % 4];
        }
    }

    // Deals the segments to the warps, adds their sums in order, and writes the outputs.
    METHOD void run() const {
        constexpr int QUADS = Weights::TILES * MMA_ROWS / 4;
        float4* totals = reinterpret_cast<float4*>(after_header());
        const int segments = divide_up(p().inputs, SEGMENT);
#pragma unroll 1
        for (int first = 0; first < segments; first += warps()) {
            if (first > 0) __syncthreads();
            if (first + warp() < segments) sum_segment((first + warp()) * SEGMENT_GROUPS);
            __syncthreads();
            const int done = min(warps(), segments - first);
#pragma unroll 1
            for (int i = threadIdx.x; i < work.tile.count * QUADS; i += blockDim.x) {
                const int at = i / QUADS * (PANEL / 4) + i % QUADS;
                float4 total = first > 0 ? totals[at] : float4{};
#pragma unroll 4
                for (int w = 0; w < done; w++)
                    total = add(total, reinterpret_cast<const float4*>(own_memory(w))[at]);
                totals[at] = total;
                if (first + done == segments)
                    work.write(i / QUADS, work.tile.first_output + i % QUADS * 4, total);
            }
        }
    }
};

#define MATVEC(format, registers, ...)                                          \
    LEAN_KERNEL(matvec_##format, MATVEC_MAX_WARPS* WARP, registers, Products) { \
        const Work work = find_work(a);                                         \
        if (work.tile.count > 0) Matvec<__VA_ARGS__::Narrow>{work}.run();       \
    }
FOR_EACH_FORMAT(MATVEC)
