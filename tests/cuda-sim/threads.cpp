#include "threads.h"

#include <signal.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

// Switches fibers: saves the six callee-saved registers and swaps stacks. `swapcontext` would be
// slower, since it also makes a system call.
extern "C" void sim_switch(void** save, void* load);
asm(R"(
    .text
    .hidden sim_switch
    .globl sim_switch
sim_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace sim {

Dim3 thread_index, block_index, block_size, grid_size;

namespace {

constexpr size_t PAGE = 4096, GUARD = 16 * PAGE, STACK_BYTES = 64 << 10, COPY_BYTES = 16;

size_t round_up(size_t n, size_t multiple) { return (n + multiple - 1) / multiple * multiple; }

enum class State { ready, in_warp_operation, at_barrier, done };

struct Thread {
    char* stack_top = nullptr;
    void* stack_pointer;
    State state;
    WarpOperation operation;
    std::vector<std::pair<void*, const void*>> copies;
};

const Kernel* running;
const void* running_arguments;
Thread threads[1024];
void* brought[1024];
void* scheduler_stack;
char* shared;
size_t shared_size;
// At the barrier that threads are reaching, and at the one that they are leaving.
int votes, last_votes;

void pause(State state) {
    Thread& self = threads[thread_index.x];
    self.state = state;
    sim_switch(&self.stack_pointer, scheduler_stack);
}

void thread_main() {
    running->entry(running_arguments);
    if (!threads[thread_index.x].copies.empty())
        fail("a thread ended without waiting for its copies");
    pause(State::done);
}

void reset(unsigned index) {
    Thread& thread = threads[index];
    if (!thread.stack_top) thread.stack_top = allocate_guarded(STACK_BYTES) + STACK_BYTES;
    // The stacks' tops are staggered, or they would all compete for the same few sets of the CPU's
    // cache.
    void** top = reinterpret_cast<void**>(thread.stack_top - index % 32 * 192);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(thread_main);
    thread.stack_pointer = top - 8;
    thread.state = State::ready;
}

// Which block, warp or lane runs `i`th: number `i`, unless CUDA_SIM_ORDER=reverse.
size_t ordered(size_t i, size_t count) {
    static const char* order = getenv("CUDA_SIM_ORDER");
    static const bool reverse = order && !strcmp(order, "reverse");
    return reverse ? count - 1 - i : i;
}

// Runs the warp that starts at thread `first`, until each lane is at a block barrier or has ended.
void run_warp(unsigned first) {
    Thread* lanes = threads + first;
    for (;;) {
        int waiting = 0;
        for (int i = 0; i < WARP_SIZE; i++) {
            thread_index.x = first + ordered(i, WARP_SIZE);
            Thread& thread = threads[thread_index.x];
            if (thread.state != State::done) sim_switch(&scheduler_stack, thread.stack_pointer);
            waiting += thread.state == State::in_warp_operation;
        }
        if (waiting == 0) return;
        for (int i = 0; i < WARP_SIZE; i++) {
            if (waiting < WARP_SIZE || lanes[i].operation != lanes[0].operation)
                fail("a warp diverged at a warp-wide operation");
        }
        lanes[0].operation(brought + first);
    }
}

void run_block() {
    const unsigned count = block_size.x, warps = count / WARP_SIZE;
    memset(shared, 0xff, shared_size);
    for (unsigned i = 0; i < count; i++) reset(i);
    for (unsigned done = 0; done < count;) {
        for (unsigned w = 0; w < warps; w++) run_warp(ordered(w, warps) * WARP_SIZE);
        last_votes = std::exchange(votes, 0);
        for (unsigned i = 0; i < count; i++) done += threads[i].state == State::done;
        if (done != 0 && done != count) fail("some threads ended while others wait at a barrier");
    }
}

}  // namespace

void fail(const char* problem) {
    fprintf(stderr, "cuda-sim: %s, in %s, block (%u, %u, %u), thread %u\n", problem,
            running ? running->name : "the host", block_index.x, block_index.y, block_index.z,
            thread_index.x);
    abort();
}

void run_grid(const Kernel& kernel, Dim3 grid, unsigned count, size_t shared_bytes,
              const void* arguments) {
    [[maybe_unused]] static const auto previous =
        signal(SIGSEGV, [](int) { fail("an access out of bounds"); });
    running = &kernel, running_arguments = arguments;
    grid_size = grid, block_size = {count, 1, 1};
    shared = allocate_guarded(shared_size = shared_bytes);
    const size_t blocks = size_t(grid.x) * grid.y * grid.z;
    for (size_t i = 0; i < blocks; i++) {
        const size_t block = ordered(i, blocks);
        block_index = {unsigned(block % grid.x), unsigned(block / grid.x % grid.y),
                       unsigned(block / grid.x / grid.y)};
        run_block();
    }
    free_guarded(shared, shared_size);
    running = nullptr;
}

char* shared_memory() { return shared; }

int block_barrier(bool vote) {
    votes += vote;
    pause(State::at_barrier);
    return last_votes;
}

void warp_operation(WarpOperation operation, void* own) {
    threads[thread_index.x].operation = operation;
    brought[thread_index.x] = own;
    pause(State::in_warp_operation);
}

void start_copy(void* to, const void* from) {
    if ((uintptr_t(to) | uintptr_t(from)) % COPY_BYTES) fail("a misaligned asynchronous copy");
    memset(to, 0xff, COPY_BYTES);
    threads[thread_index.x].copies.emplace_back(to, from);
}

void finish_copies() {
    for (auto [to, from] : threads[thread_index.x].copies) memcpy(to, from, COPY_BYTES);
    threads[thread_index.x].copies.clear();
}

char* allocate_guarded(size_t bytes, bool is_poisoned) {
    const size_t usable = round_up(bytes, PAGE);
    void* mapping = mmap(nullptr, usable + 2 * GUARD, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    char* start = static_cast<char*>(mapping) + GUARD;
    if (mapping == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE))
        fail("the host is out of memory");
    if (is_poisoned) memset(start, 0xff, usable);
    return start + usable - round_up(bytes, 16);
}

void free_guarded(char* memory, size_t bytes) {
    const size_t usable = round_up(bytes, PAGE);
    munmap(memory + round_up(bytes, 16) - usable - GUARD, usable + 2 * GUARD);
}

}  // namespace sim
