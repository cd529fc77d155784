// Weights in every format, read from global memory straight into the A operands of MMAs.
//
// A warp reads one group of 32 columns at a time, for TILES tiles of 16 rows. A lane gets columns
// 8t to 8t + 7 of the ROWS consecutive rows from ROWS * g. That is not the order of an MMA's
// columns, but the activations are permuted in the same way, so the dot products are right.
//
// Every format has the same members:
// - `load(first, i)` gives a lane's `Raw` bytes of group `first + i`. For a K-quant, that group and
//   `first` must lie in one block. A constant `i` folds into the load's offset. Loading is separate
//   from unpacking, so that the loads of several groups can be in flight at once.
// - `prefetch_groups(first, count)` has the whole warp ask for those groups to be brought into L2.
// - `unpack(raw)` gives a `Group`, which is unpacked once for all items.
// - `Group::add(sums, x)` adds its dot products with eight items. The lane's sum for its row r and
//   item 2t + j is `sums[r / 2][r % 2 * 2 + j]`.
// - `Group::values(r)` dequantises the lane's share of its row r.
// - `RAW_WORDS` is the registers that a `Raw` takes.
// - `IS_LIGHT` says that unpacking and adding take few registers.
#pragma once

#include "records.cuh"

constexpr int PREFETCH_BYTES = 64;

enum class Encoding { F32, F16, BF16, FP8 };

// Row-major floats. An FP8 block is nine words: an f32 scale, then 32 codes.
template <Encoding ENCODING, int TILE_COUNT = 2>
struct Floats {
    using Record = SplitRecord;
    using Narrow = Floats<ENCODING, 1>;
    static constexpr int TILES = TILE_COUNT, ROWS = 2 * TILES;
    static constexpr int WORDS = ENCODING == Encoding::F32 ? 8 : ENCODING == Encoding::FP8 ? 3 : 4;
    static constexpr int GROUP_WORDS = ENCODING == Encoding::FP8 ? 9 : 4 * WORDS;
    static constexpr int RAW_WORDS = ROWS * WORDS;
    static constexpr bool IS_LIGHT = ENCODING == Encoding::BF16;

    struct Raw {
        uint32_t words[ROWS][WORDS];
    };

    struct Group {
        SplitRecord rows[ROWS];

        // The product of the two low terms is too small to matter, and BF16 has no low term.
        METHOD void add(float (&sums)[TILES][4], const SplitRecord& x) const {
#pragma unroll
            for (int k = 0; k < 4; k += 2) {
#pragma unroll
                for (int m = 0; m < TILES; m++) {
                    const SplitRecord &a = rows[2 * m], &b = rows[2 * m + 1];
                    const uint32_t high[4] = {a.high[k], b.high[k], a.high[k + 1], b.high[k + 1]};
                    const uint32_t low[4] = {a.low[k], b.low[k], a.low[k + 1], b.low[k + 1]};
                    mma_bf16(sums[m], high, x.high[k], x.high[k + 1]);
                    mma_bf16(sums[m], high, x.low[k], x.low[k + 1]);
                    if (ENCODING != Encoding::BF16)
                        mma_bf16(sums[m], low, x.high[k], x.high[k + 1]);
                }
            }
        }

