// A warp's products of fp32 values on fp64 tensor cores: 16 rows against a tile of 32.
//
// Operands go from global memory straight to the fragments. The order of a sum is free, and so is
// that of an output's columns, which lets every load take 16 bytes. Instructions that would meet no
// live row are left out.
#pragma once

#include <cute/arch/mma_sm90.hpp>

#include "fp64/tile.h"
#include "tile/fragment.cuh"

namespace cute_attn::fp64 {

using ScoreTile = Fragment<float, 1, kTileColumns / 8>;

// What does not exist is read from here. Under a condition, ptxas may pass all loads through the
// same registers, and each then waits for the one before.
__device__ const float4 kZeros = {};

// A tile's rows of a tensor, of which each lane has looked up one. A null row reads as zeros.
struct RowsByLane {
  const float* own;
  int rows, columns;

  CUTE_DEVICE RowsByLane of_lane(int lane) const {
    const uintptr_t row = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own), lane);
    return {reinterpret_cast<const float*>(row), rows, columns};
  }

  CUTE_DEVICE void load(float (&values)[4], int column) const {
    const float4 x =
        __ldg(own && column < columns ? reinterpret_cast<const float4*>(own + column) : &kZeros);
    values[0] = x.x, values[1] = x.y, values[2] = x.z, values[3] = x.w;
  }

  // A warp has few loads in flight, so without a prefetch it would wait for memory at each.
  template <int kWidth>
  CUTE_DEVICE void prefetch(int first) const {
    CUTE_UNROLL
    for (int column = 0; column < kWidth; column += 32) {
      if (own && first + column < columns) prefetch_to_l1(own + first + column);
    }
  }
};

// Looks up at most `most` of a head's `length` rows, from `first` on.
CUTE_DEVICE RowsByLane rows_by_lane(const Operand& operand, int batch, int head, int first,
                                    int length, int most, int columns) {
  const int rows = min(length - first, most), lane = lane_index();
  return {lane < rows ? operand.row<float>(batch, head, first + lane) : nullptr, rows, columns};
}

// An accumulator in which a lane holds 8 adjacent columns out of each 32, from `first` on.
template <int kWidth>
struct OutputTile {
  static constexpr int kRows = 2, kColumns = kWidth / kQuad;

  int first;
  double sums[kRows][kColumns] = {};

  CUTE_DEVICE double operator()(int r, int c) const { return sums[r][c]; }
  CUTE_DEVICE int row(int r) const { return lane_index() / kQuad + 8 * r; }
  CUTE_DEVICE int column(int c) const {
    return first + c / 8 * 32 + lane_index() % kQuad * 8 + c % 8;
  }

  CUTE_DEVICE void scale_row(int r, double factor) {
    CUTE_UNROLL
    for (int c = 0; c < kColumns; ++c) sums[r][c] *= factor;
  }
};

// Adds 16 x 8 x 4 to two columns of `sums`. Of the 16 rows, only the first `rows` matter.
template <int kColumns>
CUTE_DEVICE void multiply_add_rows(double (&sums)[2][kColumns], int even, int odd, double upper,
                                   double lower, double right, [[maybe_unused]] int rows) {
  double &a = sums[0][even], &b = sums[0][odd], &c = sums[1][even], &d = sums[1][odd];
#if __CUDA_ARCH__ == 900  // Hopper takes as long for 8 rows as for 16.
  SM90::MMA_16x8x4_F64F64F64F64_TN::fma(a, b, c, d, upper, lower, right, a, b, c, d);
#else
  multiply_add_fp64(a, b, upper, right);
  if (rows > 8) multiply_add_fp64(c, d, lower, right);
#endif
}

// scores = own tile^T
template <class Scores>
CUTE_DEVICE void multiply_rows(const Scores& scores, RowsByLane own, RowsByLane tile) {
  constexpr int kAtoms = Scores::kColumns / 2, kLoads = 2;
  const int row = lane_index() / kQuad;
  double sums[2][Scores::kColumns] = {};
  CUTE_NO_UNROLL
  for (int first = 0; first < own.columns; first += 16 * kLoads) {
    float lefts[2][kLoads][4], rights[kAtoms][kLoads][4];
    auto load = [&](float (&values)[kLoads][4], RowsByLane of) {
      CUTE_UNROLL
      for (int i = 0; i < kLoads; ++i)
        of.load(values[i], first + 16 * i + lane_index() % kQuad * 4);
    };
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) load(lefts[r], own.of_lane(row + 8 * r));
    CUTE_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) load(rights[atom], tile.of_lane(row + 8 * atom));
    // Two atoms at a time, so that an instruction need not wait for the one before.
    CUTE_UNROLL
    for (int pair = 0; pair < kAtoms; pair += 2) {
      if (pair > 0 && 8 * pair >= tile.rows) break;
      CUTE_UNROLL
      for (int i = 0; i < kLoads * 4 * 2; ++i) {
        const int atom = pair + i % 2, value = i / 2 % 4, load = i / 8;
        multiply_add_rows(sums, 2 * atom, 2 * atom + 1, lefts[0][load][value],
                          lefts[1][load][value], rights[atom][load][value], own.rows);
      }
    }
  }
  scores.for_each([&](int r, int c) { scores(r, c) = sums[r][c]; });
}

// output += weights tile, in the first `rows` rows.
template <class Output, class Weights>
CUTE_DEVICE void add_rows(Output& output, const Weights& weights, int rows, RowsByLane tile) {
  CUTE_UNROLL
  for (int pair = 0; pair < Weights::kColumns; pair += 2) {
    if (pair > 0 && weights.column_offset(pair) >= tile.rows) break;
    float values[2][Output::kColumns / 8][4];
    CUTE_UNROLL
    for (int k = 0; k < 2; ++k) {
      const RowsByLane row = tile.of_lane(weights.column(pair + k));
      CUTE_UNROLL
      for (int run = 0; run < Output::kColumns / 8; ++run) {
        row.load(values[k][run], output.first + 32 * run + lane_index() / kQuad * 4);
      }
    }
    // Columns that do not exist are multiplied too, because behind a branch each load would be
    // awaited alone.
    CUTE_UNROLL
    for (int run = 0; run < Output::kColumns / 8; ++run) {
      CUTE_UNROLL
      for (int i = 0; i < 2 * 4; ++i) {
        const int atom = i % 4, k = i / 4, c = 8 * run + atom;
        multiply_add_rows(output.sums, c, c + 4, weights(0, pair + k), weights(1, pair + k),
                          values[k][run][atom], rows);
      }
    }
  }
}

}  // namespace cute_attn::fp64
