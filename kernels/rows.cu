// Row copies and RMSNorm. A block takes one row, in 16-byte loads, and is bound by memory.
#include "block.cuh"

// Grid: [rows or moves, copies].
KERNEL(copy_rows, ROW_THREADS, CopyRowsArguments) {
    const size_t source = a.moves ? a.moves[2 * blockIdx.x] : blockIdx.x;
    const size_t target = a.moves ? a.moves[2 * blockIdx.x + 1] : blockIdx.x;
    const float4* from = reinterpret_cast<const float4*>(a.from + source * a.width);
    float4* to = reinterpret_cast<float4*>(a.to + (target * a.copies + blockIdx.y) * a.width);
    for (int i = threadIdx.x; i < a.width / 4; i += ROW_THREADS) to[i] = from[i];
}

// Grid: [rows, norms].
KERNEL(norm_rows, ROW_THREADS, NormArguments) { norm_row(a.parts[blockIdx.y], blockIdx.x); }
