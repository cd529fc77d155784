// Checks the stand-in's fragment layouts against CuTe's. Otherwise the kernels and the stand-in
// could share a mistake, and still pass their tests.
#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "fragments.h"

using namespace cute;

static int mismatches;

// CuTe maps (lane, value) to a column-major index into the tile.
template <class Layout>
void check(fragment::Cell (*cell)(int, int), int registers, int per_word, int rows) {
    for (int lane = 0; lane < 32; lane++) {
        for (int value = 0; value < registers * per_word; value++) {
            const fragment::Cell ours = cell(lane, value / per_word);
            mismatches += Layout{}(lane, value) !=
                          ours.row + rows * (ours.word * per_word + value % per_word);
        }
    }
}

template <class Operation>
void check_mma(int per_word) {
    using Traits = MMA_Traits<Operation>;
    check<typename Traits::ALayout>(fragment::a, 4, per_word, 16);
    check<typename Traits::BLayout>(fragment::b, 2, per_word, 8);
    check<typename Traits::CLayout>(fragment::c, 4, 1, 16);
}

// CuTe's source and destination layouts both map (lane, bit) to a bit of the four matrices.
template <class Operation>
void check_ldmatrix(bool transposed) {
    using Traits = Copy_Traits<Operation>;
    for (int lane = 0; lane < 32; lane++) {
        for (int half = 0; half < 8; half++) {
            const fragment::Cell ours = fragment::loaded(transposed, lane, half / 2, half % 2);
            mismatches += typename Traits::DstLayout{}(lane, 16 * half) !=
                          typename Traits::SrcLayout{}(ours.row, 16 * ours.word);
        }
    }
}

int main() {
    check_mma<SM80_16x8x16_F32BF16BF16F32_TN>(2);
    check_mma<SM80_16x8x16_F32F16F16F32_TN>(2);
    check_mma<SM80_16x8x32_S32S8S8S32_TN>(4);
    check_ldmatrix<SM75_U32x4_LDSM_N>(false);
    check_ldmatrix<SM75_U16x8_LDSM_T>(true);
    printf("%d mismatches\n", mismatches);
    return mismatches != 0;
}
