// Finds the best logits of each row, so that the host need not fetch the whole row.
//
// `find_peaks` deals the tokens round-robin to 1,024 shares, and finds each share's maximum, its
// peak. The best peak is the argmax. A peak of a fixed rank is the floor of a shortlist, which
// holds all logits above it, in no order. Those that are left out are the row's tail. Each kernel
// reads a row at most once, over many blocks, so latency bounds them.
#include "block.cuh"

// The floor's rank among the peaks. These give lists of about 140 and 710 logits. A sampler that
// asks for the tail cuts by probability, and may keep hundreds of tokens.
constexpr int SHORT_RANK = 128, LONG_RANK = 512;

// A tie goes to the lower token.
DEVICE TokenLogit better(TokenLogit a, TokenLogit b) {
    return b.logit > a.logit || (b.logit == a.logit && b.token < a.token) ? b : a;
}

// A lane takes a share, and the warps divide its tokens. If a share is empty or all NaN, its peak
// is token 0 at minus infinity.
// Grid: [PEAKS / WARP, rows]. Shared memory: a `TokenLogit` for each thread.
KERNEL(find_peaks, PEAK_THREADS, ShortlistArguments) {
    const float* logits = a.logits + blockIdx.y * a.vocabulary;
    const int share = blockIdx.x * WARP + lane();
    TokenLogit peak = {0, -INFINITY};
    in_batches<16>(
        share + warp() * PEAKS, warps() * PEAKS, a.vocabulary, [&](int i) { return logits[i]; },
        [&](int token, float logit) { peak = better(peak, {token, logit}); });
    TokenLogit* peaks = reinterpret_cast<TokenLogit*>(shared_memory());
    peaks[threadIdx.x] = peak;
    __syncthreads();
    if (warp() > 0) return;
    for (int w = 1; w < warps(); w++) peak = better(peak, peaks[w * WARP + lane()]);
    a.peaks[blockIdx.y * PEAKS + share] = peak;
    if (a.out && share == 0) a.out[blockIdx.y].count = 0;
}

// Grid: [rows].
KERNEL(best_tokens, WARP, ShortlistArguments) {
    TokenLogit best = {0, -INFINITY};
    in_batches<PEAKS / WARP>(
        lane(), WARP, PEAKS, [&](int i) { return a.peaks[blockIdx.x * PEAKS + i]; },
        [&](int, TokenLogit peak) { best = better(best, peak); });
    for (int distance = 1; distance < WARP; distance *= 2)
        best = better(best, {exchange(best.token, distance), exchange(best.logit, distance)});
    if (lane() == 0) a.best[blockIdx.x] = best.token;
}

// The peak that `rank` others outrank, found bit by bit. Each thread brings one peak.
DEVICE float peak_at(int rank, float own) {
    uint32_t key = 0;
    for (uint32_t bit = 1u << 31; bit > 0; bit /= 2) {
        if (__syncthreads_count(sort_key(own) >= (key | bit)) > rank) key |= bit;
    }
    return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

// Grid: [slices of the vocabulary, rows]. Shared memory: a word for each warp.
KERNEL(shortlist, PEAKS, ShortlistArguments) {
    const size_t row = blockIdx.y;
    const TailOptions options = a.options ? a.options[row] : TailOptions{};
    const float floor = peak_at(options.is_wanted ? LONG_RANK : SHORT_RANK,
                                a.peaks[row * PEAKS + threadIdx.x].logit);
    const int* penalized = a.penalized + row * divide_up(a.vocabulary, 32);
    ShortlistRow& out = a.out[row];

    TailSums tail = {};
    const auto load = [&](int token) {
        const float logit = a.logits[row * a.vocabulary + token];
        const bool is_penalized = options.is_wanted && (penalized[token / 32] >> token % 32 & 1);
        const float factor = logit > 0.0f ? options.factors[1] : options.factors[0];
        return float2{logit, is_penalized ? logit * factor : logit};
    };
    const auto use = [&](int token, float2 raw_and_penalized) {
        if (raw_and_penalized.x > floor) {
            const int at = atomicAdd(&out.count, 1);
            if (at < SHORTLIST_CAPACITY) out.entries[at] = {token, raw_and_penalized.x};
        } else {
            const float d = raw_and_penalized.y - floor;
            tail = {tail.weight + expf(d * options.scale), tail.sum + d, fmaf(d, d, tail.squares)};
        }
    };
    in_batches<4>(blockIdx.x * PEAKS + threadIdx.x, gridDim.x * PEAKS, a.vocabulary, load, use);
    if (options.is_wanted)
        tail = {sum_block(tail.weight), sum_block(tail.sum), sum_block(tail.squares)};
    if (threadIdx.x == 0) out.tails[blockIdx.x] = tail;
    if (threadIdx.x == 0 && blockIdx.x == 0) out.floor = floor;
}
