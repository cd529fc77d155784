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

template <class T>
DEVICE T exchange(T x, int distance) {
    return __shfl_xor_sync(~0u, x, distance);
}

// Over the lanes that differ only in the bits from `first` up to, but not including, `end`.
template <class T>
DEVICE T sum_lanes(T x, int first = 1, int end = WARP) {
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

// Calls `use(i, load(i))` for this thread's share of `count`. A block alone on its row waits out
// each round trip to memory, so a batch of loads is started before the first is used.
template <int BATCH, class Load, class Use>
DEVICE void in_batches(int self, int threads, int count, Load load, Use use) {
    for (int first = self; first < count; first += BATCH * threads) {
        decltype(load(0)) values[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++) values[b] = load(min(first + b * threads, count - 1));
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            if (first + b * threads < count) use(first + b * threads, values[b]);
        }
    }
}

template <int N>
struct Quads {
    float4 at[N];
};

DEVICE float4 quad_at(const float* values, int i) {
    return reinterpret_cast<const float4*>(values)[i];
}

struct Eight {
    float values[8];
};

DEVICE Eight load_eight(const float* from) {
    const float4 a = reinterpret_cast<const float4*>(from)[0],
                 b = reinterpret_cast<const float4*>(from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE float4 input_quad(const NormPart& part, const float* x, int i) {
    float4 sum = quad_at(x, i);
    for (int p = 1; p < part.parts; p++) {
        const float4 q = quad_at(x + p * part.part_step, i);
        sum = {sum.x + q.x, sum.y + q.y, sum.z + q.z, sum.w + q.w};
    }
    return sum;
}

DEVICE float inverse_rms(const NormPart& part, const float* x) {
    float squares = 0.0f;
    in_batches<8>(
        threadIdx.x, ROW_THREADS, part.width / 4, [&](int i) { return input_quad(part, x, i); },
        [&](int, float4 q) {
            squares = fmaf(q.w, q.w, fmaf(q.z, q.z, fmaf(q.y, q.y, fmaf(q.x, q.x, squares))));
        });
    return 1.0f / sqrtf(sum_block(squares) / part.width + part.epsilon);
}

DEVICE void norm_row(const NormPart& part, size_t row) {
    const float* x = part.x + row * part.x_row_step;
    float4* out = reinterpret_cast<float4*>(part.out + row * part.out_row_step);
    const float scale = inverse_rms(part, x);
    const auto load = [&](int i) {
        return Quads<2>{{input_quad(part, x, i), quad_at(part.weight, i)}};
    };
    in_batches<8>(threadIdx.x, ROW_THREADS, part.width / 4, load, [&](int i, const Quads<2>& q) {
        const float4 v = q.at[0], w = q.at[1];
        out[i] = {v.x * (scale * w.x), v.y * (scale * w.y), v.z * (scale * w.z),
                  v.w * (scale * w.w)};
    });
}
