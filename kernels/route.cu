// MoE routing in one launch, in f32: the router's logits, each row's top-k experts, and the items
// (a row with one of its experts) sorted by expert into tiles for `matvec` or `gemm`. Nothing is
// read back to the host.
//
// Each block computes some experts' logits for a run of eight rows. Of the blocks that share a run,
// the last to finish chooses the top-k experts for its rows. When that is done for all runs, the
// block that finished last sorts the items. With few rows, the latency of these three phases bounds
// the speed. The order of items within an expert varies from run to run, which changes no result.
//
// Grid: [shares of the experts, runs of rows]. Shared memory: [warps, scores | merits, experts].
#include "block.cuh"

DEVICE void router_logits(const RouteArguments& a, int expert, int first_row, int rows) {
    const float4* weights = reinterpret_cast<const float4*>(a.router + size_t(expert) * a.hidden);
    float sums[ROUTE_ROWS] = {};
    in_batches<8>(
        threadIdx.x, ROW_THREADS, a.hidden / 4, [&](int i) { return __ldg(weights + i); },
        [&](int i, float4 w) {
#pragma unroll
            for (int r = 0; r < ROUTE_ROWS; r++) {
                if (r >= rows) break;
                const float4 x = float4_at(a.x + size_t(first_row + r) * a.hidden, i);
                sums[r] = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sums[r]))));
            }
        });
#pragma unroll
    for (int r = 0; r < ROUTE_ROWS; r++) {
        if (r >= rows) break;
        const float logit = sum_block(sums[r]);
        if (threadIdx.x == 0) a.logits[(first_row + r) * a.expert_count + expert] = logit;
    }
}

// One row's scores, in the warp's own shared memory. The whole warp must construct it.
struct Scores {
    const RouteArguments& a;
    // The softmax or the sigmoids of the logits.
    float* scores;
    // The biased scores, by which experts are chosen. Minus infinity rules an expert out.
    float* merits;

    METHOD Scores(const RouteArguments& a, int row)
        : a(a),
          scores(reinterpret_cast<float*>(shared_memory()) + 2 * warp() * a.expert_count),
          merits(scores + a.expert_count) {
        float largest = -INFINITY, total = 0.0f;
        const auto load = [&](int e) {
            return float2{__ldcg(a.logits + row * a.expert_count + e), a.bias[e]};
        };
        __syncwarp();
        in_batches<4>(lane(), WARP, a.expert_count, load, [&](int e, float2 logit_and_bias) {
            scores[e] = logit_and_bias.x, merits[e] = logit_and_bias.y;
            largest = fmaxf(largest, scores[e]);
        });
        if (a.is_softmax) {
            largest = max_lanes(largest, WARP);
            for (int e = lane(); e < a.expert_count; e += WARP) total += expf(scores[e] - largest);
            total = sum_lanes(total);
        }
        for (int e = lane(); e < a.expert_count; e += WARP) {
            scores[e] = a.is_softmax ? expf(scores[e] - largest) / total : sigmoid(scores[e]);
            // `fmaxf` makes NaN finite, so that even a row of NaN chooses experts that exist.
            merits[e] = fmaxf(scores[e] + merits[e], -1e30f);
        }
        __syncwarp();
    }

    // A mask of the groups of experts that may be chosen from. Lane g scores group g.
    METHOD uint32_t kept_groups() const {
        const int size = a.expert_count / a.groups, own = min(lane(), a.groups - 1);
        float best = -INFINITY, second = -INFINITY;
        for (int e = own * size; e < (own + 1) * size; e++) {
            second = fmaxf(second, fminf(best, merits[e]));
            best = fmaxf(best, merits[e]);
        }
        if (a.counts_two) best += second;
        int better = 0;
        for (int g = 0; g < a.groups; g++) {
            const float other = __shfl_sync(~0u, best, g);
            better += other > best || (other == best && g < own);
        }
        return sum_lanes(uint32_t(lane() == own && better < a.kept_groups) << lane());
    }
};

