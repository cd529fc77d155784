// Quantised weights, in the panels of src/backend/cpu/kernels/layouts.rs with 32 rows to a panel.
// A field of all 32 lies together, so a warp whose lanes are the rows reads whole cache lines.
#pragma once

#include "arguments.cuh"
#include "ptx.cuh"

// A group of 32 values as signed bytes. For activations, `factors` holds the scale and minus the
// values' sum. For weights it holds the scale, then Q4_K's offset or Q6_K's second scale.
struct alignas(16) Int8Record {
    uint32_t quads[8];
    float2 factors;
};
static_assert(sizeof(Int8Record) == INT8_RECORD_BYTES, "the host sizes buffers by this");

constexpr uint32_t LOW_BITS = 0x01010101;

// Subtracts `zero` from each byte.
DEVICE uint32_t centre(uint32_t quad, uint32_t zero) {
    return ((quad | 0x80 * LOW_BITS) - zero * LOW_BITS) ^ 0x80 * LOW_BITS;
}

// IQ4_NL's levels for the four nibbles in the low half of `codes`.
DEVICE uint32_t iq4_nl_levels(uint32_t codes) {
    const uint32_t negative = __byte_perm(0xbfad9881, 0xf6eaddcf, codes & 0x7777);
    const uint32_t positive = __byte_perm(0x26190d01, 0x71594535, codes & 0x7777);
    return __byte_perm(negative, positive, 0x3210 | (codes & 0x8888) >> 1);
}

// One group of one row. Loading is apart from unpacking, so that many loads can be in flight.
template <int FORMAT>
struct QuantizedGroup {
    static constexpr bool IS_K = FORMAT == FORMAT_Q4_K || FORMAT == FORMAT_Q6_K;
    static constexpr int BLOCK_GROUPS = IS_K ? 8 : 1;
    static constexpr int WORDS = FORMAT == FORMAT_Q8_0   ? 8
                                 : FORMAT == FORMAT_Q6_K ? 6
                                 : FORMAT == FORMAT_Q5_0 ? 5
                                                         : 4;
    static constexpr int SCALE_BYTES = (IS_K ? 16 : 0) + (FORMAT == FORMAT_Q4_K ? 4 : 2);
    static constexpr int WORDS_AT = IS_K ? SCALE_BYTES : 0;
    static constexpr int SCALE_AT = IS_K ? 16 : 4 * WORDS;
    static constexpr int BLOCK_BYTES = 4 * WORDS * BLOCK_GROUPS + SCALE_BYTES;

    uint32_t words[WORDS];
    uint16_t halves[2];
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
        for (int i = 0; i < WORDS; i++)
            words[i] = field<uint32_t>(block, row, WORDS_AT + 4 * (WORDS * g + i));
        halves[0] = field<uint16_t>(block, row, SCALE_AT);
        if (FORMAT == FORMAT_Q4_K) halves[1] = field<uint16_t>(block, row, SCALE_AT + 2);
#pragma unroll
        for (int i = 0; i < (IS_K ? 2 : 0); i++) {
            bytes[i] = field<int8_t>(block, row, FORMAT == FORMAT_Q4_K ? g + 8 * i : 2 * g + i);
        }
    }

    METHOD uint32_t quad(int i) const {
        if constexpr (FORMAT == FORMAT_Q8_0) {
            return words[i];
        } else if constexpr (FORMAT == FORMAT_Q6_K) {
            const int at = i / 4 * 3;
            if (i % 4 < 3) return centre(words[at + i % 4] & 63 * LOW_BITS, 32);
            return centre((words[at] >> 6 & 3 * LOW_BITS) | (words[at + 1] >> 4 & 12 * LOW_BITS) |
                              (words[at + 2] >> 2 & 48 * LOW_BITS),
                          32);
        } else if constexpr (FORMAT == FORMAT_IQ4_NL) {
            return __byte_perm(iq4_nl_levels(words[i / 2]), iq4_nl_levels(words[i / 2] >> 16),
                               i % 2 ? 0x7531 : 0x6420);
        } else {
            const uint32_t nibbles = words[i / 2] >> (i % 2 * 4) & 15 * LOW_BITS;
            if (FORMAT == FORMAT_Q5_0)
                return centre(nibbles | (words[WORDS - 1] >> i & LOW_BITS) << 4, 16);
            return FORMAT == FORMAT_Q4_0 ? centre(nibbles, 8) : nibbles;
        }
    }

    METHOD Int8Record unpack() const {
        Int8Record out;
#pragma unroll
        for (int i = 0; i < 8; i++) out.quads[i] = quad(i);
        const float scale = half_to_float(halves[0]);
        out.factors = {IS_K ? scale * bytes[0] : scale, 0.0f};
        if (IS_K)
            out.factors.y = (FORMAT == FORMAT_Q4_K ? half_to_float(halves[1]) : scale) * bytes[1];
        return out;
    }
};
