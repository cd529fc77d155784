// A stand-in for libcuda: the calls that the back end makes, for one simulated GPU. A launch runs
// on the CPU before the call returns, but a download arrives only when the host waits. These
// variables configure it:
//
//   CUDA_SIM_MEMORY_MB   the GPU's memory (4096)
//   CUDA_SIM_CAPABILITY  its compute capability, times ten (80); 0 for no GPU
//   CUDA_SIM_DRIVER      the driver's version of CUDA, as 1000 * major + 10 * minor (13000)
//   CUDA_SIM_NO_GRAPHS   if 1, there is no memory for CUDA graphs
//   CUDA_SIM_FAIL_AFTER  the number of launches after which the GPU fails
//   CUDA_SIM_HANG_AFTER  the number of launches after which it stops answering
//   CUDA_SIM_RECORD      a file for a record of the calls; see record.h
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "record.h"
#include "threads.h"

namespace {

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CAPTURE_UNSUPPORTED = 900,
};

// The most shared memory that consumer GPUs allow a block.
constexpr unsigned MAX_SHARED_BYTES = 99 << 10;

constexpr size_t MAX_RECORDED_UPLOAD_BYTES = 1 << 20;

struct Launch {
    const sim::Kernel* kernel;
    sim::Dim3 grid;
    unsigned threads, shared_bytes;
    std::vector<char> arguments;
};

// A copy between the GPU and pinned host memory, with the bytes that it moves.
struct Copy {
    char* host;
    std::string bytes;
    bool is_download;
};

using Graph = std::vector<Launch>;
using Event = std::chrono::steady_clock::time_point;

std::map<std::string, sim::Kernel>& kernels() {
    static std::map<std::string, sim::Kernel> all;
    return all;
}

std::mutex mutex;
using Allocations = std::map<char*, size_t>;
// These are never destroyed, since other threads may still call the driver while the process exits.
Allocations &allocations = *new Allocations, &pinned = *new Allocations;
// For each stream, its copies since the host last waited for it.
auto& copies = *new std::map<void*, std::vector<Copy>>;
size_t allocated, launches;
thread_local void* context;
thread_local Graph* capture;

size_t setting(const char* name, size_t otherwise) {
    const char* value = getenv(name);
    return value ? strtoull(value, nullptr, 10) : otherwise;
}

size_t capacity() { return setting("CUDA_SIM_MEMORY_MB", 4096) << 20; }
int capability() { return setting("CUDA_SIM_CAPABILITY", 80); }

// Runs `call` under the lock, if there is a context, no graph is being captured, and the GPU has
// not failed.
template <class F>
Result guarded(F call) {
    std::lock_guard lock(mutex);
    if (!context) return INVALID_CONTEXT;
    if (capture) return CAPTURE_UNSUPPORTED;
    return launches > setting("CUDA_SIM_FAIL_AFTER", SIZE_MAX) ? ILLEGAL_ADDRESS : call();
}

Result run(const Launch& launch) {
    launches++;
    if (record::launch(*launch.kernel, launch.grid, launch.threads, launch.shared_bytes,
                       launch.arguments.data()))
        sim::run_grid(*launch.kernel, launch.grid, launch.threads, launch.shared_bytes,
                      launch.arguments.data());
    return SUCCESS;
}

bool contains(const Allocations& all, char* start, size_t bytes) {
    const auto after = all.upper_bound(start);
    return after != all.begin() &&
           start + bytes <= std::prev(after)->first + std::prev(after)->second;
}

// Runs `access` if the range lies inside one allocation.
template <class F>
Result on_device(char* start, size_t bytes, F access) {
    return guarded(
        [&] { return contains(allocations, start, bytes) ? (access(), SUCCESS) : INVALID_VALUE; });
}

// The driver does not say when a copy with other memory ends, or whether it blocks.
void defer(void* stream, char* host, const char* device, size_t bytes, bool is_download) {
    if (!contains(pinned, host, bytes)) sim::fail("an asynchronous copy without pinned memory");
    copies[stream].push_back({host, {device, bytes}, is_download});
}

void complete_copies(void* stream) {
    for (const Copy& copy : std::exchange(copies[stream], {})) {
        if (copy.is_download) {
            memcpy(copy.host, copy.bytes.data(), copy.bytes.size());
        } else if (memcmp(copy.host, copy.bytes.data(), copy.bytes.size())) {
            sim::fail("the source of an upload was changed before the host had waited for it");
        }
    }
}

}  // namespace

namespace sim {
bool register_kernel(Kernel kernel) { return kernels().emplace(kernel.name, kernel).second; }
}  // namespace sim

#define API extern "C" __attribute__((visibility("default"))) Result

API cuInit(unsigned) { return capability() ? SUCCESS : NO_DEVICE; }
API cuDriverGetVersion(int* version) {
    return *version = setting("CUDA_SIM_DRIVER", 13000), SUCCESS;
}
API cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
API cuDeviceGet(int* device, int ordinal) {
    return *device = 0, ordinal == 0 ? SUCCESS : INVALID_DEVICE;
}
API cuDeviceGetName(char* name, int size, int) {
    return strncpy(name, "stand-in (not a GPU)", size), SUCCESS;
}

API cuDeviceGetAttribute(int* value, int attribute, int) {
    enum { MEMORY_CLOCK_KHZ = 36, BUS_BITS = 37, MAJOR = 75, MINOR = 76 };
    const std::map<int, int> values = {{MEMORY_CLOCK_KHZ, 1000000},
                                       {BUS_BITS, 64},
                                       {MAJOR, capability() / 10},
                                       {MINOR, capability() % 10}};
    return values.count(attribute) ? (*value = values.at(attribute), SUCCESS) : INVALID_VALUE;
}

