// The indexer of sparse attention: it scores every position of a row's context, and selects the top
// k for attention to read. All in f32. See `Backend::select`.
#include "kv_cache.cuh"

// A thread scores one position: Σ weights[h] * max(0, queries[h] · key) over the heads. It uses no
// tensor cores, so the multiply-adds bound it. Rows that will select all their positions are
// skipped.
// Grid: [tiles of positions, rows of the slab]. Shared memory: the row's queries, after RoPE.
KERNEL(index_scores, ROW_THREADS, SelectArguments) {
    constexpr int HEADS = 8;
    const size_t row = a.first_row + blockIdx.y;
    const int end = a.paging.positions[row] + 1, first = blockIdx.x * ROW_THREADS,
              width = a.paging.cache_width;
    if (end <= a.paging.most_selected || first >= end) return;
    float* queries = reinterpret_cast<float*>(shared_memory());
    const auto query = [&](int column) { return a.queries[row * a.heads * width + column]; };
    for (int i = threadIdx.x; i < a.heads * width; i += ROW_THREADS)
        queries[i] = rotated(a.rotation, query, i, end - 1);
    __syncthreads();

    const int position = first + threadIdx.x;
    if (position >= end) return;
    const char* key = cache_row(a.paging, cache_index(a.paging, row, position));
    float score = 0.0f;
    for (int first_head = 0; first_head < a.heads; first_head += HEADS) {
        float dots[HEADS] = {};
        for (int column = 0; column < width; column += 8) {
            const Eight k = cached_eight(a.paging, key, column);
#pragma unroll
            for (int h = 0; h < HEADS; h++) {
                const Eight q =
                    load_eight(queries + min(first_head + h, a.heads - 1) * width + column);
#pragma unroll
                for (int i = 0; i < 8; i++) dots[h] = fmaf(q.values[i], k.values[i], dots[h]);
            }
        }
#pragma unroll
        for (int h = 0; h < HEADS; h++) {
            if (first_head + h < a.heads)
                score =
                    fmaf(a.weights[row * a.heads + first_head + h], fmaxf(dots[h], 0.0f), score);
        }
    }
    a.scores[size_t(blockIdx.y) * a.score_step + position] = score;
}

// Top-k by radix select. Four histogram passes over the scores find `least`, the key of the kth
// best, a byte at a time. Then the cache rows of the sinks and of the top k are listed in order of
// position; of scores equal to `least`, the earliest are taken. One block makes all these passes,
// which bounds its speed.
// Grid: [rows of the slab]. Shared memory: two counts for each thread.
KERNEL(select_best, SELECT_THREADS, SelectArguments) {
    static_assert(SELECT_THREADS == 256, "a thread for each value of a byte");
    const int row = a.first_row + blockIdx.x, end = a.paging.positions[row] + 1, self = threadIdx.x;
    int* out = selected(a.paging, row) + a.paging.sinks;
    for (int i = self; i < a.paging.sinks; i += SELECT_THREADS)
        out[i - a.paging.sinks] = a.first_sink + i;
    if (end <= a.paging.most_selected) {
        for (int p = self; p < end; p += SELECT_THREADS) out[p] = cache_index(a.paging, row, p);
        return;
    }
    const float* scores = a.scores + size_t(blockIdx.x) * a.score_step;
    int *counts = reinterpret_cast<int*>(shared_memory()), *ties = counts + SELECT_THREADS;
    uint32_t least = 0;
    int wanted_ties = a.paging.most_selected;
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[self] = 0;
        __syncthreads();
        for (int p = self; p < end; p += SELECT_THREADS) {
            const uint32_t rest = (sort_key(scores[p]) ^ least) >> shift;
            if (rest < 256) atomicAdd(&counts[rest], 1);
        }
        __syncthreads();
        uint32_t byte = 255;
        while (counts[byte] < wanted_ties) wanted_ties -= counts[byte--];
        least |= byte << shift;
        __syncthreads();
    }

    // Each thread counts the selected positions in its share of the context. A prefix sum of those
    // counts gives its offset in the output.
    const int share = divide_up(end, SELECT_THREADS), first = self * share,
              last = min(end, first + share);
    int above = 0, tied = 0;
    for (int p = first; p < last; p++)
        above += sort_key(scores[p]) > least, tied += sort_key(scores[p]) == least;
    counts[self] = above, ties[self] = tied;
    __syncthreads();
    above = tied = 0;
    for (int before = 0; before < self; before++) above += counts[before], tied += ties[before];
    out += above + min(tied, wanted_ties);
    for (int p = first; p < last; p++) {
        const uint32_t rank = sort_key(scores[p]);
        if (rank > least || (rank == least && tied++ < wanted_ties))
            *out++ = cache_index(a.paging, row, p);
    }
}
