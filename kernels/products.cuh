// What the GEMV kernel (`matvec`) and the GEMM kernel (`gemm`) share: which block does what, and
// how weights are fetched ahead. formats.cuh has the arithmetic.
//
// Both sum an output in the same order, so a row's result is the same in a small batch as in a
// large one. The columns (K) are cut into segments of 256, and those into groups of 32. Each
// segment is summed from zero, group by group; then the segments' sums are added in order.
#pragma once

#include "formats.cuh"

constexpr int SEGMENT_GROUPS = SEGMENT / GROUP;

// One block's share of a product: some outputs of one matrix, for `count` items. `first` is the
// first of them in `order` if the product is routed to experts, and otherwise the first row.
struct Tile {
    int product, number, split, matrix, first_output, first, count;
};

struct Work {
    const Products& products;
    const Tile& tile;

    METHOD const Product& product() const { return products.list[tile.product]; }

    METHOD const char* matrix() const {
        return product().weights + tile.matrix * product().matrix_bytes;
    }

    METHOD int last_output() const {
        return min(tile.first_output + product().tile_outputs, product().outputs) - 1;
    }

    METHOD uint32_t item(int i) const {
        const int at = tile.first + i;
        return product().tiles ? product().order[at] : at * product().parts + tile.matrix;
    }

    METHOD size_t x_offset(int i) const {
        const uint32_t at = item(i), parts = product().parts;
        return size_t(at / parts) * product().x_row_step + at % parts * product().x_part_step;
    }

    // Stores four outputs of the block's item `i`, except those that lie in the tile's padding.
    METHOD void write(int i, int output, float4 sums) const {
        const Product& p = product();
        if (output > last_output()) return;
        const uint32_t at = item(i), parts = p.parts;
        float* out = p.out + size_t(at / parts) * p.out_row_step + at % parts * p.out_part_step;
        const float factor = p.factors ? p.factors[at] : 1.0f;
        const float values[4] = {sums.x * factor, sums.y * factor, sums.z * factor,
                                 sums.w * factor};
        if (p.outputs % 4 == 0) {
            *reinterpret_cast<float4*>(out + output) = {values[0], values[1], values[2], values[3]};
            return;
        }
#pragma unroll
        for (int j = 0; j < 4; j++) {
            if (output + j < p.outputs) out[output + j] = values[j];
        }
    }
};

// The grid is one-dimensional: each product in turn has [matrices or expert tiles, output tiles,
// row tiles, splits] blocks. So blocks that read the same weights are neighbours, and share them in
// the L2 cache.
DEVICE Tile find_tile(const Products& products) {
    int index = 0;
    while (int(blockIdx.x) >= products.list[index].end_block) index++;
    const Product& p = products.list[index];
    const uint32_t block = blockIdx.x - (index > 0 ? products.list[index - 1].end_block : 0);
    const uint32_t row_tiles = p.tiles ? 1 : divide_up(p.rows, p.tile_items),
                   output_tiles = divide_up(p.outputs, p.tile_outputs);
    const int number = block / p.splits, split = block % p.splits;
    const int first_output = number / row_tiles % output_tiles * p.tile_outputs,
              outer = number / row_tiles / output_tiles;
    const int first_row = number % row_tiles * p.tile_items;
    const ExpertTile items =
        p.tiles ? p.tiles[outer]
                : ExpertTile{outer, first_row, min(p.tile_items, p.rows - first_row)};
    return {index, number, split, items.expert, first_output, items.first, items.count};
}

DEVICE Work find_work(const Products& products) {
    return {products, keep_in_header([&] { return find_tile(products); })};
}

// Hands out a warp's groups of weights in order, and keeps the loads of the next DEPTH in flight.
// DEPTH is as many as fit in REGISTERS registers.
//
// A branch on each group would make the warp wait for those loads. So a row that ends within a run
// of DEPTH groups is read on into the next row, or into MATRIX_PADDING. And where nothing is left
// to fetch, the caller repeats its last loads, which hit the cache.
template <class Weights, int REGISTERS>
struct Prefetched {
    static constexpr int FITTING = REGISTERS / Weights::RAW_WORDS;
    static constexpr int DEPTH = FITTING >= 4 ? 4 : FITTING >= 2 ? 2 : 1;
    const Weights& weights;
    typename Weights::Raw ring[DEPTH];

    METHOD void start(int first) {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) ring[i] = weights.load(first, i);
    }

    // Unpacks slot `i % DEPTH`, and refills it with group `first + ahead`. For the ring to stay in
    // registers, `i` must be a constant.
    METHOD typename Weights::Group take(int i, int first, int ahead, const Codebook& codebook) {
        const auto group = Weights::unpack(ring[i % DEPTH], codebook);
        ring[i % DEPTH] = weights.load(first, ahead);
        return group;
    }
};
