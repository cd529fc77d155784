// All inline PTX, and all that is particular to nvcc. The rest of the kernels is plain C++ over
// these functions and a few CUDA built-ins, which is what lets the tests run them on a CPU.
#ifndef XINGSERVE_PTX_CUH
#define XINGSERVE_PTX_CUH

#include <stdint.h>

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__

// Every kernel takes one struct, called `a`, and uses only dynamic shared memory. The launch bounds
// ask for one resident block, so that ptxas does not spill registers to fit more.
#define KERNEL(name, max_threads, Arguments)                     \
    extern "C" __global__ void __launch_bounds__(max_threads, 1) \
        name(const __grid_constant__ Arguments a)

// For a kernel that hides memory latency with many warps. At 72 registers a thread, 28 warps
// fit on a multiprocessor.
#define LEAN_KERNEL(name, max_threads, registers, Arguments) \
    extern "C" __global__ void __maxnreg__(registers) name(const __grid_constant__ Arguments a)

DEVICE char* shared_memory() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}

DEVICE uint32_t shared_address(const void* pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

DEVICE float half_to_float(uint16_t bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

DEVICE uint32_t pack_halves(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// On pairs of f16 values.
DEVICE uint32_t subtract_halves(uint32_t a, uint32_t b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// 2^x in one instruction. It is exactly 1 for 0, and 0 for minus infinity.
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Picks four of the eight bytes by the low four nibbles of `selectors`, which must be below 8.
// `__byte_perm` would spend an instruction on masking them.
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
    return low;
}

DEVICE uint32_t pack_bfloats(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// c[16][8] += a[16][K] * b[8][K]ᵀ, where K is 32 bytes. With g = lane / 4 and t = lane % 4, a lane
// has
//   a[0], a[1]: word t of rows g and g + 8;   a[2], a[3]: word t + 4 of the same rows
//   b0, b1: words t and t + 4 of row g
//   c[0], c[1]: columns 2t and 2t + 1 of row g;   c[2], c[3]: the same of row g + 8
#define MMA(shape_and_types, sum)                                                   \
    asm volatile("mma.sync.aligned." shape_and_types                                \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

DEVICE void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}

DEVICE void mma_s8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8m + r gives the address of
// row r of matrix m. With g and t as above, each lane gets word t of row g of every matrix, or of
// its transpose.
#define LDMATRIX(modifier)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])                       \
                 : "r"(shared_address(row))                                                     \
                 : "memory")

DEVICE void load_matrices(uint32_t (&out)[4], const void* row) { LDMATRIX(""); }
DEVICE void load_matrices_transposed(uint32_t (&out)[4], const void* row) { LDMATRIX(".trans"); }

// Asks for the line at this address to be brought into the L2 cache. It takes no register.
DEVICE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Starts copying 16 bytes from global to shared memory. Unless they `exist`, nothing is read, and
// zeroes are written.
DEVICE void copy_async(void* to, const void* from, bool exist = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(exist ? 16 : 0)
                 : "memory");
}

// Waits for this thread's copies. Other threads see them after the next barrier.
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#endif