API cuGetErrorString(Result error, const char** text) {
    *text = error == OUT_OF_MEMORY     ? "out of memory"
            : error == NO_DEVICE       ? "no CUDA-capable device is detected"
            : error == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                       : "the stand-in refused a call";
    return SUCCESS;
}

API cuDevicePrimaryCtxRetain(void** out, int) { return *out = &mutex, SUCCESS; }
API cuCtxSetCurrent(void* current) { return context = current, SUCCESS; }

API cuModuleLoadData(void** module, const void*) {
    return guarded([&] { return *module = &kernels(), SUCCESS; });
}

API cuModuleGetFunction(sim::Kernel** function, void*, const char* name) {
    return guarded([&] {
        return kernels().count(name) ? (*function = &kernels().at(name), SUCCESS) : NOT_FOUND;
    });
}

API cuFuncSetAttribute(sim::Kernel* function, int attribute, unsigned value) {
    enum { MAX_DYNAMIC_SHARED_BYTES = 8 };
    if (attribute != MAX_DYNAMIC_SHARED_BYTES || value > MAX_SHARED_BYTES) return INVALID_VALUE;
    return guarded([&] { return function->max_shared_bytes = value, SUCCESS; });
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
    return guarded([&] { return *free = capacity() - allocated, *total = capacity(), SUCCESS; });
}

API cuMemAlloc_v2(char** out, size_t bytes) {
    return guarded([&] {
        if (bytes == 0) return INVALID_VALUE;
        if (bytes > capacity() - allocated) return OUT_OF_MEMORY;
        record::event("allocate", bytes);
        allocated += allocations[*out = sim::allocate_guarded(bytes, !record::is_on())] = bytes;
        return SUCCESS;
    });
}

API cuMemFree_v2(char* memory) {
    return guarded([&] {
        const auto found = allocations.extract(memory);
        if (!found) return INVALID_VALUE;
        allocated -= found.mapped();
        return sim::free_guarded(memory, found.mapped()), SUCCESS;
    });
}

API cuMemHostAlloc(char** out, size_t bytes, unsigned) {
    return guarded(
        [&] { return pinned[*out = sim::allocate_guarded(bytes, false)] = bytes, SUCCESS; });
}
API cuMemFreeHost(char* memory) {
    return guarded(
        [&] { return sim::free_guarded(memory, pinned.extract(memory).mapped()), SUCCESS; });
}

API cuMemsetD8Async(char* to, unsigned char byte, size_t bytes, void*) {
    return on_device(to, bytes, [&] { memset(to, byte, bytes); });
}
API cuMemcpyHtoDAsync_v2(char* to, char* from, size_t bytes, void* stream) {
    return on_device(to, bytes, [&] {
        // A record needs the positions and the like, but no weights.
        if (record::is_on() && bytes > MAX_RECORDED_UPLOAD_BYTES) return;
        memcpy(to, from, bytes);
        defer(stream, from, to, bytes, false);
    });
}
API cuMemcpyDtoHAsync_v2(char* to, char* from, size_t bytes, void* stream) {
    return on_device(from, bytes, [&] {
        record::event("download", bytes);
        defer(stream, to, from, bytes, true);
    });
}

API cuStreamCreate(char** stream, unsigned) {
    return guarded([&] { return *stream = new char, SUCCESS; });
}
API cuStreamDestroy_v2(char* stream) { return delete stream, SUCCESS; }
API cuStreamQuery(void* stream) {
    return guarded([&] {
        if (launches > setting("CUDA_SIM_HANG_AFTER", SIZE_MAX)) return NOT_READY;
        record::event("wait");
        return complete_copies(stream), SUCCESS;
    });
}

API cuLaunchKernel(const sim::Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void*,
                   char** arguments, void**) {
    const bool grid_fits = x > 0 && y > 0 && z > 0 && y < 65536 && z < 65536;
    const bool block_fits = threads > 0 && threads <= kernel->max_threads &&
                            threads % sim::WARP_SIZE == 0 && threads_y * threads_z == 1;
    if (!grid_fits || !block_fits || shared_bytes > kernel->max_shared_bytes) return INVALID_VALUE;
    const Launch launch = {kernel,
                           {x, y, z},
                           threads,
                           shared_bytes,
                           {arguments[0], arguments[0] + kernel->argument_bytes}};
    if (capture) return capture->push_back(launch), SUCCESS;
    return guarded([&] { return run(launch); });
}

API cuStreamBeginCapture_v2(void*, int) {
    return guarded([] { return capture = new Graph, SUCCESS; });
}
API cuStreamEndCapture(void*, Graph** graph) {
    return *graph = capture, capture = nullptr, *graph ? SUCCESS : INVALID_VALUE;
}
API cuGraphInstantiateWithFlags(Graph** executable, const Graph* graph, unsigned long long) {
    if (setting("CUDA_SIM_NO_GRAPHS", 0)) return OUT_OF_MEMORY;
    return *executable = new Graph(*graph), SUCCESS;
}
API cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
API cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

API cuGraphLaunch(const Graph* graph, void*) {
    return guarded([&] {
        for (const Launch& launch : *graph) run(launch);
        return SUCCESS;
    });
}

API cuEventCreate(Event** event, unsigned) { return *event = new Event, SUCCESS; }
API cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }
API cuEventRecord(Event* event, void*) {
    return guarded([&] { return *event = Event::clock::now(), SUCCESS; });
}

API cuEventElapsedTime(float* milliseconds, const Event* start, const Event* end) {
    return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), SUCCESS;
}

API cuEventSynchronize(Event*) { return record::event("profile"), SUCCESS; }
