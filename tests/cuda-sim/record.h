// The record that CUDA_SIM_RECORD asks for: a line of JSON for each launch, wait, allocation and
// download. Most kernels are then not run, so a model of any size takes little time or memory.
#pragma once

#include <cstddef>

#include "threads.h"

namespace record {

bool is_on();
void event(const char* name, size_t bytes = 0);
// Returns whether the kernel must run as well.
bool launch(const sim::Kernel& kernel, sim::Dim3 grid, unsigned threads, unsigned shared_bytes,
            const void* arguments);

}  // namespace record
