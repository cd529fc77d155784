// Reductions, batched loads and RMSNorm, which the threads of a warp or block do together.
//
// In all kernels, a row is a token of the step, and a cache row is one position's entry in the KV
// cache. Every floating-point sum has one fixed order, and atomics only count, so results are the
// same from run to run. Where a comment names a kernel's bottleneck, that comes from reasoning, not
// from profiling.
#pragma once

#include "arguments.cuh"
#include "ptx.cuh"

constexpr int WARP = 32;

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE int warps() { return blockDim.x / WARP; }
DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// An unsigned integer that sorts as `x` does.
DEVICE uint32_t sort_key(float x) {
    const uint32_t bits = __float_as_uint(x);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

template <class T>
DEVICE T exchange(T x, int distance) {
    return __shfl_xor_sync(~0u, x, distance);
}

// The PTX guide's names for a lane's place in an MMA fragment: its row g, and its word t.
DEVICE int lane_g() { return lane() / 4; }
DEVICE int lane_t() { return lane() % 4; }

// A butterfly sum, with XOR shuffles at distances `first`, 2 * `first`, ... below `end`. So (1, 4)
// sums each four neighbours, and (4, 16) sums lanes i, i + 4, i + 8 and i + 12.
template <class T>
DEVICE T sum_lanes(T x, int first = 1, int end = WARP) {
    for (int distance = first; distance < end; distance *= 2) x += exchange(x, distance);
    return x;
}

// The maximum over each run of `end` neighbouring lanes.
DEVICE float max_lanes(float x, int end) {
    for (int distance = 1; distance < end; distance *= 2) x = fmaxf(x, exchange(x, distance));
    return x;
}

// The largest magnitude among `values` over each run of `end` lanes. Magnitudes sort like their
// bits, and unlike `fmaxf`, comparing bits keeps a NaN, which must reach the check of the logits.
template <int N>
DEVICE float largest_magnitude(const float (&values)[N], int end) {
    int bits = 0;
#pragma unroll
    for (int i = 0; i < N; i++) bits = max(bits, int(__float_as_uint(values[i]) & 0x7fffffff));
    for (int distance = 1; distance < end; distance *= 2)
        bits = max(bits, exchange(bits, distance));
    return __uint_as_float(bits);
}

// Sums over the block, and returns the total to every thread. Uses a word of shared memory for each
// warp.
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

// Has one thread put `make()` at the start of shared memory. The compiler must then read it again
// after each barrier, so neither it nor what is derived from it takes registers from an inner loop.
template <class Make>
DEVICE const auto& keep_in_header(Make make) {
    static_assert(sizeof(make()) <= HEADER_BYTES);
    auto* kept = reinterpret_cast<decltype(make())*>(shared_memory());
    if (threadIdx.x == 0) *kept = make();
    __syncthreads();
    return *kept;
}

DEVICE char* after_header() { return shared_memory() + HEADER_BYTES; }

// True in the last of `blocks` blocks to get here. That block can read the others' results with
// `__ldcg`, and so finish a reduction without a second launch. Resets the counter to zero.
DEVICE bool is_last_block(int* counter, int blocks) {
    bool is_last = false;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicAdd(counter, 1) == blocks - 1;
        if (is_last) *counter = 0;
        __threadfence();
    }
    return __syncthreads_count(is_last);
}

// Calls `use(i, load(i))` for i = self, self + threads, ... below `count`. It issues `BATCH` loads
// before it uses the first, because a kernel with one block for each row has too few warps to hide
// memory latency.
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
struct Float4s {
    float4 at[N];
};

DEVICE float4 add(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEVICE float4 float4_at(const float* values, int i) {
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

DEVICE void store_eight(float* to, const Eight& x) {
    const float* v = x.values;
    reinterpret_cast<float4*>(to)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(to)[1] = {v[4], v[5], v[6], v[7]};
}

// The `i`th four values of a norm's input, summed over its parts.
DEVICE float4 input_float4(const NormPart& part, const float* x, int i) {
    float4 sum = float4_at(x, i);
    for (int p = 1; p < part.parts; p++) sum = add(sum, float4_at(x + p * part.part_step, i));
    return sum;
}

DEVICE float inverse_rms(const NormPart& part, const float* x) {
    float squares = 0.0f;
    in_batches<8>(
        threadIdx.x, ROW_THREADS, part.width / 4, [&](int i) { return input_float4(part, x, i); },
        [&](int, float4 q) {
            squares = fmaf(q.w, q.w, fmaf(q.z, q.z, fmaf(q.y, q.y, fmaf(q.x, q.x, squares))));
        });
    return 1.0f / sqrtf(sum_block(squares) / part.width + part.epsilon);
}

// RMSNorm of one row, by a block of ROW_THREADS.
DEVICE void norm_row(const NormPart& part, size_t row) {
    const float* x = part.x + row * part.x_row_step;
    float4* out = reinterpret_cast<float4*>(part.out + row * part.out_row_step);
    const float scale = inverse_rms(part, x);
    const auto load = [&](int i) {
        return Float4s<2>{{input_float4(part, x, i), float4_at(part.weight, i)}};
    };
    in_batches<8>(threadIdx.x, ROW_THREADS, part.width / 4, load, [&](int i, const Float4s<2>& q) {
        const float4 v = q.at[0], w = q.at[1];
        out[i] = {v.x * (scale * w.x), v.y * (scale * w.y), v.z * (scale * w.z),
                  v.w * (scale * w.w)};
    });
}
