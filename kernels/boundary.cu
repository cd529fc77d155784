// Everything between two sub-blocks (attention or feed-forward) in one launch, all in f32: the
// residual update, the next hyper-connection, and the next RMSNorm. See `Backend::boundary`.
//
// Each block takes a slice of 128 hidden columns, in all streams. It mixes the previous sub-block's
// output into the streams, and computes its slice's partial sums of the next gates' logits. Of the
// blocks that share the same rows, the last to finish does the rest. It adds up the partial sums,
// collapses the streams into one weighted sum, and applies RMSNorm. During the collapse, its first
// warp runs Sinkhorn's iteration. With few rows, the latency of that last block bounds the speed;
// with many, reading and writing the streams does.
//
// Grid: [slices of columns, runs of rows]. Shared memory: [GATES + 1, ROW_THREADS + 1].
#include "block.cuh"

struct Boundary {
    // For each row: a dot product for each gate, then the streams' sum of squares.
    static constexpr int SUMS = GATES + 1;
    const BoundaryArguments& a;
    int hidden;

    METHOD float* stream(size_t row, int s) const {
        return a.streams + (row * a.stream_count + s) * hidden;
    }
    METHOD float* mixing(size_t row) const {
        return a.mixing + row * (STREAMS + STREAMS * STREAMS);
    }

    // Mixes the update into one column of the streams. With hyper-connections, `x` gets the new
    // values.
    METHOD void write_back(size_t row, int column, float (&x)[STREAMS]) const {
        float before[STREAMS] = {}, update = 0.0f;
#pragma unroll
        for (int s = 0; s < STREAMS; s++)
            x[s] = before[s] = s < a.stream_count ? stream(row, s)[column] : 0.0f;
        if (!a.update) return;
        const auto load = [&](int part) {
            return a.update[(row * a.update_parts + part) * hidden + column];
        };
        in_batches<5>(0, 1, a.update_parts, load, [&](int, float part) { update += part; });
        if (a.stream_count == 1) {
            stream(row, 0)[column] = x[0] + update;
            return;
        }
#pragma unroll
        for (int to = 0; to < STREAMS; to++) {
            x[to] = mixing(row)[to] * update;
#pragma unroll
            for (int from = 0; from < STREAMS; from++)
                x[to] = fmaf(mixing(row)[STREAMS * (1 + to) + from], before[from], x[to]);
        }
#pragma unroll
        for (int to = 0; to < STREAMS; to++) stream(row, to)[column] = x[to];
    }

