// Looks up the embeddings of tokens that the GPU has chosen, so that a draft can feed the next one
// without a round trip to the host. A warp takes one group of columns. It moves little data, so
// latency bounds it.
//
// Grid: [groups / warps, moves].
#include "formats.cuh"

template <class Weights>
DEVICE void embed(const EmbedArguments& a) {
    constexpr int ROWS = Weights::ROWS;
    const int group = blockIdx.x * warps() + warp(), token = a.tokens[a.moves[2 * blockIdx.y]];
    if (group >= a.width / GROUP || lane_g() != token % (8 * ROWS) / ROWS) return;
    const Weights weights(a.weights, a.width, token - token % (8 * ROWS), a.vocabulary - 1);
    const auto unpacked = Weights::unpack(weights.load(group, 0), a.codebook);
    float* out = a.out + size_t(a.moves[2 * blockIdx.y + 1]) * a.width + group * GROUP;
    Eight own = unpacked.values(0);
#pragma unroll
    for (int i = 8; i < 8 * ROWS; i++) {
        const float value = unpacked.values(i / 8).values[i % 8];
        own.values[i % 8] = i / 8 == token % ROWS ? value : own.values[i % 8];
    }
    store_eight(out + 8 * lane_t(), own);
}

#define EMBED(format, registers, ...) \
    KERNEL(embed_##format, ROW_THREADS, EmbedArguments) { embed<__VA_ARGS__::Narrow>(a); }
FOR_EACH_FORMAT(EMBED)
