// Attention over the paged KV cache, for MLA and GQA, on tensor cores in f16. As in FlashAttention,
// it streams tiles of 32 positions through an online softmax and never stores a score matrix. A
// Q8_0 KV cache is dequantised to f16 on its way into shared memory.
//
// A block takes one row of the step, and up to 16 query heads that share a KV head. The heads are
// the M dimension of the MMAs, so a KV tile is read once for all of them. Rows share no KV tiles,
// even in prefill, so the kernel is bound by reading the KV cache.
//
// Split-KV: a row's context is cut into chunks of `chunk_tokens`, which are dealt round-robin to
// `chains` splits, called chains. With 64 chains, chain 1 has chunks 1, 65, 129 and so on. Each
// chain has its own softmax, and the chains are merged in order. With few rows, each chain gets a
// block and `merge_chains` follows. With many, one block runs and merges all the chains of its row.
// The order of the sums is the same either way.
#include "kv_cache.cuh"

// One chain's result for one head: [value_width] weighted sums of values, its largest score, and
// its total weight.
DEVICE float* partial(const AttendArguments& a, int slab_row, int head, int chain) {
    return a.partials +
           ((size_t(slab_row) * a.heads + head) * a.live_chains + chain) * (a.value_width + 2);
}

// The softmax over the chains that have been merged so far.
struct OnlineSoftmax {
    float largest = -INFINITY, total = 0.0f;

    // Merges a chain's softmax. Returns the factors that rescale the sums so far, and the chain's.
    METHOD float2 add(float chain_largest, float chain_total) {
        const float both = fmaxf(largest, chain_largest);
        const float2 factors = {expf(largest - both), expf(chain_largest - both)};
        largest = both;
        total = join(total, chain_total, factors);
        return factors;
    }

    DEVICE float join(float so_far, float chain, float2 factors) {
        return fmaf(factors.y, chain, factors.x * so_far);
    }
};

// Shared memory: f16 queries [16, step]; two f16 KV tiles [2, 32, step]; f32 scores
// [16, ATTEND_SCORE_STEP]. A row of a KV tile is [key | value], or for MLA the key alone.
struct Attend {
    static constexpr int WARPS = ATTEND_THREADS / WARP, STRIPS = ATTEND_MAX_VALUE / 16 / WARPS;
    const AttendArguments& a;
    int row, end, kv_head, value_start, step;

    METHOD uint16_t* queries() const { return reinterpret_cast<uint16_t*>(shared_memory()); }
    METHOD uint16_t* tile(int index) const {
        return queries() + (MMA_ROWS + index % 2 * ATTEND_TOKENS) * step;
    }
    METHOD float* scores() const {
        return reinterpret_cast<float*>(tile(1) + ATTEND_TOKENS * step);
    }
    METHOD bool is_visible(int position) const {
        return (a.paging.selection || position >= a.paging.first_position) && position < end;
    }

    // The start of the chain's next tile, after the one at `position`.
    METHOD int following(int position) const {
        position += ATTEND_TOKENS;
        return position % a.chunk_tokens ? position : position + (a.chains - 1) * a.chunk_tokens;
    }

    // Applies RoPE and converts to f16. With fewer than 16 heads, the last one is repeated.
    METHOD void load_queries(int first_head, int heads) const {
        const Rotation& r = a.rotation;
        const int plain = a.key_width - r.width, quads = plain / 4;
        const auto head = [&](int h) {
            return size_t(row) * a.heads + first_head + min(h, heads - 1);
        };
        const auto load = [&](int i) {
            return float4_at(a.absorbed + head(i / quads) * plain, i % quads);
        };
        in_batches<8>(threadIdx.x, ATTEND_THREADS, MMA_ROWS * quads, load, [&](int i, float4 q) {
            reinterpret_cast<uint2*>(queries() + i / quads * step)[i % quads] = {
                pack_halves(q.x, q.y), pack_halves(q.z, q.w)};
        });
        const auto rotate = [&](int i) {
            const auto query = [&](int column) {
                return a.queries[head(2 * i / r.width) * r.head_width + column];
            };
            const int column = r.head_width - r.width + 2 * i % r.width;
            return pack_halves(rotated(r, query, column, relative_position(a.paging, row)),
                               rotated(r, query, column + 1, relative_position(a.paging, row)));
        };
        in_batches<4>(threadIdx.x, ATTEND_THREADS, MMA_ROWS * r.width / 2, rotate,
                      [&](int i, uint32_t pair) {
                          *reinterpret_cast<uint32_t*>(queries() + 2 * i / r.width * step + plain +
                                                       2 * i % r.width) = pair;
                      });
    }