    // Writes this slice's share of the row's SUMS to `partials`.
    METHOD void project(size_t row, const float (&weights)[GATES][STREAMS],
                        const float (&x)[STREAMS]) const {
        float* terms = reinterpret_cast<float*>(shared_memory());
        __syncthreads();
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            float term = 0.0f;
#pragma unroll
            for (int s = 0; s < STREAMS; s++)
                term = fmaf(i < GATES ? weights[i % GATES][s] : x[s], x[s], term);
            terms[i * (ROW_THREADS + 1) + threadIdx.x] = term;
        }
        __syncthreads();
        // Four threads add up each sum.
        const int i = threadIdx.x / 4;
        float sum = 0.0f;
        for (int t = threadIdx.x % 4; i < SUMS && t < ROW_THREADS; t += 4)
            sum += terms[i * (ROW_THREADS + 1) + t];
        sum = sum_lanes(sum, 1, 4);
        if (i < SUMS && threadIdx.x % 4 == 0)
            a.partials[(row * gridDim.x + blockIdx.x) * SUMS + i] = sum;
    }

    // Lane i of every warp gets the logit of gate i.
    METHOD float gate_logit(size_t row) const {
        const int i = min(lane(), GATES), gate = min(i, GATES - 1);
        float sum = 0.0f;
        const auto load = [&](int slice) {
            return __ldcg(&a.partials[(row * gridDim.x + slice) * SUMS + i]);
        };
        in_batches<32>(0, 1, gridDim.x, load, [&](int, float partial) { sum += partial; });
        const float squares = __shfl_sync(~0u, sum, GATES);
        const float normed = sum / sqrtf(squares / (STREAMS * hidden) + a.norm.epsilon);
        return a.scale[min(gate / STREAMS, 2)] * normed + a.base[gate];
    }

    // Stores `post`, and `comb` after Sinkhorn's iteration. Each of 16 lanes holds one entry of the
    // 4 x 4 `comb`, so its row and column sums are shuffles.
    METHOD void write_mixing(size_t row, float logit) const {
        if (lane() / STREAMS == 1) mixing(row)[lane() % STREAMS] = 2.0f * sigmoid(logit);
        float entry = __shfl_sync(~0u, logit, 2 * STREAMS + lane() % 16);
        entry = fminf(fmaxf(entry, a.clamp_low), a.clamp_high);
        entry = expf(entry - max_lanes(entry, 4));
        for (int round = 0; round < a.sinkhorn_rounds; round++) {
            entry /= sum_lanes(entry, 1, 4) + a.sinkhorn_epsilon;
            if (round == 0) entry += a.floor;
            entry /= sum_lanes(entry, 4, 16) + a.sinkhorn_epsilon;
        }
        const int place = a.is_transposed ? lane() % 4 * 4 + lane() / 4 : lane();
        if (lane() < 16) mixing(row)[STREAMS + place] = entry;
    }

    // Sums the streams, weighted by `pre`, into the norm's input. Warp 0 takes no part in that: it
    // computes the `post` and `comb` gates for the next boundary.
    METHOD void collapse(size_t row) const {
        const float logit = a.projection ? gate_logit(row) : 0.0f;
        float pre[STREAMS];
#pragma unroll
        for (int s = 0; s < STREAMS; s++)
            pre[s] = a.projection ? sigmoid(__shfl_sync(~0u, logit, s)) + a.floor
                                  : float(s < a.stream_count) / a.stream_count;
        if (warp() == 0) {
            if (a.projection) write_mixing(row, logit);
            return;
        }
        float4* out = reinterpret_cast<float4*>(const_cast<float*>(a.norm.x) + row * hidden);
        const auto load = [&](int i) {
            Float4s<STREAMS> x;
#pragma unroll
            for (int s = 0; s < STREAMS; s++)
                x.at[s] = __ldcg(
                    reinterpret_cast<const float4*>(stream(row, min(s, a.stream_count - 1))) + i);
            return x;
        };
        in_batches<5>(threadIdx.x - WARP, ROW_THREADS - WARP, hidden / 4, load,
                      [&](int i, const Float4s<STREAMS>& quads) {
                          float4 sum = {};
#pragma unroll
                          for (int s = 0; s < STREAMS; s++) {
                              const float4 x = quads.at[s];
                              sum = {fmaf(pre[s], x.x, sum.x), fmaf(pre[s], x.y, sum.y),
                                     fmaf(pre[s], x.z, sum.z), fmaf(pre[s], x.w, sum.w)};
                          }
                          out[i] = sum;
                      });
    }
};

KERNEL(boundary, ROW_THREADS, BoundaryArguments) {
    const Boundary block = {a, a.norm.width};
    const int column = blockIdx.x * ROW_THREADS + threadIdx.x;
    const int first_row = blockIdx.y * a.block_rows,
              end_row = min(a.rows, first_row + a.block_rows);
    const bool exists = column < block.hidden;
    float weights[GATES][STREAMS];
#pragma unroll
    for (int i = 0; i < GATES * STREAMS; i++) {
        weights[i / STREAMS][i % STREAMS] =
            a.projection && exists ? __ldg(&a.projection[i * block.hidden + column]) : 0.0f;
    }
    for (int row = first_row; row < end_row; row++) {
        float x[STREAMS] = {};
        if (exists) block.write_back(row, column, x);
        if (a.projection) block.project(row, weights, x);
    }
    if (!is_last_block(&a.counters[blockIdx.y], gridDim.x)) return;
    for (int row = first_row; row < end_row; row++) {
        block.collapse(row);
        __syncthreads();
        norm_row(a.norm, row);
    }
}
