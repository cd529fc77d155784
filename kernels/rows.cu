// Row copies, RMSNorm and elementwise ops, which are all bound by memory.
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

// Adds a bias and then norms, in place. A warp takes one head. Grid: [rows, runs of heads, parts].
KERNEL(bias_and_norm, ROW_THREADS, BiasAndNormArguments) {
    const HeadsPart& part = a.parts[blockIdx.z];
    const int head = blockIdx.y * warps() + warp(), width = part.head_width;
    if (head >= part.heads) return;
    float* x = part.x + (size_t(blockIdx.x) * part.heads + head) * width;
    float squares = 0.0f;
    for (int i = lane(); i < width; i += WARP) {
        if (part.bias) x[i] += part.bias[head * width + i];
        squares = fmaf(x[i], x[i], squares);
    }
    if (!part.weight) return;
    const float scale = 1.0f / sqrtf(sum_lanes(squares) / width + part.epsilon);
    for (int i = lane(); i < width; i += WARP) x[i] *= scale * part.weight[i];
}

// The elementwise steps of a LoRA adapter, in place. Grid: [rows, runs of ROW_THREADS columns].
KERNEL(combine, ROW_THREADS, CombineArguments) {
    const int column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= a.width) return;
    const size_t at = size_t(blockIdx.x) * a.width + column;
    const float x = a.x[at], other = a.other[at];
    a.x[at] = a.is_swiglu ? x * sigmoid(x) * other : fmaf(a.factor, other, x);
}
