// Runs a kernel's grid on the CPU. Each CUDA thread is a fiber of the calling thread, and yields at
// barriers and at warp-wide operations.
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
};

// Runs blocks one after another. Within a block, each warp runs as far ahead as barriers let it,
// which exposes a missing barrier. CUDA_SIM_ORDER=reverse reverses the order of blocks, warps and
// lanes.
void run_grid(const Kernel& kernel, Dim3 grid, unsigned threads, size_t shared_bytes,
              const void* arguments);

[[noreturn]] void fail(const char* problem);

// CUDA's built-in variables, for the running fiber.
extern Dim3 thread_index, block_index, block_size, grid_size;
char* shared_memory();
// Returns how many threads have brought a true `vote`.
int block_barrier(bool vote);
// A shuffle, MMA or the like. `warp_operation` waits for the whole warp, then calls `operation`
// once, with each lane's `own` pointer.
using WarpOperation = void (*)(void* const* lanes);
void warp_operation(WarpOperation operation, void* own);
// cp.async. The target reads as NaN until `finish_copies`, which exposes a missing wait.
void start_copy(void* to, const void* from);
void finish_copies();

// Memory that ends at a guard page. `bytes` is rounded up to 16. If `is_poisoned`, it starts out as
// NaN; otherwise it takes no memory until it is written.
char* allocate_guarded(size_t bytes, bool is_poisoned = true);
void free_guarded(char* memory, size_t bytes);

}  // namespace sim
