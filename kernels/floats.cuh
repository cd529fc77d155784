// Weights in F32, F16, BF16 and FP8. formats.cuh explains the members.
#pragma once

#include "records.cuh"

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

    DEVICE Group unpack(const Raw& raw, const Codebook&) {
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
