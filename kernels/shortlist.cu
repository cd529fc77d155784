// An approximate top-k of each row of logits, so that the host need not fetch the whole row.
//
// Each of 512 threads finds the maximum of its share of the vocabulary. The 129th largest of those
// 512 maxima becomes the threshold, `floor`. All logits above it, usually about 150, are listed in
// no order. One block reads the row up to twice, which bounds the speed.
//
// Grid: [rows]. Shared memory: a word for each thread, then the floor and the count.
#include "block.cuh"

KERNEL(shortlist, SHORTLIST_THREADS, ShortlistArguments) {
    float* bests = reinterpret_cast<float*>(shared_memory());
    float* floor = bests + SHORTLIST_THREADS;
    int* count = reinterpret_cast<int*>(floor + 1);
    const float* logits = a.logits + blockIdx.x * a.vocabulary;
    const int vocabulary = int(a.vocabulary), self = threadIdx.x;
    ShortlistRow& out = a.out[blockIdx.x];

    float best = -INFINITY;
#pragma unroll 16
    for (int token = self; token < vocabulary; token += SHORTLIST_THREADS)
        best = fmaxf(best, logits[token]);
    bests[self] = best;
    __syncthreads();
    int rank = 0;
    for (int other = 0; other < SHORTLIST_THREADS; other++)
        rank += bests[other] > best || (bests[other] == best && other < self);
    if (rank == SHORTLIST_RANK) *floor = best, *count = 0;
    __syncthreads();

    const float line = *floor;
#pragma unroll 16
    for (int token = best > line ? self : vocabulary; token < vocabulary;
         token += SHORTLIST_THREADS) {
        const float logit = __ldg(logits + token);
        const int at = logit > line ? atomicAdd(count, 1) : SHORTLIST_CAPACITY;
        if (at < SHORTLIST_CAPACITY) out.entries[at] = {token, logit};
    }
    __syncthreads();
    if (self == 0) out.count = *count, out.floor = line;
}
