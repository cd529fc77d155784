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
// - `unpack(raw, codebook)` gives a `Group`, which is unpacked once for all items.
// - `Group::add(sums, x)` adds its dot products with eight items. The lane's sum for its row r and
//   item 2t + j is `sums[r / 2][r % 2 * 2 + j]`.
// - `Group::values(r)` dequantises the lane's share of its row r.
// - `RAW_WORDS` is the registers that a `Raw` takes.
// - `IS_LIGHT` says that unpacking and adding take few registers.
#pragma once

#include "floats.cuh"
#include "lattices.cuh"
#include "quantized.cuh"

// Calls `X(name, registers, type)` for each format, where `registers` is what its GEMV kernel
// needs. `src/backend/cuda/kernel.rs` expects the formats' names in lower case.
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
    X(iq4_xs, 72, Quantized<4, TABLE, 8, false, SINGLE>)  \
    X(iq1_s, 72, Lattice<4, 11, Signs::ONE_FOR_32, 1, 8>) \
    X(iq1_m, 80, Lattice<4, 11, Signs::ONE_FOR_8, 2, 8>)  \
    X(iq2_xxs, 72, Lattice<4, 8, Signs::EVEN, 1, 8>)      \
    X(iq2_xs, 80, Lattice<4, 9, Signs::EVEN, 2, 8>)       \
    X(iq2_s, 80, Lattice<4, 10, Signs::EACH, 2, 8>)       \
    X(iq3_xxs, 72, Lattice<8, 8, Signs::EVEN, 1, 4>)      \
    X(iq3_s, 72, Lattice<8, 9, Signs::EACH, 1, 1>)
