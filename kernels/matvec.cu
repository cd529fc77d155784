// GEMV: matrix products for up to eight items a block, as in decode. Bound by reading the weights.
//
// A block takes 16 outputs of float weights, or 32 of quantised ones, and splits K among its warps,
// a segment of 256 columns to each. A warp issues the loads of several groups before it uses the
// first, to keep many bytes in flight. It reads f32 activations and converts its own segment of
// them, which saves the launch of `prepare`.
//
// Shared memory: totals [items, PANEL]; segment sums [warps, items, PANEL]; for quantised weights,
// int8 activations [warps, items, SEGMENT_GROUPS].
#include "products.cuh"

struct Matvec {
    DEVICE float* segment_sums(int w) {
        return reinterpret_cast<float*>(shared_memory() + (1 + w) * MATVEC_SUMS_BYTES);
    }

    // Deals the segments to the warps, adds their sums in order, and writes the outputs.
    // `sum_segment(first_group, groups)` must fill `segment_sums(warp())` with the first `OUTPUTS`
    // sums of each item.
    template <int OUTPUTS, class F>
    DEVICE void run(const Work& work, F sum_segment) {
        float* totals = reinterpret_cast<float*>(shared_memory());
        const int segments = divide_up(work.product.inputs, SEGMENT);
        for (int first = 0; first < segments; first += warps()) {
            if (first > 0) __syncthreads();
            const int segment = first + warp(), done = min(warps(), segments - first);
            if (segment < segments) {
                const int group = segment * SEGMENT_GROUPS;
                sum_segment(group, min(SEGMENT_GROUPS, work.product.inputs / GROUP - group));
            }
            __syncthreads();
            for (int i = threadIdx.x; i < work.count * OUTPUTS; i += blockDim.x) {
                const int at = i / OUTPUTS * PANEL + i % OUTPUTS;
                float total = first > 0 ? totals[at] : 0.0f;
                for (int w = 0; w < done; w++) total += segment_sums(w)[at];
                totals[at] = total;
                if (first + done == segments)
                    work.write(i / OUTPUTS, work.output_tile * OUTPUTS + i % OUTPUTS, total);
            }
        }
    }

    // 16 outputs by 8 items is exactly one tensor-core tile.
    template <int FORMAT>
    DEVICE void floats(const Work& work) {
        constexpr int BATCH = FORMAT == FORMAT_F32 ? 2 : 4;
        const size_t x_offset = work.x_offset(min(lane() / 4, work.count - 1)) + lane() % 4 * 8;
        run<MMA_ROWS>(work, [&](int first_group, int groups) {
            float sums[4] = {};
            for (int first = 0; first < groups; first += BATCH) {
                FloatGroup<FORMAT> weights[BATCH];
#pragma unroll
                for (int g = 0; g < BATCH; g++) {
                    weights[g].load(work, work.output_tile * MMA_ROWS,
                                    first_group + min(first + g, groups - 1));
                }
#pragma unroll
                for (int g = 0; g < BATCH; g++) {
                    if (first + g >= groups) break;
                    const Eight x = load_input(work.product.x, work.product.up,
                                               x_offset + (first_group + first + g) * GROUP);
                    add_group<FORMAT>(sums, weights[g].row(0), weights[g].row(1), split(x));
                }
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                segment_sums(warp())[(lane() % 4 * 2 + i % 2) * PANEL + lane() / 4 + i / 2 * 8] =
                    sums[i];
        });
    }

    // Uses dp4a. Each lane has one output, so no sum crosses lanes, and all lanes read the same
    // activations.
    template <class Layout>
    DEVICE void quantized(const Work& work) {
        const Product& p = work.product;
        char* staging =
            shared_memory() + (1 + warps()) * MATVEC_SUMS_BYTES + warp() * MATVEC_STAGING_BYTES;
        Int8Record* records = reinterpret_cast<Int8Record*>(staging);
        run<PANEL>(work, [&](int first_group, int groups) {
            constexpr int BATCH = Layout::BATCH;
            Layout weights[BATCH];
            const auto load_weights = [&](int first) {
#pragma unroll
                for (int g = 0; g < BATCH; g++) {
                    weights[g].load(work.matrix, p.inputs, work.output_tile * PANEL + lane(),
                                    first_group + min(first + g, groups - 1));
                }
            };
            load_weights(0);
            const int own = min(lane() / 4, groups - 1);
            for (int i = 0; i < work.count; i++) {
                const Eight x = load_input(
                    p.x, p.up, work.x_offset(i) + (first_group + own) * GROUP + lane() % 4 * 8);
                quantize(x, &records[i * SEGMENT_GROUPS + lane() / 4]);
            }
            __syncwarp();

            float sums[MATVEC_ITEMS] = {};
#pragma unroll
            for (int g = 0; g < SEGMENT_GROUPS; g++) {
                if (g >= groups) break;
                if (g == BATCH) load_weights(g);
                const Int8Record w = weights[g % BATCH].unpack(p.levels);
#pragma unroll
                for (int i = 0; i < MATVEC_ITEMS; i++) {
                    if (i >= work.count) break;
                    const Int8Record x = records[i * SEGMENT_GROUPS + g];
                    int dots[2] = {};
#pragma unroll
                    for (int q = 0; q < 8; q++) {
                        const int half = Layout::HAS_HALVES ? q / 4 : 0;
                        dots[half] = __dp4a(int(w.quads[q]), int(x.quads[q]), dots[half]);
                    }
                    sums[i] = add_group<Layout>(sums[i], float(dots[0]), float(dots[1]), w.factors,
                                                x.factors);
                }
            }
#pragma unroll
            for (int i = 0; i < MATVEC_ITEMS; i++)
                segment_sums(warp())[i * PANEL + lane()] = sums[i];
        });
    }
};

KERNEL(matvec, MATVEC_MAX_WARPS* WARP, Products) { dispatch<Matvec>(a); }
