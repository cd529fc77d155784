// The paged f16 cache, and attention over it on tensor cores.
//
// A row's history is cut into chunks, which are dealt in turn to a fixed number of chains. Each
// chain is run in tiles with a running softmax, and the chains are then merged in order. With few
// rows, each chain has a block and `merge_chains` follows; with many, one block does it all, in the
// same order. Heads are the matrix rows: a tile of the cache is read once for 16 of them, and for
// both products.
#include "block.cuh"

DEVICE uint16_t* cache_row(const Paging& paging, int row, int position) {
    const size_t page = paging.pages[paging.tables[row] + position / PAGE_TOKENS];
    return paging.cache + (page * PAGE_TOKENS + position % PAGE_TOKENS) * paging.cache_width;
}

// Value `column` of consecutive heads, after RoPE.
DEVICE float rotated(const Rotation& r, const float* heads, int column, int position) {
    const int i = column % r.head_width - (r.head_width - r.width), half = r.width / 2;
    if (i < 0) return heads[column];
    const bool is_first = r.pairs_adjacent ? i % 2 == 0 : i < half;
    const int distance = r.pairs_adjacent ? 1 : half;
    // Whole turns are taken off in double precision, since angles reach the context's length.
    const double turns =
        double(position * r.frequencies[r.pairs_adjacent ? i / 2 : i % half]) * 0.15915494309189535;
    float sine, cosine;
    sincospif(2.0f * float(turns - rint(turns)), &sine, &cosine);
    const float partner = is_first ? -heads[column + distance] : heads[column - distance];
    return (heads[column] * cosine + partner * sine) * r.magnitude;
}

KERNEL(store_cache, ROW_THREADS, StoreArguments) {
    const size_t row = blockIdx.x;
    if (blockIdx.y == 1) return norm_row(a.beside, row);
    const int position = a.paging.positions[row], key_width = a.keys.x_row_step;
    const float* keys = a.keys.x + row * key_width;
    const float scale = a.keys.weight ? inverse_rms(a.keys, keys) : 0.0f;
    const auto value = [&](int column) {
        if (column < a.keys.width) return keys[column] * (scale * a.keys.weight[column]);
        if (column < key_width) return rotated(a.rotation, keys, column, position);
        return a.values[row * (a.paging.cache_width - key_width) + column - key_width];
    };
    uint32_t* out = reinterpret_cast<uint32_t*>(cache_row(a.paging, row, position));
    for (int i = threadIdx.x; i < a.paging.cache_width / 2; i += ROW_THREADS)
        out[i] = pack_halves(value(2 * i), value(2 * i + 1));
}

// A chain's sums of values, then its largest score and its total weight.
DEVICE float* partial(const AttendArguments& a, int slab_row, int head, int chain) {
    return a.partials +
           ((size_t(slab_row) * a.heads + head) * a.live_chains + chain) * (a.value_width + 2);
}

// The softmax over the chains that have been merged so far.
struct Merged {
    float largest = -INFINITY, total = 0.0f;

    // Returns the factors for the sums so far and for the chain's.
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

// Shared memory: queries [16][columns]; two tiles [32][columns]; scores [16][32].
struct Attend {
    static constexpr int WARPS = ATTEND_THREADS / WARP, STRIPS = ATTEND_MAX_VALUE / 16 / WARPS;
    const AttendArguments& a;
    int row, end, cached_head, value_start, step;

    METHOD uint16_t* queries() const { return reinterpret_cast<uint16_t*>(shared_memory()); }
    METHOD uint16_t* tile(int index) const {
        return queries() + (MMA_ROWS + index % 2 * ATTEND_TOKENS) * step;
    }
    METHOD float* scores() const {
        return reinterpret_cast<float*>(tile(1) + ATTEND_TOKENS * step);
    }
    METHOD bool is_seen(int position) const {
        return position >= a.paging.first_position && position < end;
    }

    // Where the chain goes on after the tile at `position`.
    METHOD int following(int position) const {
        position += ATTEND_TOKENS;
        return position % a.chunk_tokens ? position : position + (a.chains - 1) * a.chunk_tokens;
    }

