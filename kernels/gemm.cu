// GEMM: matrix products for up to 64 items a block, on tensor cores, as in prefill.
//
// Each warp has 16 outputs for all the block's items, and runs through the whole of K. The
// activations, which `prepare` has converted, pass through shared memory in double-buffered stages
// of two groups (bf16) or four (int8): cp.async fills one stage while the other is used. Float
// weights go straight to registers. A warp unpacks quantised weights to int8 once for all items,
// into its own tile of shared memory. With quantised weights, the bottleneck is scaling each
// group's integer sums to f32.
//
// Shared memory: stages [2, items, records]; for quantised weights, tiles [warps, 16, records].
#include "products.cuh"

// Converts activations to int8 or to two bf16 terms, once for all the blocks of `gemm` that will
// read them. Four threads take a group, and write one record. Bound by memory.
KERNEL(prepare, ROW_THREADS, PrepareArguments) {
    const size_t group = (size_t(blockIdx.x) * ROW_THREADS + threadIdx.x) / 4;
    const bool exists = group < size_t(a.groups);
    const Eight x = load_input(a.x, a.up, (exists ? group : 0) * GROUP + lane() % 4 * 8);
    if (a.is_int8) {
        quantize(x, exists ? reinterpret_cast<Int8Record*>(a.records) + group : nullptr);
    } else if (exists) {
        const Split s = split(x);
        uint4* record = reinterpret_cast<uint4*>(a.records + group * SPLIT_RECORD_BYTES);
        record[lane() % 4] = {s.high[0], s.high[1], s.high[2], s.high[3]};
        record[4 + lane() % 4] = {s.low[0], s.low[1], s.low[2], s.low[3]};
    }
}

struct Gemm {
    static constexpr int ITEM_TILES = GEMM_MAX_ITEMS / 8;
    using Sums = float[ITEM_TILES][4];

    DEVICE int first_output(const Work& work) {
        return (work.output_tile * warps() + warp()) * MMA_ROWS;
    }

    // The pipeline, with the weights' handling left to three callbacks:
    //   fetch(first_group)        loads the next stage's weights into registers
    //   take()                    makes the fetched weights the current ones
    //   add(stage, groups, sums)  multiplies them with the activations in `stage`
    template <int RECORD_BYTES, int ROW_BYTES, class Fetch, class Take, class Add>
    DEVICE void run(const Work& work, Fetch fetch, Take take, Add add) {
        constexpr int STAGE_GROUPS = ROW_BYTES / RECORD_BYTES, COPIERS = 4;
        const int groups = work.product.inputs / GROUP,
                  stage_bytes = work.product.tile_items * ROW_BYTES;
        const auto start_stage = [&](int first) {
            char* stage = shared_memory() + first / STAGE_GROUPS % 2 * stage_bytes;
            const int bytes = min(STAGE_GROUPS, groups - first) * RECORD_BYTES;
            // The items are padded to a multiple of 8 by repeating the last one.
            for (int i = threadIdx.x / COPIERS; i < divide_up(work.count, 8) * 8;
                 i += blockDim.x / COPIERS) {
                const char* from =
                    work.product.records +
                    (work.x_offset(min(i, work.count - 1)) / GROUP + first) * RECORD_BYTES;
                for (int at = threadIdx.x % COPIERS * 16; at < bytes; at += COPIERS * 16)
                    copy_async(stage + i * ROW_BYTES + at, from + at);
            }
            fetch(first);
        };

        Sums totals = {}, sums = {};
        start_stage(0);
        for (int first = 0; first < groups; first += STAGE_GROUPS) {
            const int next = first + STAGE_GROUPS;
            wait_for_copies();
            __syncthreads();
            take();
            if (next < groups) start_stage(next);
            if (first_output(work) < work.product.outputs) {
                add(shared_memory() + first / STAGE_GROUPS % 2 * stage_bytes,
                    min(STAGE_GROUPS, groups - first), sums);
            }
            if (next % SEGMENT_GROUPS == 0 || next >= groups) {
#pragma unroll
                for (int i = 0; i < ITEM_TILES * 4; i++) {
                    totals[i / 4][i % 4] += sums[i / 4][i % 4];
                    sums[i / 4][i % 4] = 0.0f;
                }
            }
        }
#pragma unroll
        for (int i = 0; i < ITEM_TILES * 4; i++) {
            work.write(i / 4 * 8 + lane() % 4 * 2 + i % 2,
                       first_output(work) + lane() / 4 + i % 4 / 2 * 8, totals[i / 4][i % 4]);
        }
    }

