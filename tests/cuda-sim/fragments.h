// The fragment layouts of mma and ldmatrix: which cell of a tile is in register `i` of a lane.
// layouts.cpp checks them against CuTe.
#pragma once

namespace fragment {
struct Cell {
    int row, word;
};
constexpr Cell a(int lane, int i) { return {lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4}; }
constexpr Cell b(int lane, int i) { return {lane / 4, lane % 4 + i * 4}; }
constexpr Cell c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }
// The source of one 16-bit half of a register that ldmatrix loads. Here `Cell::row` is the lane
// that gave the row's address, and `Cell::word` is the 16-bit column in that row.
constexpr Cell loaded(bool transposed, int lane, int i, int half) {
    const int row = lane / 4, column = lane % 4 * 2 + half;
    return transposed ? Cell{8 * i + column, row} : Cell{8 * i + row, column};
}
}  // namespace fragment
