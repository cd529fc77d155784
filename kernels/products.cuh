// What the GEMV kernel (`matvec`) and the GEMM kernel (`gemm`) share: which block does what, and
// the arithmetic.
//
// Both sum an output in the same order, so a row's result is the same in a small batch (GEMV) as in
// a large one (GEMM). The columns (K) are cut into segments of 256, and those into groups of 32.
// Each segment is summed from zero, group by group, with `add_group`; then the segments' sums are
// added in order.
//
// Quantised weights are multiplied with int8 activations, in exact integer dot products. For float
// weights, each activation is split into the sum of two bf16 terms. That suits the tensor cores,
// and keeps 16 bits of precision and all of f32's range.
#pragma once

#include "block.cuh"
#include "formats.cuh"

constexpr int SEGMENT_GROUPS = SEGMENT / GROUP;

// One block's share of a product: one tile of one matrix's outputs, for `count` items. `first` is
// the first of them in `order` if the product is routed to experts, and otherwise the first row.
struct Work {
    const Product& product;
    const char* matrix;
    int output_tile, part, first, count;

    METHOD int item(int i) const {
        return product.tiles ? product.order[first + i] : (first + i) * product.parts + part;
    }

    METHOD size_t x_offset(int i) const {
        const int at = item(i);
        return size_t(at / product.parts) * product.x_row_step +
               at % product.parts * product.x_part_step;
    }

    // Stores one output of the block's item `i`, unless it lies in the tile's padding.
    METHOD void write(int i, int output, float sum) const {
        const Product& p = product;
        if (i >= count || output >= p.outputs) return;
        const int at = item(i);
        const size_t offset =
            size_t(at / p.parts) * p.out_row_step + at % p.parts * p.out_part_step;
        p.out[offset + output] = p.factors ? sum * p.factors[at] : sum;
    }
};

// The grid is one-dimensional: each product in turn has [matrices or expert tiles, output tiles,
// row tiles] blocks.
DEVICE Work find_work(const Products& products) {
    int index = 0;
    while (int(blockIdx.x) >= products.list[index].end_block) index++;
    const Product& p = products.list[index];
    const int block = blockIdx.x - (index > 0 ? products.list[index - 1].end_block : 0);
    // Blocks that read the same weights are neighbours, so that they share them in the L2 cache.
    const int row_tiles = p.tiles ? 1 : divide_up(p.rows, p.tile_items);
    const int output_tile = block / row_tiles % p.output_tiles,
              outer = block / row_tiles / p.output_tiles;
    if (p.tiles) {
        const ExpertTile tile = p.tiles[outer];
        return {p,         p.weights + tile.expert * p.matrix_bytes, output_tile, 0, tile.first,
                tile.count};
    }
    const int first = block % row_tiles * p.tile_items;
    return {p,     p.weights + outer * p.matrix_bytes, output_tile, outer,
            first, min(p.tile_items, p.rows - first)};
}

// Loads eight activations, through SwiGLU if `up` is set. Four neighbouring lanes together hold one
// group of 32.
DEVICE Eight load_input(const float* x, const float* up, size_t offset) {
    Eight input = load_eight(x + offset);
    if (up) {
        const Eight factors = load_eight(up + offset);
#pragma unroll
        for (int i = 0; i < 8; i++) input.values[i] *= sigmoid(input.values[i]) * factors.values[i];
    }
    return input;
}

// Quantises a group, which four neighbouring lanes hold, to int8. The whole warp must call this,
// for the shuffles; lanes with nothing to store pass a null `record`.
DEVICE void quantize(const Eight& x, Int8Record* record) {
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
    if (!record) return;
    reinterpret_cast<uint2*>(record->quads)[lane() % 4] = {quads[0], quads[1]};
    const float scale = largest / 127.0f;
    if (lane() % 4 == 0) record->factors = {scale, -scale * (sum + second), -scale * second, 0.0f};
}

// Scales one group's integer dot products into `sum`. If the layout has a scale for each half of a
// group, `low` and `high` are the halves' dot products; otherwise `low` is the whole group's.
// `weight` and `x` are the `factors` of the two `Int8Record`s.
template <class Layout>
DEVICE float add_group(float sum, float low, float high, float4 weight, float4 x) {
    sum = fmaf(low, weight.x * x.x, sum);
    if (Layout::HAS_HALVES) sum = fmaf(high, weight.w * x.x, sum);
    if (Layout::HAS_MINS) sum = fmaf(weight.y, x.y, sum);
    if (Layout::HAS_MINS && Layout::HAS_HALVES) sum = fmaf(weight.z, x.z, sum);
    return sum;
}

// Eight values, each as the sum `high + low` of two bf16 numbers. A word holds two values.
struct Split {
    uint32_t high[4], low[4];
};

DEVICE Split split(const Eight& x) {
    Split out;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float first = x.values[2 * i], second = x.values[2 * i + 1];
        out.high[i] = pack_bfloats(first, second);
        out.low[i] = pack_bfloats(first - __uint_as_float(out.high[i] << 16),
                                  second - __uint_as_float(out.high[i] & 0xffff0000));
    }
    return out;
}

// A lane's share of a tile of float weights, 16 rows by one group: eight consecutive columns of
// rows g and g + 8, where g = lane / 4. They come straight from the row-major matrix, in 16-byte
// loads (4-byte for FP8). That is not the column order of an MMA fragment, but the activations are
// permuted in the same way, so the dot products are right.
template <int FORMAT>
struct FloatGroup {
    static constexpr int LOADS = FORMAT == FORMAT_F32 ? 2 : 1;
    uint4 raw[2][LOADS];

