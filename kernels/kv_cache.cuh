// Addressing and reading the paged KV cache, and RoPE.
#pragma once

#include "block.cuh"

constexpr int Q8_0_BYTES = 2 + GROUP;

// The cache row that holds `position` of the sequence that `row` belongs to.
DEVICE int cache_index(const Paging& paging, int row, int position) {
    return paging.pages[paging.tables[row] + position / PAGE_TOKENS] * PAGE_TOKENS +
           position % PAGE_TOKENS;
}

DEVICE char* cache_row(const Paging& paging, int index) {
    return paging.cache + size_t(index) * paging.row_bytes;
}

// A row's position, counted from `first_position`.
DEVICE int relative_position(const Paging& paging, int row) {
    return paging.positions[row] - paging.first_position;
}

// The list of cache rows that `row` attends to under sparse attention.
DEVICE int* selected(const Paging& paging, size_t row) {
    return paging.selection + row * (paging.sinks + paging.most_selected);
}

// How many cache rows a row attends to.
DEVICE int visible_count(const Paging& paging, int row) {
    const int count = relative_position(paging, row) + 1;
    return paging.selection ? paging.sinks + min(count, paging.most_selected) : count;
}

// Dequantises eight values of a cache row. `column` must be a multiple of eight.
DEVICE Eight cached_eight(const Paging& paging, const char* row, int column) {
    Eight out;
    if (paging.is_q8_0) {
        const uint16_t* block =
            reinterpret_cast<const uint16_t*>(row + column / GROUP * Q8_0_BYTES);
        const float scale = half_to_float(block[0]);
#pragma unroll
        for (int i = 0; i < 8; i++)
            out.values[i] = scale * int8_t(block[1 + column % GROUP / 2 + i / 2] >> (i % 2 * 8));
        return out;
    }
    const uint4 raw = reinterpret_cast<const uint4*>(row)[column / 8];
    const uint32_t words[4] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
    for (int i = 0; i < 8; i++)
        out.values[i] = half_to_float(uint16_t(words[i / 2] >> (i % 2 * 16)));
    return out;
}

// Returns one column of a row of heads, after RoPE. `value(c)` must give column c before RoPE; it
// is also called for the other column of the rotated pair.
template <class Values>
DEVICE float rotated(const Rotation& r, Values value, int column, int relative_position) {
    const int i = column % r.head_width - r.start, half = r.width / 2;
    if (i < 0 || i >= r.width) return value(column);
    const bool is_first = r.pairs_adjacent ? i % 2 == 0 : i < half;
    const int distance = r.pairs_adjacent ? 1 : half;
    // The angle is reduced modulo 2π in double precision, since it can be as many radians as the
    // context has tokens.
    const double turns =
        double(relative_position * r.frequencies[r.pairs_adjacent ? i / 2 : i % half]) *
        0.15915494309189535;
    float sine, cosine;
    sincospif(2.0f * float(turns - rint(turns)), &sine, &cosine);
    const float partner = is_first ? -value(column + distance) : value(column - distance);
    return (value(column) * cosine + partner * sine) * r.magnitude;
}
