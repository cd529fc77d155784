// For routed experts that are kept in host memory. Both kernels only move data, and are bound by
// memory.
#include "block.cuh"

// For quantised weights. In either layout a field lies side by side for all rows of a panel, but
// the CPU's panels have fewer rows. Rows past its last panel become zeroes.
DEVICE uint32_t word_of_panels(const RegroupArguments& a, const char* from, uint32_t at) {
    const uint32_t block = at / (a.block_bytes * PANEL), place = at % (a.block_bytes * PANEL);
    const FieldPlace field = a.fields[place / PANEL];
    const uint32_t in_field = place - field.start * PANEL, run = a.lanes * field.bytes;
    const uint32_t panel = block / a.blocks * (PANEL / a.lanes) + in_field / run;
    const uint32_t source =
        ((panel * a.blocks + block % a.blocks) * a.block_bytes + field.start) * a.lanes;
    if (source >= uint32_t(a.from_bytes)) return 0;
    return *reinterpret_cast<const uint32_t*>(from + source + in_field % run);
}

// For float weights, which the GPU reads row by row.
DEVICE uint32_t word_of_rows(const RegroupArguments& a, const char* from, uint32_t at) {
    const uint32_t block = at / a.block_bytes, place = at % a.block_bytes, row = block / a.blocks;
    from += (row / a.lanes * a.blocks + block % a.blocks) * a.block_bytes * a.lanes;
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const FieldPlace field = a.fields[place + i];
        const uint32_t source = field.start * (a.lanes - 1) + row % a.lanes * field.bytes + place;
        word |= uint32_t(uint8_t(from[source + i])) << 8 * i;
    }
    const bool is_scaled = place == 0 && a.first_word_factor != 1.0f;
    return is_scaled ? __float_as_uint(__uint_as_float(word) * a.first_word_factor) : word;
}

// Turns a stack of matrices from the CPU back end's layout into that of formats.cuh.
// Grid: [runs of REGROUP_BLOCK_BYTES, matrices].
KERNEL(regroup, ROW_THREADS, RegroupArguments) {
    const char* from = a.from + size_t(blockIdx.y) * a.from_bytes;
    char* to = a.to + size_t(blockIdx.y) * a.to_bytes;
    const int end = min(a.to_bytes, (blockIdx.x + 1) * REGROUP_BLOCK_BYTES);
#pragma unroll 4
    for (int at = blockIdx.x * REGROUP_BLOCK_BYTES + 4 * threadIdx.x; at < end;
         at += 4 * ROW_THREADS) {
        *reinterpret_cast<uint32_t*>(to + at) =
            a.is_quantized ? word_of_panels(a, from, at) : word_of_rows(a, from, at);
    }
}

// Puts the CPU's sum of a row's routed experts in the place of the first, and zeroes in the places
// of any others. Grid: [rows, parts].
KERNEL(place_sums, ROW_THREADS, PlaceSumsArguments) {
    const size_t row = blockIdx.x;
    float4* to = reinterpret_cast<float4*>(a.out + row * a.out_row_step + blockIdx.y * a.hidden);
    for (int i = threadIdx.x; i < a.hidden / 4; i += ROW_THREADS)
        to[i] = blockIdx.y == 0 ? float4_at(a.sums + row * a.hidden, i) : float4{};
}