    METHOD void load(const Work& work, int first_output, int group) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const size_t row = min(first_output + 8 * half + lane() / 4, work.product.outputs - 1);
            const size_t eighth = (row * work.product.inputs + group * GROUP) / 8 + lane() % 4;
            if constexpr (FORMAT == FORMAT_FP8) {
                // An FP8 block is nine words: an f32 scale, then 32 codes.
                const uint32_t* block =
                    reinterpret_cast<const uint32_t*>(work.matrix) + eighth / 4 * 9;
                raw[half][0] = {__ldg(block + 1 + lane() % 4 * 2),
                                __ldg(block + 2 + lane() % 4 * 2), __ldg(block), 0};
            } else {
#pragma unroll
                for (int i = 0; i < LOADS; i++)
                    raw[half][i] =
                        __ldg(reinterpret_cast<const uint4*>(work.matrix) + eighth * LOADS + i);
            }
        }
    }

    METHOD Split row(int half) const {
        const uint4 a = raw[half][0], b = raw[half][LOADS - 1];
        const uint32_t words[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
        Eight values;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if constexpr (FORMAT == FORMAT_FP8) {
                // The E4M3 bits are shifted into an f16. Its exponent bias is 15, not 7, so the
                // result must be multiplied by 2^8.
                const uint32_t code = words[i / 4] >> (i % 4 * 8);
                values.values[i] = half_to_float(uint16_t((code & 128) << 8 | (code & 127) << 7)) *
                                   256.0f * __uint_as_float(a.z);
            } else if constexpr (FORMAT == FORMAT_F32) {
                values.values[i] = __uint_as_float(words[i]);
            } else {
                values.values[i] = half_to_float(uint16_t(words[i / 2] >> (i % 2 * 16)));
            }
        }
        return FORMAT == FORMAT_BF16 ? Split{{a.x, a.y, a.z, a.w}, {}} : split(values);
    }
};

// Adds one group to a tensor-core tile of 16 outputs by 8 items. `top` and `bottom` are the lane's
// two rows of weights, and `x` is its item's activations. The product of the two low terms is too
// small to matter, and BF16 weights have no low term.
template <int FORMAT>
DEVICE void add_group(float (&sums)[4], const Split& top, const Split& bottom, const Split& x) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        const uint32_t high[4] = {top.high[i], bottom.high[i], top.high[i + 1], bottom.high[i + 1]};
        const uint32_t low[4] = {top.low[i], bottom.low[i], top.low[i + 1], bottom.low[i + 1]};
        mma_bf16(sums, high, x.high[i], x.high[i + 1]);
        mma_bf16(sums, high, x.low[i], x.low[i + 1]);
        if (FORMAT != FORMAT_BF16) mma_bf16(sums, low, x.high[i], x.high[i + 1]);
    }
}

// Calls `Kernel::floats<FORMAT>` or `Kernel::quantized<Layout>`. The format is chosen for each
// block at run time, so the products of one launch may differ in it.
template <class Kernel>
DEVICE void dispatch(const Products& products) {
    const Work work = find_work(products);
    if (work.count == 0) return;
    switch (work.product.format) {
        case FORMAT_F32: return Kernel::template floats<FORMAT_F32>(work);
        case FORMAT_F16: return Kernel::template floats<FORMAT_F16>(work);
        case FORMAT_BF16: return Kernel::template floats<FORMAT_BF16>(work);
        case FORMAT_FP8: return Kernel::template floats<FORMAT_FP8>(work);
        case FORMAT_Q8_0:
            return Kernel::template quantized<PackedQuant<8, 0, 0, false, HALF>>(work);
        case FORMAT_Q4_0:
            return Kernel::template quantized<PackedQuant<4, 8, 0, false, HALF>>(work);
        case FORMAT_Q4_1: return Kernel::template quantized<PackedQuant<4, 0, 0, true, HALF>>(work);
        case FORMAT_Q5_0:
            return Kernel::template quantized<PackedQuant<5, 16, 0, false, HALF>>(work);
        case FORMAT_Q5_1: return Kernel::template quantized<PackedQuant<5, 0, 0, true, HALF>>(work);
        case FORMAT_IQ4_NL:
            return Kernel::template quantized<PackedQuant<4, TABLE, 0, false, HALF>>(work);
        case FORMAT_MXFP4:
            return Kernel::template quantized<PackedQuant<4, TABLE, 0, false, EXPONENT>>(work);
        case FORMAT_Q2_K:
            return Kernel::template quantized<PackedQuant<2, 0, 16, true, HALF>>(work);
        case FORMAT_Q3_K:
            return Kernel::template quantized<PackedQuant<3, 4, 16, false, HALF>>(work);
        case FORMAT_Q4_K: return Kernel::template quantized<PackedQuant<4, 0, 8, true, HALF>>(work);
        case FORMAT_Q5_K: return Kernel::template quantized<PackedQuant<5, 0, 8, true, HALF>>(work);
        case FORMAT_Q6_K:
            return Kernel::template quantized<PackedQuant<6, 32, 16, false, HALF>>(work);
        case FORMAT_TABLE_4:
            return Kernel::template quantized<PackedQuant<4, TABLE, 8, false, SINGLE>>(work);
        case FORMAT_TABLE_3:
            return Kernel::template quantized<PackedQuant<3, TABLE, 16, false, SINGLE>>(work);
    }
}
