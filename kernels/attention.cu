// Attention over the paged KV cache, for MLA and GQA, on tensor cores in f16. As in
// FlashAttention-2, it streams tiles of the context through an online softmax, and keeps the
// queries, scores and sums in registers.
//
// A query is one head of one row. A block takes 64 or 128 queries that read the same keys: the
// heads of one KV head, for a row tile of consecutive rows of one sequence. So a pass over the
// cache serves them all. With few queries, reading the cache bounds the speed; with many, the
// warps' reads of the tile from shared memory do.
//
// Split-KV: a context is cut at fixed positions into chunks, which are dealt round-robin to splits
// called chains. With 64 chains, chain 1 has chunks 1, 65, 129 and so on. Each chain has its own
// blocks and its own softmax, and `merge_chains` joins them in order. Bulk rows are not
// split, and the next launch can resume their softmax. The cuts depend only on position, so a row's
// bits do not depend on its batch.
#include "attention_work.cuh"
#include "kv_tiles.cuh"

// Applies RoPE and converts to f16, once for all chains. Grid: [rows, heads].
KERNEL(pack_queries, ROW_THREADS, PackArguments) {
    const size_t place = size_t(blockIdx.x) * gridDim.y + blockIdx.y;
    const Rotation& r = a.rotation;
    const int position = a.positions[blockIdx.x] - a.first_position;
    const float gain = 1.0f + a.gain_beta * logf(1 + position / a.gain_period);
    const auto query = [&](int column) { return a.queries[place * r.head_width + column]; };
    const auto value = [&](int column) {
        const int in_rope = column - a.plain_width;
        if (in_rope < 0) return a.plain[place * a.plain_step + column];
        if (r.start + in_rope >= r.head_width) return 0.0f;
        return rotated(r, query, r.start + in_rope, position);
    };
    uint32_t* out = reinterpret_cast<uint32_t*>(a.out) + place * a.packed_width / 2;
    for (int i = threadIdx.x; i < a.packed_width / 2; i += ROW_THREADS)
        out[i] = pack_halves(gain * value(2 * i), gain * value(2 * i + 1));
}

// One chain's result for one query: [value_width] weighted sums of values, its largest score times
// log2(e), and its total weight.
DEVICE float* partial(const AttendArguments& a, size_t place, int chain) {
    return a.partials + (place * a.chains + chain) * (a.value_width + 2);
}

// A warp's 16 queries. A lane works on two of them: `half` 0 is query g, and `half` 1 is g + 8.
//
// Wide heads do not fit in one warp's registers. Two warps then take a part of the columns each,
// and exchange their partial scores.
//
// Shared memory: header; two KV tiles; if there are parts, scores [warps, tokens / 8, lanes, 4].
template <AttendShape SHAPE, int STEP>
struct WarpQueries {
    static constexpr int KEY = SHAPE.key / SHAPE.parts, VALUE = SHAPE.value / SHAPE.parts;
    using Scores = float[SHAPE.tokens / 8][4];

    uint32_t queries[KEY / 16][4];
    // A lane scores two of every eight positions. For each of its queries, the causal mask allows
    // this many of those, of which a sliding window hides the first `hidden`.
    int visible[2], hidden[2];
    // The largest scores start out finite, so that a tile with nothing visible changes nothing.
    float largest[2] = {-1e30f, -1e30f}, totals[2] = {}, sums[VALUE / 8][4] = {};

    DEVICE int part() { return warp() % SHAPE.parts; }
    DEVICE int first_query() { return warp() / SHAPE.parts * MMA_ROWS; }
    DEVICE int query(int half) { return first_query() + lane_g() + 8 * half; }

    // How many of the positions below `end` this lane scores.
    DEVICE int own_below(int end) {
        const int count = max(end - 2 * lane_t(), 0);
        return count / 8 * 2 + min(count % 8, 2);
    }