    // Starts to copy the KV tile at `position` into buffer `index % 2`. Masked positions become
    // zeroes: their weight is zero, but their cache rows might hold NaN.
    METHOD void start_tile(int index, int position) const {
        const auto find = [&](int token) {
            const int at = min(position + token, end - 1);
            return cache_row(a.paging, a.paging.selection ? selected(a.paging, row)[at]
                                                          : cache_index(a.paging, row, at));
        };
        in_batches<ATTEND_TOKENS / WARPS>(
            warp(), WARPS, ATTEND_TOKENS, find, [&](int token, const char* from) {
                for (int column = 8 * lane(); column < step - ATTEND_ROW_PADDING;
                     column += 8 * WARP) {
                    uint16_t* to = tile(index) + token * step + column;
                    const int source =
                        column < a.key_width
                            ? kv_head * a.key_width + column
                            : a.value_column + kv_head * a.value_width + column - a.key_width;
                    if (!is_visible(position + token)) {
                        *reinterpret_cast<uint4*>(to) = {};
                    } else if (a.paging.is_q8_0) {
                        const Eight x = cached_eight(a.paging, from, source);
                        const float* v = x.values;
                        *reinterpret_cast<uint4*>(to) = {
                            pack_halves(v[0], v[1]), pack_halves(v[2], v[3]),
                            pack_halves(v[4], v[5]), pack_halves(v[6], v[7])};
                    } else {
                        copy_async(to, from + 2 * source);
                    }
                }
            });
    }

    // scores = Q · Kᵀ, scaled and masked. Each warp takes eight positions.
    METHOD void score_tile(int index, int position) const {
        float sums[2][4] = {};
        for (int column = 0; column < a.key_width; column += 32) {
            uint32_t keys[4], query[4];
            load_matrices(keys,
                          tile(index) + (8 * warp() + lane() % 8) * step + column + lane() / 8 * 8);
#pragma unroll
            for (int k = 0; k < 2; k++) {
                load_matrices(query,
                              queries() + lane() % 16 * step + column + 16 * k + lane() / 16 * 8);
                mma_f16(sums[k], query, keys[2 * k], keys[2 * k + 1]);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int token = 8 * warp() + lane() % 4 * 2 + i % 2;
            const float score =
                is_visible(position + token) ? (sums[0][i] + sums[1][i]) * a.scale : -INFINITY;
            scores()[(lane() / 4 + i / 2 * 8) * ATTEND_SCORE_STEP + token] = score;
        }
    }

    // One step of the online softmax, then sums += P · V. Every warp computes all of P, and
    // multiplies its own strips of 16 value columns. A lane works on two heads: `half` 0 is head
    // lane / 4, and `half` 1 is head lane / 4 + 8.
    METHOD void add_tile(int index, float (&maxima)[2], float (&totals)[2],
                         float (&sums)[STRIPS][2][4]) const {
        uint32_t weights[2][4];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float2 own[4];
            float largest = maxima[half];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                own[j] = reinterpret_cast<const float2*>(
                    scores() + (lane() / 4 + 8 * half) * ATTEND_SCORE_STEP)[4 * j + lane() % 4];
                largest = fmaxf(largest, fmaxf(own[j].x, own[j].y));
            }
            largest = max_lanes(largest, 4);
            const float decay = expf(maxima[half] - largest);
            maxima[half] = largest;
            totals[half] *= decay;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const float first = expf(own[j].x - largest), second = expf(own[j].y - largest);
                totals[half] += first + second;
                weights[j / 2][j % 2 * 2 + half] = pack_halves(first, second);
            }
#pragma unroll
            for (int i = 0; i < STRIPS * 4; i++) sums[i / 4][i / 2 % 2][2 * half + i % 2] *= decay;
        }
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            const int column = (strip * WARPS + warp()) * 16;
            if (column >= a.value_width) break;
#pragma unroll
            for (int k = 0; k < 2; k++) {
                uint32_t values[4];
                load_matrices_transposed(values, tile(index) + (16 * k + lane() % 16) * step +
                                                     value_start + column + lane() / 16 * 8);
                mma_f16(sums[strip][0], weights[k], values[0], values[1]);
                mma_f16(sums[strip][1], weights[k], values[2], values[3]);
            }
        }
    }
};

