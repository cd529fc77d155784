// Small things that the threads of a warp or block do together. Every sum has one fixed order.
#pragma once

#include "arguments.cuh"
#include "ptx.cuh"

constexpr int WARP = 32;

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE int warps() { return blockDim.x / WARP; }
DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

template <class T> DEVICE T exchange(T x, int distance) { return __shfl_xor_sync(~0u, x, distance); }

// Over the lanes that differ only in the bits from `first` up to, but not including, `end`.
template <class T> DEVICE T sum_lanes(T x, int first = 1, int end = WARP) {
    for (int distance = first; distance < end; distance *= 2) x += exchange(x, distance);
    return x;
}

DEVICE float max_lanes(float x, int end) {
    for (int distance = 1; distance < end; distance *= 2) x = fmaxf(x, exchange(x, distance));
    return x;
}

// Gives the sum to every thread. Uses the first words of shared memory.
DEVICE float sum_block(float x) {
    float* sums = reinterpret_cast<float*>(shared_memory());
    x = sum_lanes(x);
    __syncthreads();
    if (lane() == 0) sums[warp()] = x;
    __syncthreads();
    float total = 0.0f;
    for (int w = 0; w < warps(); w++) total += sums[w];
    return total;
}

// True in the last of `blocks` to get here, which can then read the others' results with `__ldcg`.
// Leaves the counter at zero for the next launch. Uses the first word of shared memory.
DEVICE bool is_last_block(int* counter, int blocks) {
    int* is_last = reinterpret_cast<int*>(shared_memory());
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        *is_last = atomicAdd(counter, 1) == blocks - 1;
        if (*is_last) *counter = 0;
        __threadfence();
    }
    __syncthreads();
    const bool result = *is_last;
    __syncthreads();
    return result;
}

DEVICE float inverse_rms(const NormPart& part, const float* x) {
    float squares = 0.0f;
    for (int i = threadIdx.x; i < part.width; i += blockDim.x) squares = fmaf(x[i], x[i], squares);
    return 1.0f / sqrtf(sum_block(squares) / part.width + part.epsilon);
}

DEVICE void norm_row(const NormPart& part, size_t row) {
    const float* x = part.x + row * part.x_row_step;
    const float scale = inverse_rms(part, x);
    for (int i = threadIdx.x; i < part.width; i += blockDim.x) {
        part.out[row * part.out_row_step + i] = x[i] * (scale * part.weight[i]);
    }
}
