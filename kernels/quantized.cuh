// Weights with an integer code each. formats.cuh explains the members.
#pragma once

#include "records.cuh"

constexpr uint32_t LOW_BITS = 0x01010101;
// A special value of `Quantized`'s `ZERO` parameter: codes index a table of levels, as in IQ4_NL,
// and have no zero point.
constexpr int TABLE = -1;
// The type of a block's factor (ggml's `d`): an 8-bit exponent, an f16 or an f32. Each constant is
// also that type's size in bytes.
constexpr int EXPONENT = 1, HALF = 2, SINGLE = 4;

// Subtracts `zero` from each byte, with no borrow between bytes.
DEVICE uint32_t centre(uint32_t quad, uint32_t zero) {
    return ((quad | 0x80 * LOW_BITS) - zero * LOW_BITS) ^ 0x80 * LOW_BITS;
}

// Looks up eight nibbles in a table of 16 bytes. The first quad has the bytes' low nibbles.
DEVICE uint2 look_up(const int (&levels)[4], uint32_t codes) {
    const uint32_t within = codes & 0x77777777, which = (codes >> 1 & 0x44444444) | 0x32103210;
    uint32_t found[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        found[i] = pick_bytes(pick_bytes(levels[0], levels[1], within >> 16 * i),
                              pick_bytes(levels[2], levels[3], within >> 16 * i), which >> 16 * i);
    }
    return {pick_bytes(found[0], found[1], 0x6420), pick_bytes(found[0], found[1], 0x7531)};
}

// One field of a quantised block, for a lane's four rows. They lie side by side, so one load
// fetches them.
template <int BYTES>
struct Field {
    uint32_t words[BYTES];

    // The field lies `offset + constant` bytes into a row's block.
    DEVICE Field load(const char* block, uint32_t offset, int constant) {
        const char* from = block + (offset * PANEL + lane_g() * 4 * BYTES) + constant * PANEL;
        if constexpr (BYTES == 1) {
            return {{__ldg(reinterpret_cast<const uint32_t*>(from))}};
        } else if constexpr (BYTES == 2) {
            const uint2 q = __ldg(reinterpret_cast<const uint2*>(from));
            return {{q.x, q.y}};
        } else {
            const uint4 q = __ldg(reinterpret_cast<const uint4*>(from));
            return {{q.x, q.y, q.z, q.w}};
        }
    }

    // Has row r's field in its low bytes.
    METHOD uint32_t of(int r) const { return words[r * BYTES / 4] >> (r * BYTES % 4 * 8); }
};

// A weight is scale * level - offset. The second half's offset is `offset + more_offset`.
struct GroupFactors {
    float scale, second_scale, offset, more_offset;
};

// The unpacked weights of a group. With HAS_HALVES, each half of the group has its own scale, and
// lanes with t < 2 hold the first.
template <bool HAS_HALVES, bool MINS>
struct Int8Group {
    static constexpr int TILES = 2, ROWS = 4;
    uint32_t levels[TILES][4];
    GroupFactors factors[ROWS];

    // The dot products are exact integers, and each is scaled to f32 with two instructions.
    METHOD void add(float (&sums)[TILES][4], const Int8Record& x) const {
        const uint32_t in_first = !HAS_HALVES || lane_t() < 2 ? ~0u : 0;
        constexpr int BIAS = Int8Record::BIAS_BITS;
#pragma unroll
        for (int m = 0; m < TILES; m++) {
            int first[4] = {BIAS, BIAS, BIAS, BIAS}, second[4] = {BIAS, BIAS, BIAS, BIAS};
            mma_s8(first, levels[m], x.quads.x & in_first, x.quads.y & in_first);
            if (HAS_HALVES) mma_s8(second, levels[m], x.quads.x & ~in_first, x.quads.y & ~in_first);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const GroupFactors& w = factors[2 * m + i / 2];
                const Int8Record::Factors& item = x.factors[i % 2];
                float& sum = sums[m][i];
                sum = fmaf(item.times(first[i]), w.scale, sum);
                if (HAS_HALVES) sum = fmaf(item.times(second[i]), w.second_scale, sum);
                if (MINS) sum = fmaf(item.minus_sum, w.offset, sum);
                if (MINS && HAS_HALVES) sum = fmaf(item.minus_second_half, w.more_offset, sum);
            }
        }
    }

    METHOD Eight values(int r) const {
        const GroupFactors& w = factors[r];
        const bool is_second = HAS_HALVES && lane_t() >= 2;
        Eight out;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float level = int8_t(levels[r / 2][i / 4 * 2 + r % 2] >> (i % 4 * 8));
            out.values[i] = is_second ? w.second_scale * level - (w.offset + w.more_offset)
                                      : w.scale * level - w.offset;
        }
        return out;
    }
};

