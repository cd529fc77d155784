// Finding and reading rows of the paged cache, and RoPE.
#pragma once

#include "block.cuh"

constexpr int Q8_0_BYTES = 2 + GROUP;

DEVICE int cache_index(const Paging& paging, int row, int position) {
    return paging.pages[paging.tables[row] + position / PAGE_TOKENS] * PAGE_TOKENS +
           position % PAGE_TOKENS;
}

DEVICE char* cache_row(const Paging& paging, int index) {
    return paging.cache + size_t(index) * paging.row_bytes;
}

// A row's position, counted from the first.
DEVICE int age(const Paging& paging, int row) {
    return paging.positions[row] - paging.first_position;
}

DEVICE int* selected(const Paging& paging, size_t row) {
    return paging.selection + row * (paging.sinks + paging.most_selected);
}

// Where the positions, or the selected rows, that a row attends to end.
DEVICE int end_of_seen(const Paging& paging, int row) {
    if (!paging.selection) return paging.positions[row] + 1;
    return paging.sinks + min(age(paging, row) + 1, paging.most_selected);
}

// Eight values of a row, from a column that is a multiple of eight.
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

// Value `column` of consecutive heads, after RoPE. `value(column)` gives one from before.
template <class Values>
DEVICE float rotated(const Rotation& r, Values value, int column, int age) {
    const int i = column % r.head_width - (r.head_width - r.width), half = r.width / 2;
    if (i < 0) return value(column);
    const bool is_first = r.pairs_adjacent ? i % 2 == 0 : i < half;
    const int distance = r.pairs_adjacent ? 1 : half;
    // Whole turns are taken off in double precision, since angles reach the context's length.
    const double turns =
        double(age * r.frequencies[r.pairs_adjacent ? i / 2 : i % half]) * 0.15915494309189535;
    float sine, cosine;
    sincospif(2.0f * float(turns - rint(turns)), &sine, &cosine);
    const float partner = is_first ? -value(column + distance) : value(column - distance);
    return (value(column) * cosine + partner * sine) * r.magnitude;
}
