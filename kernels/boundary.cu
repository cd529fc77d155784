// Everything between two sub-blocks (attention or feed-forward), in f32: the residual update, the
// next hyper-connection, and the next RMSNorm. See `Backend::boundary`.
//
// That takes two launches, since the gates depend on the whole row. `mix_streams` divides the
// columns among its blocks, and `collapse_streams` the rows. With a single stream there are no
// gates, and the second does it all. With few rows, latency bounds their speed; with many, reading
// and writing the streams does.
#include "records.cuh"

struct Boundary {
    // For each row: a dot product for each gate, then the streams' sum of squares.
    static constexpr int SUMS = GATES + 1;
    const BoundaryArguments& a;
    size_t row;

    METHOD float* stream(int s) const { return a.streams + (row * a.stream_count + s) * a.hidden; }
    METHOD const float* update(int part) const {
        return a.update + (row * a.update_parts + part) * a.hidden;
    }
    METHOD float* mixing() const { return a.mixing + row * (STREAMS + STREAMS * STREAMS); }
    METHOD int slices() const { return divide_up(a.hidden, ROW_THREADS); }
    METHOD float* partials(int slice) const { return a.partials + (row * slices() + slice) * SUMS; }

    // Mixes the update into one column of the streams. `x` gets the new values.
    METHOD void write_back(int column, float (&x)[STREAMS]) const {
        float before[STREAMS], sum = 0.0f;
#pragma unroll
        for (int s = 0; s < STREAMS; s++) x[s] = before[s] = stream(s)[column];
        if (!a.update) return;
        const auto load = [&](int part) { return update(part)[column]; };
        in_batches<5>(0, 1, a.update_parts, load, [&](int, float part) { sum += part; });
#pragma unroll
        for (int to = 0; to < STREAMS; to++) {
            x[to] = mixing()[to] * sum;
#pragma unroll
            for (int from = 0; from < STREAMS; from++)
                x[to] = fmaf(mixing()[STREAMS * (1 + to) + from], before[from], x[to]);
        }
#pragma unroll
        for (int to = 0; to < STREAMS; to++) stream(to)[column] = x[to];
    }

    // Writes this slice's share of the row's SUMS to `partials`.
    METHOD void project(const float (&weights)[GATES][STREAMS], const float (&x)[STREAMS]) const {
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
        if (i < SUMS && threadIdx.x % 4 == 0) partials(blockIdx.x)[i] = sum;
    }

    // Lane i gets the logit of gate i.
    METHOD float gate_logit() const {
        const int i = min(lane(), GATES), gate = min(i, GATES - 1);
        float sum = 0.0f;
        const auto load = [&](int slice) { return partials(slice)[i]; };
        in_batches<32>(0, 1, slices(), load, [&](int, float partial) { sum += partial; });
        const float squares = __shfl_sync(~0u, sum, GATES);
        const float normed = sum / sqrtf(squares / (STREAMS * a.hidden) + a.epsilon);
        return a.scale[min(gate / STREAMS, 2)] * normed + a.base[gate];
    }

    // Stores `post`, and `comb` after Sinkhorn's iteration. Each of 16 lanes holds one entry of the
    // 4 x 4 `comb`, so its row and column sums are shuffles.
    METHOD void write_mixing() const {
        const float logit = gate_logit();
        if (lane() / STREAMS == 1) mixing()[lane() % STREAMS] = 2.0f * sigmoid(logit);
        float entry = __shfl_sync(~0u, logit, 2 * STREAMS + lane() % 16);
        entry = fminf(fmaxf(entry, a.clamp_low), a.clamp_high);
        entry = expf(entry - max_lanes(entry, 4));
        for (int round = 0; round < a.sinkhorn_rounds; round++) {
            entry = __fdividef(entry, sum_lanes(entry, 1, 4) + a.sinkhorn_epsilon);
            if (round == 0) entry += a.floor;
            entry = __fdividef(entry, sum_lanes(entry, 4, 16) + a.sinkhorn_epsilon);
        }
        const int place = a.is_transposed ? lane() % 4 * 4 + lane() / 4 : lane();
        if (lane() < 16) mixing()[STREAMS + place] = entry;
    }

