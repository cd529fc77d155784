// The IQ1, IQ2 and IQ3 formats, in the layout of src/backend/cpu/kernels/lattice_layouts.rs, which
// explains its fields. A lane's eight columns are one point of the grid, or in IQ3 two. The grid
// has at most 4 kB, so it stays in the L1 cache.
#pragma once

#include "quantized.cuh"

// How a format stores signs: one for each weight; seven for eight weights, with even parity; one
// for eight weights; or one for 32.
enum class Signs { EACH, EVEN, ONE_FOR_8, ONE_FOR_32 };

// The sizes of the fields, for so many POINTS and SCALES in a group.
template <int POINTS, int INDEX_BITS, Signs SIGNS, int SCALES>
struct LatticeFields {
    static constexpr int HIGH_BITS = INDEX_BITS - 8, FREE_BITS = SIGNS == Signs::EVEN ? 4 : 0;
    static constexpr int SHARED_SIGNS = SIGNS == Signs::ONE_FOR_8 ? 4 : SIGNS == Signs::ONE_FOR_32;
    static constexpr int SCALE_BITS = SHARED_SIGNS ? 3 : 4, SCALES_AT = POINTS * HIGH_BITS;
    static constexpr int SHARED_SIGNS_AT = SCALES_AT + SCALES * SCALE_BITS;
    static constexpr int EXTRA_AT = POINTS + (SHARED_SIGNS ? 0 : 4);
    static constexpr int EXTRA_BYTES = (SHARED_SIGNS_AT + SHARED_SIGNS - FREE_BITS + 7) / 8;
    static constexpr int GROUP_BYTES = EXTRA_AT + EXTRA_BYTES, BLOCK_BYTES = HALF + 8 * GROUP_BYTES;
};

// All weights are divided by DIVISOR.
template <int POINTS, int INDEX_BITS, Signs SIGNS, int SCALES, int DIVISOR,
          class F = LatticeFields<POINTS, INDEX_BITS, SIGNS, SCALES>>
struct Lattice : Panel<F::BLOCK_BYTES, 8> {
    using Panel<F::BLOCK_BYTES, 8>::Panel;
    using Record = Int8Record;
    using Narrow = Lattice;
    using Group = Int8Group<SCALES == 2, false>;
    static constexpr int TILES = 2, ROWS = 4;
    // This includes a register for each row's point, while that is being looked up.
    static constexpr int RAW_WORDS = 4 + F::GROUP_BYTES - POINTS + HALF + ROWS;
    static constexpr bool IS_LIGHT = false;

    struct Raw {
        Field<4> indices, signs;
        Field<HALF> factor;
        Field<1> extra[3];
    };

    METHOD Raw load(uint32_t first, int ahead) const {
        const char* block = this->block(first, ahead);
        const uint32_t offset = first % 8 * F::GROUP_BYTES;
        const int more = HALF + ahead % 8 * F::GROUP_BYTES;
        Raw raw = {};
        raw.indices = Field<4>::load(block, offset + (POINTS == 8 ? lane_t() / 2 * 4 : 0), more);
        if constexpr (!F::SHARED_SIGNS) raw.signs = Field<4>::load(block, offset, more + POINTS);
        raw.factor = Field<HALF>::load(block, 0, 0);
#pragma unroll
        for (int i = 0; i < F::EXTRA_BYTES; i++)
            raw.extra[i] = Field<1>::load(block, offset, more + F::EXTRA_AT + i);
        return raw;
    }

    DEVICE uint32_t extra_of(const Raw& raw, int r) {
        const uint32_t free = raw.signs.of(r);
        uint32_t extra = F::FREE_BITS ? (free & 5) | (free >> 15 & 10) : 0;
#pragma unroll
        for (int i = 0; i < F::EXTRA_BYTES; i++)
            extra |= (raw.extra[i].of(r) & 255) << (F::FREE_BITS + 8 * i);
        return extra;
    }

    // The signs of the lane's columns n and n + 4 are the two low bits of nibble n.
    DEVICE uint32_t signs_of(const Raw& raw, int r, uint32_t extra) {
        if constexpr (F::SHARED_SIGNS > 0) {
            return -(extra >> (F::SHARED_SIGNS_AT + lane_t() % F::SHARED_SIGNS) & 1);
        } else {
            const uint32_t own = raw.signs.of(r) >> (lane_t() % 2 * 16 + lane_t() / 2 * 2);
            return F::FREE_BITS ? own ^ (__popc(own & 0x3333) & 1) : own;
        }
    }

    // Row r's quad 2t + j, as signed levels.
    DEVICE uint32_t quad(const Raw& raw, int r, int j, uint32_t extra, const Codebook& codebook) {
        const int point = POINTS == 8 ? 2 * lane_t() + j : lane_t();
        const int byte = lane_t() % 2 * 2 + (POINTS == 8 ? j : lane_t() / 2);
        const uint32_t high = extra >> (F::HIGH_BITS * point) & ((1 << F::HIGH_BITS) - 1);
        const uint32_t sizes =
            __ldg(codebook.grid + ((raw.indices.of(r) >> 8 * byte & 255) | high << 8));
        const uint32_t signs = signs_of(raw, r, extra) << (2 - j) & 0x4444;
        const auto& levels = codebook.levels;
        if constexpr (POINTS == 8) {
            return pick_bytes(pick_bytes(levels[0], levels[1], sizes),
                              pick_bytes(levels[2], levels[3], sizes), signs | 0x3210);
        } else {
            return pick_bytes(levels[0], levels[1], (sizes >> 2 * j & 0x3333) | signs);
        }
    }

    DEVICE Group unpack(const Raw& raw, const Codebook& codebook) {
        Group out;
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const uint32_t extra = extra_of(raw, r);
            const float factor = half_to_float(uint16_t(raw.factor.of(r))) * (1.0f / DIVISOR);
            const auto scale = [&](int i) {
                const uint32_t bits = extra >> (F::SCALES_AT + i * F::SCALE_BITS);
                return factor * int(2 * (bits & ((1 << F::SCALE_BITS) - 1)) + 1);
            };
            out.levels[r / 2][r % 2] = quad(raw, r, 0, extra, codebook);
            out.levels[r / 2][2 + r % 2] = quad(raw, r, 1, extra, codebook);
            out.factors[r] = {scale(0), scale(SCALES - 1), 0.0f, 0.0f};
        }
        return out;
    }
};