// Finds the blocks of a warp's panel. A matrix is [panels, blocks, fields, PANEL]: each field of a
// block is stored for 32 rows together.
template <int BLOCK_BYTES, int BLOCK_GROUPS>
struct Panel {
    const char* panel;

    // `first` starts a panel. The host has padded the last one.
    METHOD Panel(const char* matrix, int inputs, int first, int)
        : panel(matrix + size_t(first) * (inputs / GROUP / BLOCK_GROUPS) * BLOCK_BYTES) {}

    METHOD void prefetch_groups(int first, int count) const {
        constexpr int GROUP_BYTES = BLOCK_BYTES * PANEL / BLOCK_GROUPS;
#pragma unroll 1
        for (int at = lane() * PREFETCH_BYTES; at < count * GROUP_BYTES;
             at += WARP * PREFETCH_BYTES)
            prefetch(panel + (first * GROUP_BYTES + at));
    }

    // The block of group `first + ahead`.
    METHOD const char* block(uint32_t first, int ahead) const {
        return panel + size_t(first / BLOCK_GROUPS) * (BLOCK_BYTES * PANEL) +
               ahead / BLOCK_GROUPS * (BLOCK_BYTES * PANEL);
    }
};

// The layout of src/backend/cpu/kernels/quantized_layouts.rs, which explains the parameters and the
// words used here.
template <int BITS, int ZERO, int SCALES, bool MINS, int FACTOR, int BLOCK_GROUPS = SCALES ? 8 : 1,
          int FACTOR_AT = SCALES == 8 && MINS ? 16 : SCALES,
          int CODES_AT = FACTOR_AT + FACTOR + (MINS ? HALF : 0),
          class Base = Panel<CODES_AT + 4 * BITS * BLOCK_GROUPS, BLOCK_GROUPS>>
struct Quantized : Base {
    using Base::Base;
    using Record = Int8Record;
    using Narrow = Quantized;
    static constexpr int TILES = 2, ROWS = 4, LOW = BITS & ~1;
    static constexpr bool HAS_HALVES = SCALES == 16;
    using Group = Int8Group<HAS_HALVES, MINS>;
    // Q5_1 and MXFP4 take a few registers too many.
    static constexpr bool IS_LIGHT =
        !HAS_HALVES && !(BITS == 5 && MINS && !SCALES) && FACTOR != EXPONENT;
    // The words that hold a lane's two quads. For an odd width, the last has the top bits.
    static constexpr int WORDS = BITS == 6 ? 3 : BITS == 8 ? 2 : 1 + BITS % 2;

    static constexpr int RAW_WORDS = 4 * WORDS + FACTOR + (MINS ? HALF : 0) + FACTOR_AT / 8;

    struct Raw {
        Field<4> codes[WORDS];
        Field<FACTOR> factor;
        Field<HALF> min_factor;
        Field<1> first, second;  // the scales of both halves, or a scale and a minimum
    };