    // Eight columns of the streams' sum, weighted by `pre`.
    METHOD Eight collapse(int column, const float (&pre)[STREAMS]) const {
        Eight sum = {};
#pragma unroll
        for (int s = 0; s < STREAMS; s++) {
            const Eight x = load_eight(stream(s) + column);
#pragma unroll
            for (int i = 0; i < 8; i++) sum.values[i] = fmaf(pre[s], x.values[i], sum.values[i]);
        }
        return sum;
    }

    // Eight columns of a single stream, with the update added to it.
    METHOD Eight add_update(int column) const {
        Eight sum = load_eight(stream(0) + column);
        const auto load = [&](int part) { return load_eight(update(part) + column); };
        in_batches<3>(0, 1, a.update_parts, load, [&](int, const Eight& part) {
#pragma unroll
            for (int i = 0; i < 8; i++) sum.values[i] += part.values[i];
        });
        store_eight(stream(0) + column, sum);
        return sum;
    }
};

// Mixes the previous sub-block's output into the streams, and computes partial sums of the next
// gates' logits. A thread takes one column of all streams.
// Grid: [slices of columns, runs of rows]. Shared memory: [GATES + 1, ROW_THREADS + 1].
KERNEL(mix_streams, ROW_THREADS, BoundaryArguments) {
    const int column = blockIdx.x * ROW_THREADS + threadIdx.x;
    const int first_row = blockIdx.y * a.block_rows,
              end_row = min(a.rows, first_row + a.block_rows);
    const bool exists = column < a.hidden;
    float weights[GATES][STREAMS];
#pragma unroll
    for (int i = 0; i < GATES * STREAMS; i++) {
        weights[i / STREAMS][i % STREAMS] =
            a.projection && exists ? __ldg(&a.projection[i * a.hidden + column]) : 0.0f;
    }
    for (int row = first_row; row < end_row; row++) {
        const Boundary boundary = {a, size_t(row)};
        float x[STREAMS] = {};
        if (exists) boundary.write_back(column, x);
        if (a.projection) boundary.project(weights, x);
    }
}

// A block collapses one row's streams and applies RMSNorm. It also quantises the result, so that no
// block of the next product has to. Only the next boundary needs `post` and `comb`, so they are
// left to further blocks, a warp for each row, and the norm does not wait for Sinkhorn's iteration.
// Grid: [blocks for the gates | rows]. Shared memory: a word for each warp, then [hidden].
LEAN_KERNEL(collapse_streams, COLLAPSE_MAX_THREADS, 72, BoundaryArguments) {
    const int row = blockIdx.x - (gridDim.x - a.rows);
    if (row < 0) {
        const int own = blockIdx.x * warps() + warp();
        if (own < a.rows) Boundary{a, size_t(own)}.write_mixing();
        return;
    }
    const Boundary boundary = {a, size_t(row)};
    const float logit = a.projection ? boundary.gate_logit() : 0.0f;
    float pre[STREAMS];
#pragma unroll
    for (int s = 0; s < STREAMS; s++)
        pre[s] = a.projection ? sigmoid(__shfl_sync(~0u, logit, s)) + a.floor : 1.0f / STREAMS;

    float* kept = reinterpret_cast<float*>(shared_memory() + COLLAPSE_SUMS_BYTES);
    const size_t start = size_t(row) * a.hidden;
    float squares = 0.0f;
    for (int column = 8 * threadIdx.x; column < a.hidden; column += 8 * blockDim.x) {
        const Eight x =
            a.stream_count == 1 ? boundary.add_update(column) : boundary.collapse(column, pre);
        store_eight(a.collapsed + start + column, x);
        store_eight(kept + column, x);
#pragma unroll
        for (int i = 0; i < 8; i++) squares = fmaf(x.values[i], x.values[i], squares);
    }
    const float scale = 1.0f / sqrtf(sum_block(squares) / a.hidden + a.epsilon);
    // Lanes past the row's end stay in this loop, for the shuffles in `convert`.
    for (int first = 8 * WARP * warp(); first < a.hidden; first += 8 * blockDim.x) {
        const bool exists = first + 8 * lane() < a.hidden;
        const int column = exists ? first + 8 * lane() : 0;
        Eight x = load_eight(kept + column);
        const Eight weights = load_eight(a.weight + column);
#pragma unroll
        for (int i = 0; i < 8; i++) x.values[i] *= scale * weights.values[i];
        if (exists) store_eight(a.out + start + column, x);
        Int8Record::convert(x, a.records + (start + column) / GROUP * INT8_RECORD_BYTES, exists);
    }
}
