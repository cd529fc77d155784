// Which queries and positions a block of attention takes. attention.cu explains the words.
#pragma once

#include "kv_cache.cuh"

// Grid: [row tiles, chains, KV heads * head tiles].
struct AttendWork {
    int first_row, kv_head, first_head, heads, queries;
    // The block's first position, and the end of its last row's context within the launch.
    int first, end;

    METHOD AttendWork(const AttendArguments& a, int most_queries) {
        const int group = a.heads / a.kv_heads, head_tiles = divide_up(group, most_queries);
        const int skipped = blockIdx.z % head_tiles * most_queries;
        const int end_row = a.row_tiles[blockIdx.x + 1];
        first_row = a.row_tiles[blockIdx.x];
        kv_head = blockIdx.z / head_tiles;
        first_head = kv_head * group + skipped;
        heads = min(most_queries, group - skipped);
        queries = (end_row - first_row) * heads;
        first = a.start + blockIdx.y * a.chunk_tokens;
        end = min(visible_count(a.paging, end_row - 1), a.end);
    }

    METHOD int row(int query) const { return first_row + query / heads; }

    // The query's place in an array of [rows, heads].
    METHOD size_t place(const AttendArguments& a, int query) const {
        return size_t(row(query)) * a.heads + first_head + query % heads;
    }
};

// The start of the chain's next tile, after the one at `position`.
DEVICE int after_tile(const AttendArguments& a, int position, int tile_tokens) {
    position += tile_tokens;
    const bool ends_chunk = (position & (a.chunk_tokens - 1)) == 0;
    return ends_chunk ? position + (a.chains - 1) * a.chunk_tokens : position;
}
