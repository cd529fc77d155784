// Which element of a tile is in which register of which lane. `layouts.cpp` checks these.
#pragma once

namespace fragment {
struct Place {
    int row, word;
};
constexpr Place a(int lane, int i) { return {lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4}; }
constexpr Place b(int lane, int i) { return {lane / 4, lane % 4 + i * 4}; }
constexpr Place c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }
// For `ldmatrix`: the lane that names the row, and the 16-bit column, behind each half of a
// register.
constexpr Place loaded(bool transposed, int lane, int i, int half) {
    const int row = lane / 4, column = lane % 4 * 2 + half;
    return transposed ? Place{8 * i + column, row} : Place{8 * i + row, column};
}
}  // namespace fragment