// Top-k for one row, by one warp: best first, with ties to the lower number. Lane j keeps choice j.
DEVICE void choose_experts(const RouteArguments& a, int row) {
    const Scores scores(a, row);
    if (a.groups) {
        const uint32_t kept = scores.kept_groups();
        __syncwarp();
        for (int e = lane(); e < a.expert_count; e += WARP) {
            if (!(kept >> (e / (a.expert_count / a.groups)) & 1)) scores.merits[e] = -INFINITY;
        }
    }
    int own_expert = 0;
    for (int j = 0; j < a.chosen; j++) {
        float best = -INFINITY;
        int expert = ROUTE_MAX_EXPERTS;
        for (int e = lane(); e < a.expert_count; e += WARP) {
            if (scores.merits[e] > best) best = scores.merits[e], expert = e;
        }
        for (int distance = 1; distance < WARP; distance *= 2) {
            const float other_best = exchange(best, distance);
            const int other = exchange(expert, distance);
            if (other_best > best || (other_best == best && other < expert))
                best = other_best, expert = other;
        }
        if (expert % WARP == lane()) scores.merits[expert] = -INFINITY;
        if (j == lane()) own_expert = expert;
    }
    const float score = lane() < a.chosen ? scores.scores[own_expert] : 0.0f;
    const float total = sum_lanes(score) + 1e-20f;
    if (lane() >= a.chosen) return;
    a.experts[row * a.chosen + lane()] = own_expert;
    a.factors[row * a.chosen + lane()] = score * (a.normalize ? a.scale / total : a.scale);
}

// An inclusive prefix sum over the warp.
DEVICE int running_sum(int x) {
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int before = __shfl_sync(~0u, x, max(lane() - distance, 0));
        if (lane() >= distance) x += before;
    }
    return x;
}

// A counting sort of the items into `order`, with each expert's run cut into `tiles`. The host has
// sized `tiles` for the worst case; those that are left over get no items.
DEVICE void sort_by_expert(const RouteArguments& a) {
    int* places = reinterpret_cast<int*>(shared_memory());
    const int items = a.rows * a.chosen;
    for (int e = threadIdx.x; e < a.expert_count; e += ROW_THREADS) places[e] = 0;
    __syncthreads();
    const auto expert = [&](int i) { return __ldcg(a.experts + i); };
    in_batches<8>(threadIdx.x, ROW_THREADS, items, expert,
                  [&](int, int e) { atomicAdd(&places[e], 1); });
    __syncthreads();
    if (warp() == 0) {
        int items_before = 0, tiles_before = 0;
        for (int e = lane(); e - lane() < a.expert_count; e += WARP) {
            const int count = e < a.expert_count ? places[e] : 0,
                      tiles = divide_up(count, a.tile_items);
            const int end = items_before + running_sum(count),
                      end_tile = tiles_before + running_sum(tiles);
            if (e < a.expert_count) places[e] = end - count;
            for (int t = 0; t < tiles; t++) {
                a.tiles[end_tile - tiles + t] = {e, end - count + t * a.tile_items,
                                                 min(a.tile_items, count - t * a.tile_items)};
            }
            items_before = __shfl_sync(~0u, end, WARP - 1);
            tiles_before = __shfl_sync(~0u, end_tile, WARP - 1);
        }
        for (int t = tiles_before + lane(); t < a.tile_count; t += WARP) a.tiles[t] = {};
    }
    __syncthreads();
    in_batches<8>(threadIdx.x, ROW_THREADS, items, expert,
                  [&](int i, int e) { a.order[atomicAdd(&places[e], 1)] = i; });
}

KERNEL(route, ROW_THREADS, RouteArguments) {
    const int first_row = blockIdx.y * ROUTE_ROWS, rows = min(ROUTE_ROWS, a.rows - first_row);
    for (int expert = blockIdx.x; expert < a.expert_count; expert += gridDim.x)
        router_logits(a, expert, first_row, rows);
    if (!is_last_block(&a.counters[1 + blockIdx.y], gridDim.x)) return;
    for (int r = warp(); r < rows; r += warps()) choose_experts(a, first_row + r);
    __syncthreads();
    if (gridDim.y == 1 || is_last_block(&a.counters[0], gridDim.y)) sort_by_expert(a);
}