    // Rows beyond the last head repeat it.
    METHOD void load_queries(int first_head, int heads) const {
        const Rotation& r = a.rotation;
        const int plain = a.key_width - r.width, quads = plain / 4;
        const auto head = [&](int h) {
            return size_t(row) * a.heads + first_head + min(h, heads - 1);
        };
        const auto load = [&](int i) {
            return quad_at(a.absorbed + head(i / quads) * plain, i % quads);
        };
        in_batches<8>(threadIdx.x, ATTEND_THREADS, MMA_ROWS * quads, load, [&](int i, float4 q) {
            reinterpret_cast<uint2*>(queries() + i / quads * step)[i % quads] = {
                pack_halves(q.x, q.y), pack_halves(q.z, q.w)};
        });
        const auto rotate = [&](int i) {
            const float* query = a.queries + head(2 * i / r.width) * r.head_width;
            const int column = r.head_width - r.width + 2 * i % r.width;
            return pack_halves(rotated(r, query, column, end - 1),
                               rotated(r, query, column + 1, end - 1));
        };
        in_batches<4>(threadIdx.x, ATTEND_THREADS, MMA_ROWS * r.width / 2, rotate,
                      [&](int i, uint32_t pair) {
                          *reinterpret_cast<uint32_t*>(queries() + 2 * i / r.width * step + plain +
                                                       2 * i % r.width) = pair;
                      });
    }

    // Rows that are not seen become zeroes: their weight is zero, but they might hold NaN.
    METHOD void start_tile(int index, int position) const {
        const auto find = [&](int token) {
            return cache_row(a.paging, row, min(position + token, end - 1));
        };
        in_batches<ATTEND_TOKENS / WARPS>(
            warp(), WARPS, ATTEND_TOKENS, find, [&](int token, const uint16_t* from) {
                for (int column = 8 * lane(); column < step - ATTEND_ROW_PADDING;
                     column += 8 * WARP) {
                    uint16_t* to = tile(index) + token * step + column;
                    const int source =
                        column < a.key_width
                            ? cached_head * a.key_width + column
                            : a.value_column + cached_head * a.value_width + column - a.key_width;
                    if (is_seen(position + token))
                        copy_async(to, from + source);
                    else
                        *reinterpret_cast<uint4*>(to) = {};
                }
            });
    }

    // Each warp scores eight tokens.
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
                is_seen(position + token) ? (sums[0][i] + sums[1][i]) * a.scale : -INFINITY;
            scores()[(lane() / 4 + i / 2 * 8) * ATTEND_SCORE_STEP + token] = score;
        }
    }

    // Every warp works out all the weights, and adds its own strips of 16 value columns.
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

// Grid: the chains or 1, tiles of 16 heads, rows of the slab.
KERNEL(attend, ATTEND_THREADS, AttendArguments) {
    const int row = a.first_row + blockIdx.z, group = a.heads / a.cached_heads,
              head_tiles = divide_up(group, MMA_ROWS);
    const int cached_head = blockIdx.y / head_tiles, skipped = blockIdx.y % head_tiles * MMA_ROWS;
    const int first_head = cached_head * group + skipped, heads = min(MMA_ROWS, group - skipped);
    const int value_start = a.value_column > 0 ? a.key_width : 0;
    const int step = max(a.key_width, value_start + a.value_width) + ATTEND_ROW_PADDING;
    const Attend block = {a, row, a.paging.positions[row] + 1, cached_head, value_start, step};
    const int chains = min(a.chains, divide_up(block.end, a.chunk_tokens));
    if (int(blockIdx.x) >= chains) return;

    Merged merged[2];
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
                result = Merged::join(result, sums[i / 4][i / 2 % 2][2 * half + i % 2], factors);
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

// Grid: heads, rows of the slab. Shared memory: each chain's largest score and total.
KERNEL(merge_chains, ATTEND_MAX_VALUE, AttendArguments) {
    const size_t row = a.first_row + blockIdx.y;
    const int chains = min(a.chains, a.paging.positions[row] / a.chunk_tokens + 1);
    float2* softmax = reinterpret_cast<float2*>(shared_memory());
    for (int chain = threadIdx.x; chain < chains; chain += blockDim.x) {
        softmax[chain] = *reinterpret_cast<const float2*>(
            partial(a, blockIdx.y, blockIdx.x, chain) + a.value_width);
    }
    __syncthreads();
    Merged merged;
    float sum = 0.0f;
    const auto load = [&](int chain) {
        return partial(a, blockIdx.y, blockIdx.x, chain)[threadIdx.x];
    };
    in_batches<16>(0, 1, chains, load, [&](int chain, float value) {
        sum = Merged::join(sum, value, merged.add(softmax[chain].x, softmax[chain].y));
    });
    a.out[(row * a.heads + blockIdx.x) * a.value_width + threadIdx.x] = sum * (1.0f / merged.total);
}
