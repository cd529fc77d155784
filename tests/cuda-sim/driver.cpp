// A stand-in for libcuda: the calls that the back end makes, for simulated GPUs. A launch runs on
// the CPU before the call returns, but a download arrives only when the host waits. streams.h says
// which mistakes end the process. These variables configure it:
//
//   CUDA_SIM_DEVICES     the number of GPUs (1)
//   CUDA_SIM_MEMORY_MB   each GPU's memory (4096); a list such as 600,900 gives each its own
//   CUDA_SIM_CAPABILITY  each GPU's compute capability, times ten (80); 0 for no GPU at all
//   CUDA_SIM_PINNED_MB   the most host memory that can be registered (no limit)
//   CUDA_SIM_DRIVER      the driver's version of CUDA, as 1000 * major + 10 * minor (13000)
//   CUDA_SIM_NO_GRAPHS   if 1, there is no memory for CUDA graphs
//   CUDA_SIM_FAIL_AFTER  for each GPU, the number of launches after which it fails
//   CUDA_SIM_HANG_AFTER  the number of launches after which it stops answering
//   CUDA_SIM_RECORD      a file for a record of the calls; see record.h
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "record.h"
#include "streams.h"
#include "threads.h"

namespace {

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CAPTURE_UNSUPPORTED = 900,
};

// The most shared memory that consumer GPUs allow a block.
constexpr unsigned MAX_SHARED_BYTES = 99 << 10;

constexpr size_t MAX_RECORDED_UPLOAD_BYTES = 1 << 20;

using sim::Event, sim::Stream;

// A kernel, as loaded on one GPU.
struct Function {
    const sim::Kernel* kernel;
    int device;
    unsigned max_shared_bytes = 48 << 10;
};

struct Launch {
    const Function* function;
    sim::Dim3 grid;
    unsigned threads, shared_bytes;
    std::vector<uint64_t> arguments;
};

using Graph = std::vector<Launch>;

// A GPU, which also serves as its context and its module.
struct Device {
    int number;
    size_t allocated = 0;
    int retained = 0;
    std::map<std::string, Function> functions = {};
};

std::map<std::string, sim::Kernel>& kernels() {
    static std::map<std::string, sim::Kernel> all;
    return all;
}

std::mutex mutex;
// These are never destroyed, since other threads may still call the driver while the process exits.
auto& devices = *new std::map<int, Device>;
auto& allocations = *new std::map<char*, sim::Allocation>;
auto& pinned = *new std::map<char*, sim::Allocation>;
size_t launches, registered_bytes;
thread_local Device* context;
thread_local Graph* capture;

// Entry `index` of a list with commas, or its last if it is shorter.
size_t setting(const char* name, size_t otherwise, int index = 0) {
    const char* value = getenv(name);
    for (; value && index > 0 && strchr(value, ','); index--) value = strchr(value, ',') + 1;
    return value ? strtoull(value, nullptr, 10) : otherwise;
}

size_t capacity() { return setting("CUDA_SIM_MEMORY_MB", 4096, context->number) << 20; }
int capability(int device) { return setting("CUDA_SIM_CAPABILITY", 80, device); }
int device_count() { return setting("CUDA_SIM_DEVICES", 1); }

// Runs `call` under the lock, if there is a context, no graph is being captured, and the GPU has
// not failed.
template <class F>
Result guarded(F call) {
    std::lock_guard lock(mutex);
    if (!context || !context->retained) return INVALID_CONTEXT;
    if (capture) return CAPTURE_UNSUPPORTED;
    return launches > setting("CUDA_SIM_FAIL_AFTER", SIZE_MAX, context->number) ? ILLEGAL_ADDRESS
                                                                                : call();
}

// Like `guarded`, for a new command on a stream of the current GPU.
template <class F>
Result on_stream(Stream* stream, F call) {
    return guarded([&] {
        return stream->device == context->number ? (stream->commands++, call()) : INVALID_HANDLE;
    });
}

// The allocation that holds the whole range, if there is one.
sim::Allocation* find(std::map<char*, sim::Allocation>& all, char* start, size_t bytes) {
    auto found = all.upper_bound(start);
    if (found-- == all.begin()) return nullptr;
    return size_t(start - found->first) + bytes <= found->second.bytes ? &found->second : nullptr;
}

Result run(const Launch& launch, Stream* stream) {
    if (launch.function->device != stream->device) return INVALID_HANDLE;
    // Any argument that points into an allocation counts as a use of it.
    for (const uint64_t word : launch.arguments) {
        if (auto* found = find(allocations, reinterpret_cast<char*>(word), 1)) stream->use(*found);
    }
    launches++;
    const sim::Kernel& kernel = *launch.function->kernel;
    const void* arguments = launch.arguments.data();
    if (record::launch(kernel, launch.grid, launch.threads, launch.shared_bytes, arguments))
        sim::run_grid(kernel, launch.grid, launch.threads, launch.shared_bytes, arguments);
    return SUCCESS;
}

