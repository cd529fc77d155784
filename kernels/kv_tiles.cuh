// Streams a context from the KV cache through shared memory, in tiles of f16 values.
#pragma once

#include "kv_cache.cuh"

// The cache rows that a row attends to, numbered from 0. They are found through a table of runs,
// each of 2^shift cache rows.
struct Context {
    const int* table;
    uint32_t shift, offset, run_rows;

    // Under sparse attention, the table is the row's list. If `pages` is null, the cache is
    // contiguous from position `start`. The table is then a dummy, read only to avoid a branch.
    METHOD Context(const Paging& p, int row, int start) {
        static_assert(PAGE_TOKENS == 1 << 4);
        if (p.selection) {
            table = selected(p, row), shift = 0, offset = 0, run_rows = 1;
        } else if (p.pages) {
            table = p.pages + p.tables[row], shift = 4, offset = p.first_position, run_rows = 16;
        } else {
            table = p.tables, shift = 31, offset = -start, run_rows = 0;
        }
    }

    METHOD uint32_t cache_index(uint32_t position) const {
        const uint32_t at = position + offset;
        return __ldg(table + (at >> shift)) * run_rows + (at & ((1u << shift) - 1));
    }
};

// The keys or the values of one head: where they start in cache row 0, and their width, which may
// be below the shape's.
struct HeadPart {
    const char* start;
    int width;

    METHOD HeadPart(const Paging& paging, int column, int width)
        : start(paging.cache + (paging.is_q8_0 ? column / GROUP * Q8_0_BYTES : 2 * column)),
          width(width) {}
};

struct KvSource {
    Context context;
    HeadPart keys, values;
    uint32_t row_bytes;
    // Later positions repeat this one. They get no weight, but their cache rows might hold NaN.
    int last;
};

// A row of a tile is [key | value], or for a latent shape the key alone. A few lanes copy each
// position, so a page is looked up once for hundreds of bytes.
//
// An f16 cache is copied straight into the tile, and the two buffers take turns. A Q8_0 cache is
// copied into the second buffer as it lies, and dequantised from there into the first.
template <AttendShape SHAPE>
struct KvTiles {
    static constexpr int THREADS = SHAPE.queries / MMA_ROWS * SHAPE.parts * WARP;
    static constexpr int LANES = SHAPE.key > 64 ? 8 : 4;
    static constexpr int PASS_TOKENS = THREADS / LANES, PASSES = SHAPE.tokens / PASS_TOKENS;
    static constexpr int VALUE_AT = SHAPE.is_latent ? 0 : SHAPE.key;
    static constexpr int STEP = SHAPE.key + (SHAPE.is_latent ? 0 : SHAPE.value) + KV_TILE_PADDING;
    static constexpr int TILE_VALUES = SHAPE.tokens * STEP;

    const KvSource& source;
    // For each of the thread's tokens, its cache row in the tile that is copied next, and in the
    // one that was copied last.
    uint32_t found[PASSES] = {}, copied[PASSES] = {};
    int buffer = 0;

    DEVICE int bytes_of(int width) {
        return SHAPE.is_q8_0 ? width / GROUP * Q8_0_BYTES : 2 * width;
    }

    DEVICE uint16_t* own_row(int buffer, int pass) {
        return reinterpret_cast<uint16_t*>(after_header()) + buffer * TILE_VALUES +
               threadIdx.x / LANES * STEP + pass * PASS_TOKENS * STEP;
    }

    // Starts on the tiles at `first` and `second`.
    METHOD void begin(int first, int second) {
        find(first);
        start_copies();
        find(second);
    }

    // Waits for the next tile and returns it. Meanwhile, the tile at `next` is copied if it exists,
    // and the cache rows of the one `after_next` are looked up.
    METHOD const uint16_t* advance(int next, int after_next) {
        const uint16_t* tile = reinterpret_cast<uint16_t*>(after_header()) + buffer * TILE_VALUES;
        wait_for_copies();
        __syncthreads();
        if constexpr (SHAPE.is_q8_0) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                dequantize<SHAPE.key>(source.keys, pass, 0);
                if constexpr (!SHAPE.is_latent)
                    dequantize<SHAPE.value>(source.values, pass, VALUE_AT);
            }
            __syncthreads();
        } else {
            buffer ^= 1;
        }
        if (next <= source.last) start_copies();
        find(after_next);
        return tile;
    }

    METHOD void find(int position) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            found[pass] = source.context.cache_index(
                min(position + pass * PASS_TOKENS + threadIdx.x / LANES, source.last));
    }

    METHOD void start_copies() {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            copied[pass] = found[pass];
            copy<SHAPE.key>(source.keys, pass, 0);
            if constexpr (!SHAPE.is_latent) copy<SHAPE.value>(source.values, pass, VALUE_AT);
        }
    }

    // Q8_0 blocks are not aligned, so their copy starts up to 14 bytes early.
    METHOD int early_bytes(HeadPart part, int pass) const {
        return SHAPE.is_q8_0
                   ? (uint32_t(uintptr_t(part.start)) + copied[pass] * source.row_bytes) % 16
                   : 0;
    }

    // Columns from the part's width up to MOST become zeroes.
    template <int MOST>
    METHOD void copy(HeadPart part, int pass, int column) const {
        const int skipped = threadIdx.x % LANES * 16 - early_bytes(part, pass);
        const char* from = part.start + skipped + size_t(copied[pass]) * source.row_bytes;
        uint16_t* to = own_row(SHAPE.is_q8_0 ? 1 : buffer, pass) + column + threadIdx.x % LANES * 8;
#pragma unroll
        for (int at = 0; at < bytes_of(MOST) + (SHAPE.is_q8_0 ? 14 : 0); at += 16 * LANES)
            copy_async(to + at / 2, from + at, at < bytes_of(part.width) - skipped);
    }

    template <int MOST>
    METHOD void dequantize(HeadPart part, int pass, int column) const {
        const int own = threadIdx.x % LANES;
        const uint16_t* blocks =
            own_row(1, pass) + column + early_bytes(part, pass) / 2 + own / 4 * (Q8_0_BYTES / 2);
#pragma unroll
        for (int first = 0; first < MOST; first += 8 * LANES) {
            const uint16_t* block = blocks + first / GROUP * (Q8_0_BYTES / 2);
            const uint32_t scales = block[0] * (first < part.width - 8 * own ? 0x10001u : 0);
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                // From int8 to f16 without a slow `cvt`: the high byte 0x64 and the low byte
                // `code ^ 0x80` make the f16 1152 + code.
                const uint32_t biased =
                    pick_bytes(block[1 + own % 4 * 4 + i] ^ 0x648080, 0, 0x2120);
                pairs[i] = multiply_halves(subtract_halves(biased, 0x64806480), scales);
            }
            *reinterpret_cast<uint4*>(own_row(0, pass) + column + first + 8 * own) = {
                pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }
};