        METHOD Eight values(int r) const {
            Eight out;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int shift = i % 2 * 16;
                out.values[i] = __uint_as_float(rows[r].high[i / 2] >> shift << 16) +
                                __uint_as_float(rows[r].low[i / 2] >> shift << 16);
            }
            return out;
        }
    };

    const uint32_t* starts[ROWS];

    // Rows past `last` repeat that row.
    METHOD Floats(const char* matrix, int inputs, int first, int last) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const size_t row = min(first + ROWS * lane_g() + r, last);
            starts[r] =
                reinterpret_cast<const uint32_t*>(matrix) + row * (inputs / GROUP) * GROUP_WORDS;
            if (ENCODING != Encoding::FP8) starts[r] += lane_t() * WORDS;
        }
    }

    METHOD void prefetch_groups(int first, int count) const {
        const int own = ENCODING == Encoding::FP8 ? 0 : lane_t() * WORDS;
#pragma unroll 1
        for (int at = lane_t() * PREFETCH_BYTES / 4; at < count * GROUP_WORDS;
             at += PREFETCH_BYTES) {
#pragma unroll
            for (int r = 0; r < ROWS; r++) prefetch(starts[r] + (first * GROUP_WORDS + at - own));
        }
    }

    METHOD Raw load(uint32_t first, int ahead) const {
        Raw raw;
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const uint32_t* from = starts[r] + size_t(first) * GROUP_WORDS + ahead * GROUP_WORDS;
            uint32_t* to = raw.words[r];
            if constexpr (ENCODING == Encoding::FP8) {
                to[0] = __ldg(from + 1 + 2 * lane_t()), to[1] = __ldg(from + 2 + 2 * lane_t());
                to[2] = __ldg(from);
            } else {
#pragma unroll
                for (int i = 0; i < WORDS; i += 4) {
                    const uint4 q = __ldg(reinterpret_cast<const uint4*>(from + i));
                    to[i] = q.x, to[i + 1] = q.y, to[i + 2] = q.z, to[i + 3] = q.w;
                }
            }
        }
        return raw;
    }

    DEVICE float decode(const uint32_t (&words)[WORDS], int i) {
        if constexpr (ENCODING == Encoding::F32) {
            return __uint_as_float(words[i]);
        } else if constexpr (ENCODING == Encoding::F16) {
            return half_to_float(uint16_t(words[i / 2] >> (i % 2 * 16)));
        } else {
            // The E4M3 bits are shifted into an f16. Its exponent bias is 15, not 7, so the result
            // must be multiplied by 2^8.
            const uint32_t code = words[i / 4] >> (i % 4 * 8);
            return half_to_float(uint16_t((code & 128) << 8 | (code & 127) << 7)) * 256.0f *
                   __uint_as_float(words[2]);
        }
    }

    DEVICE Group unpack(const Raw& raw, const int (&)[4]) {
        Group out;
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const auto& words = raw.words[r];
            if constexpr (ENCODING == Encoding::BF16) {
                out.rows[r] = {{words[0], words[1], words[2], words[3]}, {}};
            } else {
                Eight x;
#pragma unroll
                for (int i = 0; i < 8; i++) x.values[i] = decode(words, i);
                out.rows[r] = SplitRecord::of(x);
            }
        }
        return out;
    }
};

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

// The layout of src/backend/cpu/kernels/quantized_layouts.rs, which explains the parameters and the
// words used here. A matrix is [panels, blocks, fields, PANEL]: each field of a block is stored for
// 32 rows together, and a warp takes one panel.
template <int BITS, int ZERO, int SCALES, bool MINS, int FACTOR>
struct Quantized {
    using Record = Int8Record;
    using Narrow = Quantized;
    static constexpr int TILES = 2, ROWS = 4;
    // Whether each half of a group has its own scale. Lanes with t < 2 hold the first half.
    static constexpr bool HAS_HALVES = SCALES == 16;
    // Q5_1 and MXFP4 take a few registers too many.
    static constexpr bool IS_LIGHT =
        !HAS_HALVES && !(BITS == 5 && MINS && !SCALES) && FACTOR != EXPONENT;
    static constexpr int BLOCK_GROUPS = SCALES ? 8 : 1, LOW = BITS & ~1;
    static constexpr int FACTOR_AT = SCALES == 8 && MINS ? 16 : SCALES;
    static constexpr int CODES_AT = FACTOR_AT + FACTOR + (MINS ? HALF : 0);
    static constexpr int BLOCK_BYTES = CODES_AT + 4 * BITS * BLOCK_GROUPS;
    // The words that hold a lane's two quads. For an odd width, the last has the top bits.
    static constexpr int WORDS = BITS == 6 ? 3 : BITS == 8 ? 2 : 1 + BITS % 2;

    static constexpr int RAW_WORDS = 4 * WORDS + FACTOR + (MINS ? HALF : 0) + FACTOR_AT / 8;

    struct Raw {
        Field<4> codes[WORDS];
        Field<FACTOR> factor;
        Field<HALF> min_factor;
        Field<1> first, second;  // the scales of both halves, or a scale and a minimum
    };

    // A weight is scale * level - offset. The second half's offset is `offset + more_offset`.
    struct Factors {
        float scale, second_scale, offset, more_offset;
    };

    struct Group {
        uint32_t levels[TILES][4];
        Factors factors[ROWS];

