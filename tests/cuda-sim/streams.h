// Streams, events and GPU memory. All work runs at once here, so a missing wait would go unseen.
// These check instead that each use of an allocation is ordered after the one before it, and that
// it comes from the allocation's own GPU. Anything else ends the process.
#pragma once

#include <chrono>
#include <cstddef>
#include <map>
#include <string>
#include <vector>

namespace sim {

struct Stream;
// For some streams, how many of their commands are known to be done.
using Progress = std::map<Stream*, size_t>;

struct Event {
    int device;
    Progress progress = {};
    std::chrono::steady_clock::time_point time = {};
};

// The `device` of pinned memory, which all GPUs may use.
constexpr int HOST = -1;

struct Allocation {
    int device;
    size_t bytes;
    // The command that last used it.
    Stream* stream = nullptr;
    size_t command = 0;

    // The host must have waited for the last use.
    void check_is_idle() const;
};

struct Stream {
    // A copy between the GPU and pinned host memory, with the bytes that it moves.
    struct Copy {
        size_t command;
        char* host;
        std::string bytes;
        bool is_download;
    };

    int device;
    // The commands so far, and how many of them the host has waited for.
    size_t commands = 0, awaited = 0;
    // What the stream has waited for, through events.
    Progress after = {};
    std::vector<Copy> copies = {};

    // Notes that the latest command reads or writes the allocation.
    void use(Allocation& allocation);
    void record(Event& event);
    void wait_for(const Event& event);
    // The host has waited for the stream. A download arrives only now, or when a stream waits
    // for it.
    void finish();
};

}  // namespace sim