    // The tile is padded by repeating its last query.
    METHOD void load(const AttendArguments& a, const AttendWork& work) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int own = min(query(half), work.queries - 1);
            const uint32_t* words = reinterpret_cast<const uint32_t*>(a.queries) +
                                    (work.place(a, own) * SHAPE.key + part() * KEY) / 2 + lane_t();
            const int count = visible_count(a.paging, work.row(own));
            visible[half] = own_below(count), hidden[half] = own_below(count - a.window);
#pragma unroll
            for (int i = 0; i < KEY / 8; i++) queries[i / 2][i % 2 * 2 + half] = words[4 * i];
        }
    }

    // Calls `visit(half, partial)` for those of the lane's queries that exist.
    template <class Visit>
    DEVICE void for_own_partials(const AttendArguments& a, const AttendWork& work, Visit visit) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (query(half) < work.queries)
                visit(half, partial(a, work.place(a, query(half)), blockIdx.y));
        }
    }

    DEVICE int sum_column(int n) { return part() * VALUE + 8 * n + 2 * lane_t(); }

    // Takes up the chain where the last launch left it.
    METHOD void resume(const AttendArguments& a, const AttendWork& work) {
        const int width = a.value_width;
        for_own_partials(a, work, [&](int half, const float* from) {
            largest[half] = from[width];
            totals[half] = lane_t() == 0 ? from[width + 1] : 0.0f;
#pragma unroll
            for (int n = 0; n < VALUE / 8; n++) {
                if (sum_column(n) >= width) break;
                const float2 pair = *reinterpret_cast<const float2*>(from + sum_column(n));
                sums[n][2 * half] = pair.x, sums[n][2 * half + 1] = pair.y;
            }
        });
    }

    METHOD void store(const AttendArguments& a, const AttendWork& work) {
        const int width = a.value_width;
        totals[0] = sum_lanes(totals[0], 1, 4), totals[1] = sum_lanes(totals[1], 1, 4);
        for_own_partials(a, work, [&](int half, float* to) {
            if (sum_column(0) == 0) to[width] = largest[half], to[width + 1] = totals[half];
#pragma unroll
            for (int n = 0; n < VALUE / 8; n++) {
                if (sum_column(n) >= width) break;
                *reinterpret_cast<float2*>(to + sum_column(n)) = {sums[n][2 * half],
                                                                  sums[n][2 * half + 1]};
            }
        });
    }

    // scores = Q · Kᵀ, over this warp's part of the columns.
    METHOD void score(const uint16_t* keys, Scores& scores) const {
        keys += (lane() % 8 + lane() / 16 * 8) * STEP + part() * KEY + lane() / 8 % 2 * 8;
#pragma unroll
        for (int k = 0; k < KEY / 16; k++) {
#pragma unroll
            for (int n = 0; n < SHAPE.tokens / 8; n += 2) {
                uint32_t b[4];
                load_matrices(b, keys + 8 * n * STEP + 16 * k);
                mma_f16(scores[n], queries[k], b[0], b[1]);
                mma_f16(scores[n + 1], queries[k], b[2], b[3]);
            }
        }
    }

    DEVICE float4& exchanged(int w, int n) {
        float4* all = reinterpret_cast<float4*>(after_header() + 4 * SHAPE.tokens * STEP);
        return all[(w * (SHAPE.tokens / 8) + n) * WARP + lane()];
    }

    DEVICE void add_other_part(Scores& scores) {
        static_assert(SHAPE.parts == 2, "a + b has the same bits as b + a, so the warps agree");
#pragma unroll
        for (int n = 0; n < SHAPE.tokens / 8; n++)
            exchanged(warp(), n) = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
        __syncthreads();
#pragma unroll
        for (int n = 0; n < SHAPE.tokens / 8; n++) {
            const float4 other = exchanged(warp() ^ 1, n);
            scores[n][0] += other.x, scores[n][1] += other.y;
            scores[n][2] += other.z, scores[n][3] += other.w;
        }
    }

    // One step of the online softmax, in powers of two. It turns the scores into weights.
    METHOD void weigh(Scores& scores, uint32_t position, float scale) {
        float decay[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const auto own = [&](int i) -> float& { return scores[i / 2][2 * half + i % 2]; };
            const int left = visible[half] - position / 4;
            const int passed = SHAPE.key == WINDOW_KEY ? hidden[half] - position / 4 : 0;
            if (left < SHAPE.tokens / 4 || passed > 0) {
                // The mask. Testing bits takes fewer instructions than comparing.
                const auto below = [](int count) { return (1u << max(count, 0)) - 1; };
                const uint32_t bits =
                    SHAPE.key == WINDOW_KEY
                        ? below(min(left, SHAPE.tokens / 4)) & ~below(min(passed, SHAPE.tokens / 4))
                        : below(left);
#pragma unroll
                for (int i = 0; i < SHAPE.tokens / 4; i++)
                    own(i) = bits >> i & 1 ? own(i) : -INFINITY;
            }
            float best = own(0);
#pragma unroll
            for (int i = 1; i < SHAPE.tokens / 4; i++) best = fmaxf(best, own(i));
            best = fmaxf(largest[half], max_lanes(best, 4) * scale);
            decay[half] = fast_exp2(largest[half] - best);
            largest[half] = best;
            totals[half] *= decay[half];
#pragma unroll
            for (int i = 0; i < SHAPE.tokens / 4; i++)
                totals[half] += own(i) = fast_exp2(fmaf(own(i), scale, -best));
        }
        // Deep in a context, the largest score seldom changes.
        if (__any_sync(~0u, decay[0] != 1.0f || decay[1] != 1.0f)) {
#pragma unroll
            for (int i = 0; i < VALUE / 2; i++) sums[i / 4][i % 4] *= decay[i / 2 % 2];
        }
    }

    // sums += weights · V, for this warp's part of the columns.
    METHOD void add_values(const uint16_t* values, const Scores& weights) {
        values += lane() % 16 * STEP + part() * VALUE + lane() / 16 * 8;
#pragma unroll
        for (int k = 0; k < SHAPE.tokens / 16; k++) {
            uint32_t a[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float* pair = &weights[2 * k + i / 2][i % 2 * 2];
                a[i] = pack_halves(pair[0], pair[1]);
            }
#pragma unroll
            for (int n = 0; n < VALUE / 8; n += 2) {
                uint32_t b[4];
                load_matrices_transposed(b, values + 16 * k * STEP + 8 * n);
                mma_f16(sums[n], a, b[0], b[1]);
                mma_f16(sums[n + 1], a, b[2], b[3]);
            }
        }
    }
};

