// Takes the place of kernels/ptx.cuh and of CUDA's built-ins, so that g++ can compile the kernels.
#pragma once
#define XINGSERVE_PTX_CUH

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "fragments.h"
#include "threads.h"

namespace sim {
bool register_kernel(Kernel kernel);
}

#define DEVICE static inline
#define METHOD inline
#define KERNEL(name, max_threads, Arguments)                                             \
    static void kernel_##name(const Arguments& a);                                       \
    static const bool has_##name =                                                       \
        sim::register_kernel({#name, max_threads, sizeof(Arguments), [](const void* a) { \
                                  kernel_##name(*static_cast<const Arguments*>(a));      \
                              }});                                                       \
    static void kernel_##name([[maybe_unused]] const Arguments& a)
#define LEAN_KERNEL(name, max_threads, registers, Arguments) KERNEL(name, max_threads, Arguments)

#define threadIdx sim::thread_index
#define blockIdx sim::block_index
#define blockDim sim::block_size
#define gridDim sim::grid_size
using sim::shared_memory;

struct alignas(8) float2 {
    float x, y;
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }
template <class T>
T __ldg(const T* pointer) {
    return *pointer;
}
template <class T>
T __ldcg(const T* pointer) {
    return *pointer;
}
inline int atomicAdd(int* counter, int n) { return (*counter += n) - n; }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline void __threadfence() {}
inline void __syncthreads() { sim::block_barrier(false); }
inline void __syncwarp() {
    sim::warp_operation([](void* const*) {}, nullptr);
}
inline int __syncthreads_count(bool vote) { return sim::block_barrier(vote); }
inline void copy_async(void* to, const void* from, bool exist = true) {
    alignas(16) static const char zeroes[16] = {};
    sim::start_copy(to, exist ? from : zeroes);
}
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }
inline void wait_for_copies() { sim::finish_copies(); }

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline int __float2int_rn(float x) { return std::isnan(x) ? 0 : int(std::nearbyint(x)); }
inline float half_to_float(uint16_t bits) { return _cvtsh_ss(bits); }
inline uint32_t pack_halves(float low, float high) {
    return _cvtss_sh(low, 0) | uint32_t(_cvtss_sh(high, 0)) << 16;
}

template <class F>
uint32_t on_halves(uint32_t a, uint32_t b, F f) {
    return pack_halves(f(half_to_float(a), half_to_float(b)),
                       f(half_to_float(a >> 16), half_to_float(b >> 16)));
}
inline uint32_t subtract_halves(uint32_t a, uint32_t b) { return on_halves(a, b, std::minus()); }
inline uint32_t multiply_halves(uint32_t a, uint32_t b) {
    return on_halves(a, b, std::multiplies());
}
inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
inline float __fdividef(float a, float b) { return a / b; }

inline uint32_t pack_bfloats(float low, float high) {
    const auto round = [](float x) -> uint32_t {
        const uint32_t bits = __builtin_bit_cast(uint32_t, x);
        return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

inline void sincospif(float x, float* sine, float* cosine) {
    *sine = float(std::sin(M_PI * x)), *cosine = float(std::cos(M_PI * x));
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    if (selectors & 0x8888) sim::fail("a byte selector of 8 or more");
    const uint64_t bytes = low | uint64_t(high) << 32;
    uint32_t out = 0;
    for (int i = 0; i < 4; i++) out |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return out;
}

template <class T>
T __shfl_sync(unsigned mask, T x, int source) {
    struct Lane {
        T own;
        int source;
        T result;
    } self = {x, source & 31, {}};
    if (mask != ~0u) sim::fail("a shuffle over part of a warp");
    sim::warp_operation(
        [](void* const* all) {
            const auto lanes = reinterpret_cast<Lane* const*>(all);
            for (int i = 0; i < 32; i++) lanes[i]->result = lanes[lanes[i]->source]->own;
        },
        &self);
    return self.result;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int distance) {
    return __shfl_sync(mask, x, threadIdx.x ^ distance);
}

inline bool __any_sync(unsigned, bool vote) {
    sim::warp_operation(
        [](void* const* all) {
            const auto votes = reinterpret_cast<bool* const*>(all);
            const bool any = std::any_of(votes, votes + 32, [](bool* vote) { return *vote; });
            for (int i = 0; i < 32; i++) *votes[i] = any;
        },
        &vote);
    return vote;
}

template <class Sum, class Element, Sum (*widen)(Element)>
void mma(Sum (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    struct Lane {
        Sum* c;
        const uint32_t* a;
        uint32_t b[2];
    } self = {c, a, {b0, b1}};
    sim::warp_operation(
        [](void* const* all) __attribute__((no_sanitize("undefined"))) {
            constexpr int PER_WORD = 4 / sizeof(Element), K = 8 * PER_WORD;
            const auto lanes = reinterpret_cast<Lane* const*>(all);
            Element left[16][K], right[8][K];
            for (int l = 0; l < 32; l++) {
                for (int i = 0; i < 4; i++)
                    memcpy(&left[fragment::a(l, i).row][fragment::a(l, i).word * PER_WORD],
                           &lanes[l]->a[i], 4);
                for (int i = 0; i < 2; i++)
                    memcpy(&right[fragment::b(l, i).row][fragment::b(l, i).word * PER_WORD],
                           &lanes[l]->b[i], 4);
            }
            Sum columns[K][8], sums[16][8] = {};
            for (int n = 0; n < 8; n++)
                for (int k = 0; k < K; k++) columns[k][n] = widen(right[n][k]);
            for (int k = 0; k < K; k++) {
                for (int m = 0; m < 16; m++) {
                    const Sum factor = widen(left[m][k]);
                    for (int n = 0; n < 8; n++) sums[m][n] += factor * columns[k][n];
                }
            }
            for (int l = 0; l < 32; l++)
                for (int i = 0; i < 4; i++)
                    lanes[l]->c[i] += sums[fragment::c(l, i).row][fragment::c(l, i).word];
        },
        &self);
}

inline float bfloat_to_float(uint16_t bits) { return __uint_as_float(uint32_t(bits) << 16); }
inline int byte_to_int(int8_t byte) { return byte; }
constexpr auto mma_bf16 = mma<float, uint16_t, bfloat_to_float>;
constexpr auto mma_f16 = mma<float, uint16_t, half_to_float>;
constexpr auto mma_s8 = mma<int, int8_t, byte_to_int>;

template <bool TRANSPOSED>
void ldmatrix(uint32_t (&out)[4], const void* row) {
    struct Lane {
        uint32_t* out;
        const uint16_t* row;
    } self = {out, static_cast<const uint16_t*>(row)};
    if (uintptr_t(row) % 16) sim::fail("a misaligned ldmatrix row");
    sim::warp_operation(
        [](void* const* all) __attribute__((no_sanitize("undefined"))) {
            const auto lanes = reinterpret_cast<Lane* const*>(all);
            for (int l = 0; l < 32; l++) {
                for (int i = 0; i < 4; i++) {
                    const auto low = fragment::loaded(TRANSPOSED, l, i, 0),
                               high = fragment::loaded(TRANSPOSED, l, i, 1);
                    lanes[l]->out[i] = lanes[low.row]->row[low.word] |
                                       uint32_t(lanes[high.row]->row[high.word]) << 16;
                }
            }
        },
        &self);
}

constexpr auto load_matrices = ldmatrix<false>;
constexpr auto load_matrices_transposed = ldmatrix<true>;