    template <int FORMAT>
    DEVICE void floats(const Work& work) {
        FloatGroup<FORMAT> coming[2], weights[2];
        const auto fetch = [&](int first) {
#pragma unroll
            for (int g = 0; g < 2; g++)
                coming[g].load(work, first_output(work),
                               min(first + g, work.product.inputs / GROUP - 1));
        };
        const auto take = [&] { weights[0] = coming[0], weights[1] = coming[1]; };
        run<SPLIT_RECORD_BYTES, GEMM_SPLIT_ROW_BYTES>(
            work, fetch, take, [&](const char* stage, int groups, Sums& sums) {
#pragma unroll
                for (int g = 0; g < 2; g++) {
                    if (g >= groups) break;
                    const Split top = weights[g].row(0), bottom = weights[g].row(1);
#pragma unroll
                    for (int tile = 0; tile < ITEM_TILES; tile++) {
                        if (tile * 8 >= work.count) break;
                        const char* record = stage +
                                             (tile * 8 + lane() / 4) * GEMM_SPLIT_ROW_BYTES +
                                             g * SPLIT_RECORD_BYTES;
                        const uint4 h = reinterpret_cast<const uint4*>(record)[lane() % 4];
                        const uint4 l = reinterpret_cast<const uint4*>(record)[4 + lane() % 4];
                        add_group<FORMAT>(sums[tile], top, bottom,
                                          {{h.x, h.y, h.z, h.w}, {l.x, l.y, l.z, l.w}});
                    }
                }
            });
    }

    DEVICE const Int8Record& record_at(const char* rows, int row, int group) {
        return reinterpret_cast<const Int8Record*>(rows + row * GEMM_INT8_ROW_BYTES)[group];
    }

    // An int8 MMA with float results. The accumulators start as the bits of the float 1.5 * 2^23.
    // Adding an integer n to those bits gives the float 1.5 * 2^23 + n, so one subtraction replaces
    // a slow int-to-float conversion.
    DEVICE void dot_products(float (&out)[4], const uint32_t (&codes)[4], uint32_t b0,
                             uint32_t b1) {
        constexpr int BIAS_BITS = 0x4b400000;
        int dots[4] = {BIAS_BITS, BIAS_BITS, BIAS_BITS, BIAS_BITS};
        mma_s8(dots, codes, b0, b1);
#pragma unroll
        for (int i = 0; i < 4; i++) out[i] = __uint_as_float(dots[i]) - __uint_as_float(BIAS_BITS);
    }

    template <class Layout>
    DEVICE void quantized(const Work& work) {
        const Product& p = work.product;
        char* own = shared_memory() + (2 * p.tile_items + warp() * MMA_ROWS) * GEMM_INT8_ROW_BYTES;
        // Each lane unpacks two of a stage's four groups, for one output.
        const int row = lane() % MMA_ROWS, first_own = lane() / MMA_ROWS * 2;
        Layout coming[2];
        const auto fetch = [&](int first) {
#pragma unroll
            for (int g = 0; g < 2; g++) {
                coming[g].load(work.matrix, p.inputs, min(first_output(work) + row, p.outputs - 1),
                               min(first + first_own + g, p.inputs / GROUP - 1));
            }
        };
        const auto take = [&] {
#pragma unroll
            for (int g = 0; g < 2; g++)
                reinterpret_cast<Int8Record*>(own + row * GEMM_INT8_ROW_BYTES)[first_own + g] =
                    coming[g].unpack(p.levels);
            __syncwarp();
        };
        run<INT8_RECORD_BYTES, GEMM_INT8_ROW_BYTES>(
            work, fetch, take, [&](const char* stage, int groups, Sums& sums) {
                for (int g = 0; g < groups; g++) {
                    uint32_t codes[4];
                    load_matrices(codes, &record_at(own, row, g).quads[lane() / MMA_ROWS * 4]);
                    const float4 weight[2] = {record_at(own, lane() / 4, g).factors,
                                              record_at(own, lane() / 4 + 8, g).factors};
#pragma unroll
                    for (int tile = 0; tile < ITEM_TILES; tile++) {
                        if (tile * 8 >= work.count) break;
                        const uint32_t* quads =
                            record_at(stage, tile * 8 + lane() / 4, g).quads + lane() % 4;
                        float low[4], high[4] = {};
                        dot_products(low, codes, quads[0], Layout::HAS_HALVES ? 0 : quads[4]);
                        if (Layout::HAS_HALVES) dot_products(high, codes, 0, quads[4]);
#pragma unroll
                        for (int i = 0; i < 4; i++) {
                            const float4 x =
                                record_at(stage, tile * 8 + lane() % 4 * 2 + i % 2, g).factors;
                            sums[tile][i] =
                                add_group<Layout>(sums[tile][i], low[i], high[i], weight[i / 2], x);
                        }
                    }
                }
            });
    }
};

KERNEL(gemm, GEMM_MAX_WARPS* WARP, Products) { dispatch<Gemm>(a); }