        // The dot products are exact integers, and each is scaled to f32 with two instructions.
        METHOD void add(float (&sums)[TILES][4], const Int8Record& x) const {
            const uint32_t in_first = !HAS_HALVES || lane_t() < 2 ? ~0u : 0;
            constexpr int BIAS = Int8Record::BIAS_BITS;
#pragma unroll
            for (int m = 0; m < TILES; m++) {
                int first[4] = {BIAS, BIAS, BIAS, BIAS}, second[4] = {BIAS, BIAS, BIAS, BIAS};
                mma_s8(first, levels[m], x.quads.x & in_first, x.quads.y & in_first);
                if (HAS_HALVES)
                    mma_s8(second, levels[m], x.quads.x & ~in_first, x.quads.y & ~in_first);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const Factors& w = factors[2 * m + i / 2];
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
            const Factors& w = factors[r];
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

    const char* panel;

    // `first` starts a panel. The host has padded the last one.
    METHOD Quantized(const char* matrix, int inputs, int first, int)
        : panel(matrix + size_t(first) * (inputs / GROUP / BLOCK_GROUPS) * BLOCK_BYTES) {}

    METHOD void prefetch_groups(int first, int count) const {
        constexpr int GROUP_BYTES = BLOCK_BYTES * PANEL / BLOCK_GROUPS;
#pragma unroll 1
        for (int at = lane() * PREFETCH_BYTES; at < count * GROUP_BYTES;
             at += WARP * PREFETCH_BYTES)
            prefetch(panel + (first * GROUP_BYTES + at));
    }

    METHOD Raw load(uint32_t first, int ahead) const {
        const char* block = panel + size_t(first / BLOCK_GROUPS) * (BLOCK_BYTES * PANEL) +
                            ahead / BLOCK_GROUPS * (BLOCK_BYTES * PANEL);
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
            return look_up(table, BITS == 4 ? raw.codes[0].of(r) : a | b << 4);
        } else {
            return ZERO ? uint2{centre(a, ZERO), centre(b, ZERO)} : uint2{a, b};
        }
    }

    DEVICE Factors factors(const Raw& raw, int r) {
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

    DEVICE Group unpack(const Raw& raw, const int (&table)[4]) {
        Group out;
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const uint2 levels = quads(raw, r, table);
            out.levels[r / 2][r % 2] = levels.x, out.levels[r / 2][2 + r % 2] = levels.y;
            out.factors[r] = factors(raw, r);
        }
        return out;
    }
};

// Calls `X(name, registers, type)` for each format, where `registers` is what its GEMV kernel
// needs. `src/backend/cuda/kernel.rs` lists the same names. IQ4_XS and the IQ3 formats are repacked
// as `table_4`, and the IQ2 formats as `table_3`.
#define FOR_EACH_FORMAT(X)                                \
    X(f32, 72, Floats<Encoding::F32>)                     \
    X(f16, 72, Floats<Encoding::F16>)                     \
    X(bf16, 72, Floats<Encoding::BF16>)                   \
    X(fp8, 96, Floats<Encoding::FP8>)                     \
    X(q8_0, 72, Quantized<8, 0, 0, false, HALF>)          \
    X(q4_0, 72, Quantized<4, 8, 0, false, HALF>)          \
    X(q4_1, 72, Quantized<4, 0, 0, true, HALF>)           \
    X(q5_0, 72, Quantized<5, 16, 0, false, HALF>)         \
    X(q5_1, 72, Quantized<5, 0, 0, true, HALF>)           \
    X(iq4_nl, 72, Quantized<4, TABLE, 0, false, HALF>)    \
    X(mxfp4, 80, Quantized<4, TABLE, 0, false, EXPONENT>) \
    X(q2_k, 80, Quantized<2, 0, 16, true, HALF>)          \
    X(q3_k, 72, Quantized<3, 4, 16, false, HALF>)         \
    X(q4_k, 80, Quantized<4, 0, 8, true, HALF>)           \
    X(q5_k, 72, Quantized<5, 0, 8, true, HALF>)           \
    X(q6_k, 72, Quantized<6, 32, 16, false, HALF>)        \
    X(table_4, 72, Quantized<4, TABLE, 8, false, SINGLE>) \
    X(table_3, 72, Quantized<3, TABLE, 16, false, SINGLE>)