    METHOD Raw load(uint32_t first, int ahead) const {
        const char* block = this->block(first, ahead);
        const uint32_t within = first % BLOCK_GROUPS;
        const int more = ahead % BLOCK_GROUPS;
        const uint32_t own_word = BITS == 6 ? lane_t() / 2 * 3 : lane_t() * LOW / 4;
        Raw raw = {};
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            const bool is_top = BITS % 2 && i > 0;
            raw.codes[i] = Field<4>::load(block, 4 * (BITS * within + (is_top ? 0 : own_word)),
                                          CODES_AT + 4 * (BITS * more + (is_top ? BITS - 1 : i)));
        }
        raw.factor = Field<FACTOR>::load(block, 0, FACTOR_AT);
        if constexpr (MINS) raw.min_factor = Field<HALF>::load(block, 0, FACTOR_AT + FACTOR);
        constexpr int STEP = SCALES / 8;
        if constexpr (SCALES > 0) raw.first = Field<1>::load(block, STEP * within, STEP * more);
        if constexpr (FACTOR_AT == 16)
            raw.second = Field<1>::load(block, STEP * within, STEP * more + (HAS_HALVES ? 1 : 8));
        return raw;
    }

    // The codes of row r's quad 2t + j, a byte each.
    DEVICE uint32_t codes(const Raw& raw, int r, int j) {
        const auto word = [&](int i) { return raw.codes[i].of(r); };
        if constexpr (BITS == 8) {
            return word(j);
        } else if constexpr (BITS == 6) {
            const uint32_t spread = (word(0) >> 6 & 3 * LOW_BITS) | (word(1) >> 4 & 12 * LOW_BITS) |
                                    (word(2) >> 2 & 48 * LOW_BITS);
            return (lane_t() % 2 == 0 ? word(j) : j == 0 ? word(2) : spread) & 63 * LOW_BITS;
        } else {
            const int quad = 2 * lane_t() + j, shift = LOW == 4 ? 4 * j : quad * LOW % 8;
            const uint32_t low = word(0) >> shift & ((1u << LOW) - 1) * LOW_BITS;
            return BITS % 2 ? low | (word(WORDS - 1) >> quad & LOW_BITS) << LOW : low;
        }
    }

    // Row r's two quads as signed levels.
    DEVICE uint2 quads(const Raw& raw, int r, const int (&table)[4]) {
        const uint32_t a = codes(raw, r, 0), b = codes(raw, r, 1);
        if constexpr (ZERO == TABLE) {
            return look_up(table, raw.codes[0].of(r));
        } else {
            return ZERO ? uint2{centre(a, ZERO), centre(b, ZERO)} : uint2{a, b};
        }
    }

    DEVICE GroupFactors factors(const Raw& raw, int r) {
        const uint32_t bits = raw.factor.of(r);
        const float factor = FACTOR == HALF     ? half_to_float(uint16_t(bits))
                             : FACTOR == SINGLE ? __uint_as_float(bits)
                                                : __uint_as_float((bits & 255) << 23);
        float min_factor = 0.0f;
        int first = 1, second = 1;
        if constexpr (MINS) min_factor = half_to_float(uint16_t(raw.min_factor.of(r)));
        if constexpr (SCALES > 0) first = int8_t(raw.first.of(r));
        if constexpr (FACTOR_AT == 16) second = int8_t(raw.second.of(r));
        if constexpr (HAS_HALVES && MINS) {
            const int first_min = first >> 4 & 15, second_min = second >> 4 & 15;
            return {factor * (first & 15), factor * (second & 15), min_factor * first_min,
                    min_factor * (second_min - first_min)};
        } else {
            return {factor * first, factor * second, MINS ? min_factor * second : 0.0f, 0.0f};
        }
    }

    DEVICE Group unpack(const Raw& raw, const Codebook& codebook) {
        Group out;
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const uint2 levels = quads(raw, r, codebook.levels);
            out.levels[r / 2][r % 2] = levels.x, out.levels[r / 2][2 + r % 2] = levels.y;
            out.factors[r] = factors(raw, r);
        }
        return out;
    }
};