// Runs `access` if the range lies inside one allocation.
template <class F>
Result on_device(Stream* stream, char* start, size_t bytes, F access) {
    return on_stream(stream, [&] {
        sim::Allocation* found = find(allocations, start, bytes);
        return found ? (stream->use(*found), access(), SUCCESS) : INVALID_VALUE;
    });
}

// The driver does not say when a copy with other memory ends, or whether it blocks.
void use_pinned(Stream* stream, char* host, size_t bytes) {
    sim::Allocation* found = find(pinned, host, bytes);
    if (!found) sim::fail("an asynchronous copy without pinned memory");
    stream->use(*found);
}

size_t unpin(char* memory) {
    const auto found = pinned.extract(memory);
    if (!found) sim::fail("memory that is not pinned was unpinned");
    return found.mapped().check_is_idle(), found.mapped().bytes;
}

}  // namespace

namespace sim {
bool register_kernel(Kernel kernel) { return kernels().emplace(kernel.name, kernel).second; }
}  // namespace sim

#define API extern "C" __attribute__((visibility("default"))) Result

API cuInit(unsigned) { return capability(0) ? SUCCESS : NO_DEVICE; }
API cuDriverGetVersion(int* version) {
    return *version = setting("CUDA_SIM_DRIVER", 13000), SUCCESS;
}
API cuDeviceGetCount(int* count) { return *count = device_count(), SUCCESS; }
API cuDeviceGet(int* device, int ordinal) {
    return *device = ordinal, ordinal < device_count() ? SUCCESS : INVALID_DEVICE;
}
API cuDeviceGetName(char* name, int size, int) {
    return strncpy(name, "stand-in (not a GPU)", size), SUCCESS;
}

API cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum { MEMORY_CLOCK_KHZ = 36, BUS_BITS = 37, MAJOR = 75, MINOR = 76 };
    const std::map<int, int> values = {{MEMORY_CLOCK_KHZ, 1000000},
                                       {BUS_BITS, 64},
                                       {MAJOR, capability(device) / 10},
                                       {MINOR, capability(device) % 10}};
    return values.count(attribute) ? (*value = values.at(attribute), SUCCESS) : INVALID_VALUE;
}

API cuGetErrorString(Result error, const char** text) {
    *text = error == OUT_OF_MEMORY     ? "out of memory"
            : error == NO_DEVICE       ? "no CUDA-capable device is detected"
            : error == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                       : "the stand-in refused a call";
    return SUCCESS;
}

API cuDevicePrimaryCtxRetain(Device** out, int number) {
    std::lock_guard lock(mutex);
    *out = &devices.try_emplace(number, Device{number}).first->second;
    return (*out)->retained++, SUCCESS;
}
API cuDevicePrimaryCtxRelease_v2(int number) {
    std::lock_guard lock(mutex);
    record::event("release");
    return devices.at(number).retained-- > 0 ? SUCCESS : INVALID_CONTEXT;
}
API cuCtxSetCurrent(Device* current) { return context = current, SUCCESS; }

API cuModuleLoadData(Device** module, const void*) {
    return guarded([&] { return *module = context, SUCCESS; });
}

API cuModuleGetFunction(Function** function, Device* module, const char* name) {
    return guarded([&] {
        if (!kernels().count(name)) return NOT_FOUND;
        const Function found = {&kernels().at(name), module->number};
        return *function = &module->functions.try_emplace(name, found).first->second, SUCCESS;
    });
}

API cuFuncSetAttribute(Function* function, int attribute, unsigned value) {
    enum { MAX_DYNAMIC_SHARED_BYTES = 8 };
    if (attribute != MAX_DYNAMIC_SHARED_BYTES || value > MAX_SHARED_BYTES) return INVALID_VALUE;
    return guarded([&] { return function->max_shared_bytes = value, SUCCESS; });
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
    return guarded(
        [&] { return *free = capacity() - context->allocated, *total = capacity(), SUCCESS; });
}

API cuMemAlloc_v2(char** out, size_t bytes) {
    return guarded([&] {
        if (bytes == 0) return INVALID_VALUE;
        if (bytes > capacity() - context->allocated) return OUT_OF_MEMORY;
        record::event("allocate", bytes);
        allocations[*out = sim::allocate_guarded(bytes, !record::is_on())] = {context->number,
                                                                              bytes};
        return context->allocated += bytes, SUCCESS;
    });
}

