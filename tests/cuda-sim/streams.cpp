#include "streams.h"

#include <algorithm>
#include <cstring>

#include "threads.h"

namespace sim {
namespace {

void complete_copies(Stream& stream, size_t commands) {
    std::erase_if(stream.copies, [&](const Stream::Copy& copy) {
        if (copy.command > commands) return false;
        if (copy.is_download) {
            memcpy(copy.host, copy.bytes.data(), copy.bytes.size());
        } else if (memcmp(copy.host, copy.bytes.data(), copy.bytes.size())) {
            fail("the source of an upload was changed before the host had waited for it");
        }
        return true;
    });
}

}  // namespace

void Allocation::check_is_idle() const {
    if (stream && command > stream->awaited) fail("memory was freed while a stream might use it");
}

void Stream::use(Allocation& allocation) {
    if (allocation.device != device && allocation.device != HOST)
        fail("a GPU touched another GPU's memory");
    Stream* const other = allocation.stream;
    if (other && other != this && allocation.command > std::max(other->awaited, after[other]))
        fail("a stream touched memory before the event of another stream that uses it");
    allocation.stream = this, allocation.command = commands;
}

void Stream::record(Event& event) {
    if (event.device != device) fail("an event was recorded on another GPU's stream");
    event.progress = after;
    event.progress[this] = commands;
    event.time = std::chrono::steady_clock::now();
}

void Stream::wait_for(const Event& event) {
    for (const auto& [stream, done] : event.progress) {
        after[stream] = std::max(after[stream], done);
        complete_copies(*stream, done);
    }
}

void Stream::finish() {
    for (const auto& [stream, done] : after) stream->awaited = std::max(stream->awaited, done);
    complete_copies(*this, awaited = commands);
}

}  // namespace sim
