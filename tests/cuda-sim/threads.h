// A kernel's threads, as fibers on the calling thread.
#pragma once

#include <cstddef>

namespace sim {

constexpr int WARP_SIZE = 32;

struct Dim3 {
    unsigned x, y, z;
};

struct Kernel {
    const char* name;
    unsigned max_threads;
    size_t argument_bytes;
    void (*entry)(const void* arguments);
    unsigned max_shared_bytes = 48 << 10;
};

// Runs blocks one after another. Within a block, each warp runs as far ahead as barriers let it.
// CUDA_SIM_ORDER=reverse turns the order of blocks, warps and lanes around.
void run_grid(const Kernel& kernel, Dim3 grid, unsigned threads, size_t shared_bytes,
              const void* arguments);

[[noreturn]] void fail(const char* problem);

// For the running thread.
extern Dim3 thread_index, block_index, block_size, grid_size;
char* shared_memory();
void block_barrier();
// Waits for the whole warp, then calls `operation` once, with what each lane brought.
using WarpOperation = void (*)(void* const* lanes);
void warp_operation(WarpOperation operation, void* own);
// The target is poisoned until the wait.
void start_copy(void* to, const void* from);
void finish_copies();

// Memory that ends at a guard page and starts out as NaN. `bytes` is rounded up to 16.
char* allocate_guarded(size_t bytes);
void free_guarded(char* memory, size_t bytes);

}  // namespace sim