// Grid: [live_chains, tiles of 16 heads, rows of the slab].
KERNEL(attend, ATTEND_THREADS, AttendArguments) {
    const int row = a.first_row + blockIdx.z, group = a.heads / a.kv_heads,
              head_tiles = divide_up(group, MMA_ROWS);
    const int kv_head = blockIdx.y / head_tiles, skipped = blockIdx.y % head_tiles * MMA_ROWS;
    const int first_head = kv_head * group + skipped, heads = min(MMA_ROWS, group - skipped);
    const int value_start = a.value_column > 0 ? a.key_width : 0;
    const int step = max(a.key_width, value_start + a.value_width) + ATTEND_ROW_PADDING;
    const Attend block = {a, row, visible_end(a.paging, row), kv_head, value_start, step};
    const int chains = min(a.chains, divide_up(block.end, a.chunk_tokens));
    if (int(blockIdx.x) >= chains) return;

    OnlineSoftmax merged[2];
    float results[Attend::STRIPS][2][4] = {};
    block.start_tile(0, blockIdx.x * a.chunk_tokens);
    block.load_queries(first_head, heads);
    for (int chain = blockIdx.x, index = 0; chain < chains; chain += gridDim.x) {
        float maxima[2] = {-INFINITY, -INFINITY}, totals[2] = {}, sums[Attend::STRIPS][2][4] = {};
        for (int position = chain * a.chunk_tokens; position < block.end;
             position = block.following(position), index++) {
            const int next_chain = chain + gridDim.x;
            const bool goes_on = block.following(position) < block.end;
            wait_for_copies();
            __syncthreads();
            if (goes_on || next_chain < chains)
                block.start_tile(index + 1,
                                 goes_on ? block.following(position) : next_chain * a.chunk_tokens);
            block.score_tile(index, position);
            __syncthreads();
            block.add_tile(index, maxima, totals, sums);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float2 factors = merged[half].add(maxima[half], sum_lanes(totals[half], 1, 4));
#pragma unroll
            for (int i = 0; i < Attend::STRIPS * 4; i++) {
                float& result = results[i / 4][i / 2 % 2][2 * half + i % 2];
                result =
                    OnlineSoftmax::join(result, sums[i / 4][i / 2 % 2][2 * half + i % 2], factors);
            }
        }
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int head = first_head + lane() / 4 + 8 * half;
        if (head >= first_head + heads) continue;
        const bool is_whole = gridDim.x == 1;
        float2* out = reinterpret_cast<float2*>(
            is_whole ? a.out + (size_t(row) * a.heads + head) * a.value_width
                     : partial(a, blockIdx.z, head, blockIdx.x));
        if (!is_whole && warp() == 0 && lane() % 4 == 0)
            out[a.value_width / 2] = {merged[half].largest, merged[half].total};
        const float factor = is_whole ? 1.0f / merged[half].total : 1.0f;
#pragma unroll
        for (int i = 0; i < Attend::STRIPS * 2; i++) {
            const int column = (i / 2 * Attend::WARPS + warp()) * 16 + i % 2 * 8 + lane() % 4 * 2;
            const float* pair = &results[i / 2][i % 2][2 * half];
            if (column < a.value_width) out[column / 2] = {pair[0] * factor, pair[1] * factor};
        }
    }
}

// The reduction of split-KV, with a thread for each value column.
// Grid: [heads, rows of the slab]. Shared memory: each chain's largest score and total weight.
KERNEL(merge_chains, ATTEND_MAX_VALUE, AttendArguments) {
    const size_t row = a.first_row + blockIdx.y;
    const int chains = min(a.chains, divide_up(visible_end(a.paging, row), a.chunk_tokens));
    float2* softmax = reinterpret_cast<float2*>(shared_memory());
    for (int chain = threadIdx.x; chain < chains; chain += blockDim.x) {
        softmax[chain] = *reinterpret_cast<const float2*>(
            partial(a, blockIdx.y, blockIdx.x, chain) + a.value_width);
    }
    __syncthreads();
    OnlineSoftmax merged;
    float sum = 0.0f;
    const auto load = [&](int chain) {
        return partial(a, blockIdx.y, blockIdx.x, chain)[threadIdx.x];
    };
    in_batches<16>(0, 1, chains, load, [&](int chain, float value) {
        sum = OnlineSoftmax::join(sum, value, merged.add(softmax[chain].x, softmax[chain].y));
    });
    a.out[(row * a.heads + blockIdx.x) * a.value_width + threadIdx.x] = sum * (1.0f / merged.total);
}