API cuMemFree_v2(char* memory) {
    return guarded([&] {
        const auto found = allocations.extract(memory);
        if (!found) return INVALID_VALUE;
        found.mapped().check_is_idle();
        devices.at(found.mapped().device).allocated -= found.mapped().bytes;
        return sim::free_guarded(memory, found.mapped().bytes), SUCCESS;
    });
}

API cuMemHostAlloc(char** out, size_t bytes, unsigned) {
    return guarded([&] {
        return pinned[*out = sim::allocate_guarded(bytes, false)] = {sim::HOST, bytes}, SUCCESS;
    });
}
API cuMemFreeHost(char* memory) {
    return guarded([&] { return sim::free_guarded(memory, unpin(memory)), SUCCESS; });
}

API cuMemHostRegister_v2(char* memory, size_t bytes, unsigned) {
    return guarded([&] {
        if ((registered_bytes + bytes) >> 20 >= setting("CUDA_SIM_PINNED_MB", SIZE_MAX))
            return OUT_OF_MEMORY;
        return pinned[memory] = {sim::HOST, bytes}, registered_bytes += bytes, SUCCESS;
    });
}
API cuMemHostUnregister(char* memory) {
    return guarded([&] { return registered_bytes -= unpin(memory), SUCCESS; });
}

API cuMemsetD8Async(char* to, unsigned char byte, size_t bytes, Stream* stream) {
    return on_device(stream, to, bytes, [&] { memset(to, byte, bytes); });
}
API cuMemcpyHtoDAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
    return on_device(stream, to, bytes, [&] {
        use_pinned(stream, from, bytes);
        // A record needs the positions and the like, but no weights.
        if (record::is_on() && bytes > MAX_RECORDED_UPLOAD_BYTES) return;
        memcpy(to, from, bytes);
        stream->copies.push_back({stream->commands, from, {from, bytes}, false});
    });
}
API cuMemcpyDtoHAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
    return on_device(stream, from, bytes, [&] {
        use_pinned(stream, to, bytes);
        record::event("download", bytes);
        stream->copies.push_back({stream->commands, to, {from, bytes}, true});
    });
}

API cuStreamCreate(Stream** stream, unsigned) {
    return guarded([&] { return *stream = new Stream{context->number}, SUCCESS; });
}
// Allocations and events may still name the stream, so it stays.
API cuStreamDestroy_v2(Stream*) { return SUCCESS; }
API cuStreamQuery(Stream* stream) {
    return guarded([&] {
        if (launches > setting("CUDA_SIM_HANG_AFTER", SIZE_MAX)) return NOT_READY;
        record::event("wait");
        return stream->finish(), SUCCESS;
    });
}
API cuStreamWaitEvent(Stream* stream, const Event* event, unsigned) {
    return on_stream(stream, [&] { return stream->wait_for(*event), SUCCESS; });
}

API cuLaunchKernel(const Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Stream* stream,
                   char** arguments, void**) {
    const sim::Kernel& kernel = *function->kernel;
    const bool grid_fits = x > 0 && y > 0 && z > 0 && y < 65536 && z < 65536;
    const bool block_fits = threads > 0 && threads <= kernel.max_threads &&
                            threads % sim::WARP_SIZE == 0 && threads_y * threads_z == 1;
    if (!grid_fits || !block_fits || shared_bytes > function->max_shared_bytes)
        return INVALID_VALUE;
    Launch launch = {function, {x, y, z}, threads, shared_bytes, {}};
    launch.arguments.resize((kernel.argument_bytes + 7) / 8);
    memcpy(launch.arguments.data(), arguments[0], kernel.argument_bytes);
    if (capture) return capture->push_back(launch), SUCCESS;
    return on_stream(stream, [&] { return run(launch, stream); });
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

API cuGraphLaunch(const Graph* graph, Stream* stream) {
    return on_stream(stream, [&] {
        for (const Launch& launch : *graph) {
            if (const Result error = run(launch, stream)) return error;
        }
        return SUCCESS;
    });
}

API cuEventCreate(Event** event, unsigned) {
    return guarded([&] { return *event = new Event{context->number}, SUCCESS; });
}
API cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }
API cuEventRecord(Event* event, Stream* stream) {
    return on_stream(stream, [&] { return stream->record(*event), SUCCESS; });
}

API cuEventElapsedTime(float* milliseconds, const Event* start, const Event* end) {
    const std::chrono::duration<float, std::milli> elapsed = end->time - start->time;
    return *milliseconds = elapsed.count(), SUCCESS;
}

API cuEventSynchronize(Event*) { return record::event("profile"), SUCCESS; }
