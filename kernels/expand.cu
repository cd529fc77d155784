// MLA's expanded form: makes every head's keys and values from a stretch of cached latents. The
// result is laid out like GQA's KV cache, so attention.cu does the rest.
//
// A warp keeps the up-projection's rows for 16 outputs in registers, and multiplies them with one
// tile of latents after another. Reading the tiles from shared memory bounds the speed.
//
// The weights are f16, in the order of the registers: [outputs / 16, steps of 16 columns, lanes,
// 2 MMAs, 2 words]. In MMA n, lane (g, t) has output 4 * (g / 2) + 2n + g % 2, so that its results
// are four consecutive outputs. Its word i has columns 8i + 2t and 8i + 2t + 1 of the step.
//
// Grid: [tiles of outputs, runs of EXPAND_TOKENS positions]. Shared memory: header; two KV tiles.
#include "kv_tiles.cuh"

template <AttendShape SHAPE>
struct Expand {
    using Tiles = KvTiles<SHAPE>;
    static constexpr int STEPS = SHAPE.value / 16, TOKENS = SHAPE.tokens;
    static_assert(Tiles::THREADS / WARP * 16 == EXPAND_OUTPUTS);
    const ExpandArguments& a;

    METHOD uint16_t* out_row(int position) const {
        const int width = a.heads * (a.nope_dim + a.rope_dim + a.value_width);
        return reinterpret_cast<uint16_t*>(a.out) + size_t(position - a.start) * width;
    }

    // Every head's key ends with the same RoPE part. The blocks take turns at the heads.
    METHOD void copy_rope(const uint16_t* row, int position) const {
        const uint16_t* rope = row + a.paging.cache_width - a.rope_dim;
#pragma unroll 1
        for (int head = blockIdx.x; head < a.heads; head += gridDim.x) {
            uint16_t* to = out_row(position) + head * (a.nope_dim + a.rope_dim) + a.nope_dim;
#pragma unroll 1
            for (int i = threadIdx.x % 8; i < a.rope_dim / 8; i += 8)
                reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(rope)[i];
        }
    }

    METHOD void run() const {
        const int first = a.start + blockIdx.y * EXPAND_TOKENS,
                  end = min(a.end, first + EXPAND_TOKENS);
        const HeadPart latents(a.paging, 0, a.paging.cache_width);
        const KvSource source = {Context(a.paging, 0, 0), latents, latents,
                                 uint32_t(a.paging.row_bytes), end - 1};
        Tiles tiles = {source};
        tiles.begin(first, first + TOKENS);

        const int output = blockIdx.x * EXPAND_OUTPUTS + 16 * warp();
        const bool has_outputs = output < a.heads * (a.nope_dim + a.value_width);
        const int column = output + min(output / a.nope_dim, a.heads) * a.rope_dim + 4 * lane_t();
        const int steps = has_outputs ? (a.paging.cache_width - a.rope_dim) / 16 : 0;
        const uint4* from =
            reinterpret_cast<const uint4*>(a.weights) + lane() + output / 16 * steps * WARP;
        uint4 weights[STEPS];
#pragma unroll
        for (int k = 0; k < STEPS; k++) weights[k] = k < steps ? __ldg(from + k * WARP) : uint4{};

#pragma unroll 1
        for (int position = first; position < end; position += TOKENS) {
            const uint16_t* tile = tiles.advance(position + TOKENS, position + 2 * TOKENS);
            const int token = threadIdx.x / 8;
            if (position + token < end) copy_rope(tile + token * Tiles::STEP, position + token);
            if (!has_outputs) continue;
            float sums[TOKENS / 16][2][4] = {};
            tile += lane() % 16 * Tiles::STEP + lane() / 16 * 8;
#pragma unroll
            for (int i = 0; i < STEPS * TOKENS / 16; i++) {
                const int k = i / (TOKENS / 16), m = i % (TOKENS / 16);
                // Steps past the latent's end have weights of zero, but the RoPE part may hold NaN.
                uint32_t latents[4];
                load_matrices(latents, tile + 16 * m * Tiles::STEP + 16 * min(k, steps - 1));
                mma_f16(sums[m][0], latents, weights[k].x, weights[k].y);
                mma_f16(sums[m][1], latents, weights[k].z, weights[k].w);
            }
#pragma unroll
            for (int i = 0; i < TOKENS / 8; i++) {
                const int own = position + 8 * i + lane_g(), at = i % 2 * 2;
                const float *low = sums[i / 2][0] + at, *high = sums[i / 2][1] + at;
                if (own >= end) break;
                *reinterpret_cast<uint2*>(out_row(own) + column) = {pack_halves(low[0], low[1]),
                                                                    pack_halves(high[0], high[1])};
            }
        }
    }
};

#define EXPAND(name, shape) \
    KERNEL(name, KvTiles<shape>::THREADS, ExpandArguments) { Expand<shape>{a}.run(); }
EXPAND(expand, SHAPE_576)
EXPAND(expand_q8_0, SHAPE_576_Q8_0)
