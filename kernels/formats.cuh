// Reads quantised weights, which the host has repacked into the layout of
// src/backend/cpu/kernels/quantized_layouts.rs. That file explains the words used here.
//
// A matrix is [panels, blocks, fields, PANEL]: each field of a block is stored for 32 rows
// together. So a warp with one row to a lane makes coalesced loads.
#pragma once

#include "arguments.cuh"
#include "ptx.cuh"

// A group of 32 values as signed bytes, with what turns their dot product into a float. `factors`
// is
//   for activations: {scale, -(sum of all values), -(sum of the second half), 0}
//   for weights:     {scale, offset, second half's offset - offset, second half's scale}
struct alignas(16) Int8Record {
    uint32_t quads[8];
    float4 factors;
};
static_assert(sizeof(Int8Record) == INT8_RECORD_BYTES, "the host sizes buffers by this");

constexpr uint32_t LOW_BITS = 0x01010101;
// A special value of `PackedQuant`'s `ZERO` parameter: codes index a table of levels, as in IQ4_NL,
// and have no zero point.
constexpr int TABLE = -1;
// The type of a block's factor (ggml's `d`): an 8-bit exponent, an f16 or an f32. Each constant is
// also that type's size in bytes.
constexpr int EXPONENT = 1, HALF = 2, SINGLE = 4;

// Subtracts `zero` from each byte, with no borrow between bytes.
DEVICE uint32_t centre(uint32_t quad, uint32_t zero) {
    return ((quad | 0x80 * LOW_BITS) - zero * LOW_BITS) ^ 0x80 * LOW_BITS;
}

// Looks up the four nibbles in the low half of `codes` in a table of 16 bytes.
DEVICE uint32_t look_up(const int (&levels)[4], uint32_t codes) {
    const uint32_t low = __byte_perm(levels[0], levels[1], codes & 0x7777);
    const uint32_t high = __byte_perm(levels[2], levels[3], codes & 0x7777);
    return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
}

// One group of one row of weights, in registers. `load` and `unpack` are separate, so that the
// loads of many groups can be in flight at once. The parameters are those of the Rust
// `PackedQuant`.
template <int BITS, int ZERO, int SCALES, bool MINS, int FACTOR>
struct PackedQuant {
    static constexpr bool HAS_MINS = MINS, HAS_HALVES = SCALES == 16;
    // Groups that `matvec` loads at once: as many as fit in registers.
    static constexpr int BATCH = BITS == 4 && SCALES == 0 && !MINS ? 8 : 4;
    static constexpr int BLOCK_GROUPS = SCALES ? 8 : 1, LOW = BITS & ~1;
    static constexpr int FACTOR_AT = SCALES == 8 && MINS ? 16 : SCALES;
    static constexpr int CODES_AT = FACTOR_AT + FACTOR + (MINS ? HALF : 0);
    static constexpr int BLOCK_BYTES = CODES_AT + 4 * BITS * BLOCK_GROUPS;

    uint32_t words[BITS], factor_bits;
    uint16_t min_factor_bits;
    int8_t bytes[2];

    template <class T>
    DEVICE T field(const char* block, int row, int offset) {
        return __ldg(reinterpret_cast<const T*>(block + offset * PANEL) + row % PANEL);
    }

    METHOD void load(const char* matrix, int inputs, int row, int group) {
        const size_t index =
            size_t(row / PANEL) * (inputs / GROUP / BLOCK_GROUPS) + group / BLOCK_GROUPS;
        const char* block = matrix + index * BLOCK_BYTES * PANEL;
        const int g = group % BLOCK_GROUPS;
#pragma unroll
        for (int i = 0; i < BITS; i++)
            words[i] = field<uint32_t>(block, row, CODES_AT + 4 * (BITS * g + i));
        if constexpr (FACTOR == EXPONENT)
            factor_bits = uint32_t(field<uint8_t>(block, row, FACTOR_AT)) << 23;
        if constexpr (FACTOR == HALF) factor_bits = field<uint16_t>(block, row, FACTOR_AT);
        if constexpr (FACTOR == SINGLE) factor_bits = field<uint32_t>(block, row, FACTOR_AT);
        min_factor_bits = MINS ? field<uint16_t>(block, row, FACTOR_AT + FACTOR) : 0;
        bytes[0] = SCALES ? field<int8_t>(block, row, HAS_HALVES ? 2 * g : g) : 1;
        bytes[1] = FACTOR_AT == 16 ? field<int8_t>(block, row, HAS_HALVES ? 2 * g + 1 : 8 + g) : 1;
    }

    // Codes 4i to 4i + 3, a byte each.
    METHOD uint32_t codes(int i) const {
        if constexpr (BITS == 6) {
            const int at = i / 4 * 3;
            if (i % 4 < 3) return words[at + i % 4] & 63 * LOW_BITS;
            return (words[at] >> 6 & 3 * LOW_BITS) | (words[at + 1] >> 4 & 12 * LOW_BITS) |
                   (words[at + 2] >> 2 & 48 * LOW_BITS);
        } else {
            const uint32_t low = words[i * LOW / 8] >> (i * LOW % 8) & ((1u << LOW) - 1) * LOW_BITS;
            return BITS % 2 ? low | (words[BITS - 1] >> i & LOW_BITS) << LOW : low;
        }
    }

    // The same four weights as signed levels.
    METHOD uint32_t quad(int i, const int (&levels)[4]) const {
        if constexpr (ZERO == TABLE) {
            const uint32_t pair =
                BITS == 4 ? words[i / 2 % BITS] : codes(i & ~1) | codes(i | 1) << 4;
            return __byte_perm(look_up(levels, pair), look_up(levels, pair >> 16),
                               i % 2 ? 0x7531 : 0x6420);
        } else {
            return ZERO ? centre(codes(i), ZERO) : codes(i);
        }
    }

    METHOD Int8Record unpack(const int (&levels)[4]) const {
        Int8Record out;
#pragma unroll
        for (int i = 0; i < 8; i++) out.quads[i] = quad(i, levels);
        const float factor =
            FACTOR == HALF ? half_to_float(uint16_t(factor_bits)) : __uint_as_float(factor_bits);
        const float min_factor = MINS ? half_to_float(min_factor_bits) : 0.0f;
        if constexpr (HAS_HALVES && MINS) {
            const int first = bytes[0] >> 4 & 15, second = bytes[1] >> 4 & 15;
            out.factors = {factor * (bytes[0] & 15), min_factor * first,
                           min_factor * (second - first), factor * (bytes[1] & 15)};
        } else {
            out.factors = {factor * bytes[0], min_factor * bytes[1], 0.0f, factor * bytes[1]};
        }
        return out;
    }
};