struct Kept {
    KvSource source;
    AttendWork work;
};

template <AttendShape SHAPE>
DEVICE void attend(const AttendArguments& a) {
    using Tiles = KvTiles<SHAPE>;
    const AttendWork work(a, SHAPE.queries);
    if (work.first >= work.end) return;
    const HeadPart keys(a.paging, work.kv_head * a.key_width, a.key_width),
        values(a.paging, a.value_column + work.kv_head * a.value_width, a.value_width);
    const Context context(a.paging, work.first_row, a.start);
    const Kept made = {{context, keys, values, uint32_t(a.paging.row_bytes), work.end - 1}, work};
    // Only the wide shapes are short of registers.
    const auto& [source, kept] = SHAPE.value >= 256 ? keep_in_header([&] { return made; }) : made;
    Tiles tiles = {source};
    int first = work.first, next = after_tile(a, first, SHAPE.tokens);
    if constexpr (SHAPE.key == WINDOW_KEY) {
        // Tiles that lie before every row's window are skipped, but the chain's last one always
        // runs.
        const int start = visible_count(a.paging, work.first_row) - a.window;
        while (first + SHAPE.tokens <= start && next < work.end)
            first = next, next = after_tile(a, next, SHAPE.tokens);
    }
    tiles.begin(first, next);

    WarpQueries<SHAPE, Tiles::STEP> own;
    // A warp without queries only helps to copy the tiles.
    const bool has_queries = own.first_query() < work.queries;
    own.load(a, work);
    if (a.start > 0) own.resume(a, work);
#pragma unroll 1
    for (int position = first; position < kept.end;) {
        const int after_next = after_tile(a, next, SHAPE.tokens);
        const uint16_t* tile = tiles.advance(next, after_next);
        float scores[SHAPE.tokens / 8][4] = {};
        if (has_queries) own.score(tile, scores);
        if constexpr (SHAPE.parts > 1) own.add_other_part(scores);
        if (has_queries) {
            own.weigh(scores, position, a.scale);
            own.add_values(tile + Tiles::VALUE_AT, scores);
        }
        position = next, next = after_next;
    }
    own.store(a, kept);
}

#define ATTEND(name, shape) \
    KERNEL(name, KvTiles<shape>::THREADS, AttendArguments) { attend<shape>(a); }
ATTEND(attend_64, SHAPE_64)
ATTEND(attend_64_q8_0, SHAPE_64_Q8_0)
ATTEND(attend_128, SHAPE_128)
ATTEND(attend_128_q8_0, SHAPE_128_Q8_0)
ATTEND(attend_192, SHAPE_192)
ATTEND(attend_256, SHAPE_256)
ATTEND(attend_256_q8_0, SHAPE_256_Q8_0)
ATTEND(attend_576, SHAPE_576)
ATTEND(attend_576_q8_0, SHAPE_576_Q8_0)

// Joins a query's chains and divides by the total weight, with a thread for each value column.
// Grid: [rows, heads]. Shared memory: two floats for each chain.
KERNEL(merge_chains, SHAPE_576.value, AttendArguments) {
    const int row = blockIdx.x;
    const size_t place = size_t(row) * a.heads + blockIdx.y;
    const int chains = min(a.chains, divide_up(visible_count(a.paging, row), a.chunk_tokens));
    float2* softmax = reinterpret_cast<float2*>(shared_memory());
    for (int chain = threadIdx.x; chain < chains; chain += blockDim.x)
        softmax[chain] = *reinterpret_cast<const float2*>(partial(a, place, chain) + a.value_width);
    __syncthreads();
    if (int(threadIdx.x) >= a.value_width) return;
    float largest = -INFINITY, total = 0.0f, sum = 0.0f;
    for (int chain = 0; chain < chains; chain++) largest = fmaxf(largest, softmax[chain].x);
    const auto load = [&](int chain) { return partial(a, place, chain)[threadIdx.x]; };
    const auto join = [&](int chain, float value) {
        const float factor = fast_exp2(softmax[chain].x - largest);
        total = fmaf(factor, softmax[chain].y, total);
        sum = fmaf(factor, value, sum);
    };
    if (chains == 1) {
        join(0, load(0));
    } else {
        in_batches<16>(0, 1, chains, load, join);
    }
    a.out[place * a.value_width + threadIdx.x] = sum / total;
}
