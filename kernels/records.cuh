// Activations as the tensor cores take them. A record is one group of 32 values of one item, in
// pieces of 16 bytes.
//
// Each kind of record has two functions:
// - `convert(x, record, exists)` writes a record from the values that four neighbouring lanes hold.
//   The whole warp must call it; lanes whose group does not exist write nothing.
// - `load(piece)` gives a lane its share of eight items' records, as the B operand of an MMA.
//   `piece(item, i)` must give the address of piece i of that item's record.
#pragma once

#include "block.cuh"

constexpr int PIECE_BYTES = 16;
// What one prefetch of weights is taken to fetch.
constexpr int PREFETCH_BYTES = 64;

// Loads eight activations, through SwiGLU if `up` is set.
DEVICE Eight load_input(const float* x, const float* up, size_t offset) {
    Eight input = load_eight(x + offset);
    if (up) {
        const Eight factors = load_eight(up + offset);
#pragma unroll
        for (int i = 0; i < 8; i++)
            input.values[i] *= __fdividef(factors.values[i], 1.0f + expf(-input.values[i]));
    }
    return input;
}

// For quantised weights: 32 signed bytes, and then `Factors`.
struct Int8Record {
    static constexpr int BYTES = INT8_RECORD_BYTES;
    // An MMA adds its integer dot product n to these bits, which gives the float BIAS + n.
    static constexpr int BIAS_BITS = 0x4b400000;
    static constexpr float BIAS = 1.5f * (1 << 23);

    struct alignas(16) Factors {
        float scale, minus_bias, minus_sum, minus_second_half;

        // n * scale, in one instruction. The scale has only 22 bits, so BIAS * scale is exact, and
        // the result is rounded once.
        METHOD float times(int biased) const {
            return fmaf(__uint_as_float(biased), scale, minus_bias);
        }
    };

    uint2 quads;         // values 8t to 8t + 7 of item g
    Factors factors[2];  // of items 2t and 2t + 1

    DEVICE void convert(const Eight& x, char* record, bool exists) {
        const float largest = largest_magnitude(x.values, 4);
        const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
        uint32_t quads[2] = {};
        int sum = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int code = __float2int_rn(x.values[i] * inverse);
            quads[i / 4] |= uint32_t(code & 0xff) << (i % 4 * 8);
            sum += code;
        }
        sum = sum_lanes(sum, 1, 2);
        const int second = exchange(sum, 2);
        if (!exists) return;
        reinterpret_cast<uint2*>(record)[lane_t()] = {quads[0], quads[1]};
        const float scale = __uint_as_float(__float_as_uint(largest / 127.0f) & ~3u);
        if (lane_t() == 0) {
            *reinterpret_cast<Factors*>(record + GROUP) = {
                scale, -scale * BIAS, -scale * (sum + second), -scale * second};
        }
    }

    template <class Piece>
    DEVICE Int8Record load(Piece piece) {
        return {reinterpret_cast<const uint2*>(piece(lane_g(), lane_t() / 2)) [lane_t() % 2], {
                    *reinterpret_cast<const Factors*>(piece(2 * lane_t(), 2)),
                        *reinterpret_cast<const Factors*>(piece(2 * lane_t() + 1, 2))
                }};
    }
};

// For float weights: each value as the sum of two bf16 terms, first all the high ones. That suits
// the tensor cores, and keeps 16 bits of precision and all of f32's range.
struct SplitRecord {
    static constexpr int BYTES = SPLIT_RECORD_BYTES;

    uint32_t high[4], low[4];  // values 8t to 8t + 7 of item g, two to a word

    DEVICE SplitRecord of(const Eight& x) {
        SplitRecord out;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float first = x.values[2 * i], second = x.values[2 * i + 1];
            out.high[i] = pack_bfloats(first, second);
            out.low[i] = pack_bfloats(first - __uint_as_float(out.high[i] << 16),
                                      second - __uint_as_float(out.high[i] & 0xffff0000));
        }
        return out;
    }

    DEVICE void convert(const Eight& x, char* record, bool exists) {
        const SplitRecord s = of(x);
        uint4* pieces = reinterpret_cast<uint4*>(record);
        if (!exists) return;
        pieces[lane_t()] = {s.high[0], s.high[1], s.high[2], s.high[3]};
        pieces[4 + lane_t()] = {s.low[0], s.low[1], s.low[2], s.low[3]};
    }

    template <class Piece>
    DEVICE SplitRecord load(Piece piece) {
        const uint4 h = *reinterpret_cast<const uint4*>(piece(lane_g(), lane_t()));
        const uint4 l = *reinterpret_cast<const uint4*>(piece(lane_g(), 4 + lane_t()));
        return {{h.x, h.y, h.z, h.w}, {l.x, l.y, l.z, l.w}};
    }
};
