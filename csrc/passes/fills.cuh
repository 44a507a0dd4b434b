// The `bound_scores` pass, and the depth that a fill needs. fills.h explains both.
#pragma once

#include "passes/fills.h"
#include "tile/element.cuh"

namespace cute_attn::passes {

CUTE_DEVICE uint32_t depth_of(float value) { return value < 0 ? __float_as_uint(-value) >> 23 : 0; }

// Reading Q and K pays only if many cells are filled. All blocks judge that by the same sample.
CUTE_DEVICE bool has_many_fills(const Mask& mask, const Fills& fills) {
  constexpr uint32_t kSpread = 2654435761;  // A regular stride could stay in one column.
  const int64_t cell = (threadIdx.x * kSpread >> 16) * mask.cell_count() >> 16;
  const uint32_t depth = fills.depths[cell];
  return __syncthreads_count(depth >= depth_of(-4096) && depth < depth_of(-kInfinity)) >=
         kNormThreads / 10;
}

CUTE_DEVICE void find_anchored_rows(const Problem& problem, const Fills& fills, unsigned row) {
  const Mask& mask = problem.mask;
  uint32_t anchors = 0;
#pragma unroll 4
  for (int column = lane_index(); column < mask.cell_columns; column += 32) {
    anchors |= fills.anchors[int64_t{row} * mask.cell_columns + column];
  }
  const int queries = problem.queries - row % mask.cell_rows * Mask::kCellQueries;
  fills.is_anchored[row] = __reduce_or_sync(kWholeWarp, anchors) == low_bits(queries);
}

constexpr int kNormRows = 16;

// Returns the largest in one of the operand's tiles of kNormRows. Eight lanes take a row.
template <class Element>
CUTE_DEVICE uint32_t largest_squared_norm(const Operand& operand, unsigned heads, int rows, int dim,
                                          unsigned tile) {
  constexpr int kLanes = 8, kRounds = kNormRows * kLanes / 32, kStep = kLanes * kVector<Element>;
  constexpr int kStepsInFlight = 2;
  const unsigned tiles = ceil_div(rows, kNormRows), head = tile / tiles;
  const int first_row = tile % tiles * kNormRows + lane_index() / kLanes;
  const Element* top = operand.row<Element>(head / heads, head % heads, 0);
  float sums[kRounds] = {};
  CUTE_NO_UNROLL
  for (int first = lane_index() % kLanes * kVector<Element>; first < dim;
       first += kStepsInFlight * kStep) {
    uint4 vectors[kStepsInFlight][kRounds] = {};
    CUTE_UNROLL
    for (int i = 0; i < kStepsInFlight * kRounds; ++i) {
      const int row = min(first_row + i % kRounds * 32 / kLanes, rows - 1);
      const int column = first + i / kRounds * kStep;
      if (column < dim) {
        vectors[i / kRounds][i % kRounds] =
            __ldg(reinterpret_cast<const uint4*>(top + row * operand.row_stride + column));
      }
    }
    CUTE_UNROLL
    for (int i = 0; i < kStepsInFlight * kRounds; ++i) {
      const auto* values = reinterpret_cast<const Element*>(&vectors[i / kRounds][i % kRounds]);
      CUTE_UNROLL
      for (int j = 0; j < kVector<Element>; ++j)
        sums[i % kRounds] = fmaf(float(values[j]), float(values[j]), sums[i % kRounds]);
    }
  }
  uint32_t largest = 0;
  CUTE_UNROLL
  for (float sum : sums) largest = ::max(largest, __float_as_uint(lanes_sum<kLanes>(sum)));
  return __reduce_max_sync(kWholeWarp, largest);
}

// Tiles of K, tiles of Q and rows of cells make one list, so that no warp of a small call waits for
// one kind after another.
template <class Element>
CUTE_DEVICE void bound_scores(const BoundParams& params) {
  __shared__ SquaredNorms norms;
  const Problem& problem = params.problem;
  if (threadIdx.x == 0) norms = {};
  if (has_many_fills(problem.mask, params.fills)) {
    const unsigned of_keys = problem.batch * problem.kv_heads() * ceil_div(problem.keys, kNormRows);
    const unsigned of_both =
        of_keys + problem.batch * problem.heads * ceil_div(problem.queries, kNormRows);
    const unsigned count = of_both + problem.mask.bits.planes() * problem.mask.cell_rows;
    CUTE_NO_UNROLL
    for (unsigned i = warp_index() * gridDim.x + blockIdx.x; i < count;
         i += gridDim.x * (kNormThreads / 32)) {
      if (i >= of_both) {
        find_anchored_rows(problem, params.fills, i - of_both);
        continue;
      }
      const bool is_key = i < of_keys;
      const uint32_t norm = largest_squared_norm<Element>(
          is_key ? params.k : params.q, is_key ? problem.kv_heads() : int{problem.heads},
          is_key ? problem.keys : problem.queries, problem.dim, is_key ? i : i - of_keys);
      if (lane_index() == 0) atomicMax(is_key ? &norms.key : &norms.query, norm);
    }
  } else if (threadIdx.x == 0) {
    norms.query = __float_as_uint(kInfinity);
  }
  __syncthreads();
  if (threadIdx.x == 0) params.fills.norms[blockIdx.x] = norms;
}

// A whole warp calls this. Anchored cells of a greater depth have no weight; none exceeds 255.
CUTE_DEVICE uint32_t deepest_with_weight(const Fills& fills, float scale) {
  constexpr uint32_t kAll = 255;
  if (!fills.norms) return kAll;
  SquaredNorms own = {};
  for (int i = lane_index(); i < fills.norm_count; i += 32) {
    own = {::max(own.query, fills.norms[i].query), ::max(own.key, fills.norms[i].key)};
  }
  // The square of a tiny element underflows, so no norm counts as less than that could hide.
  auto norm = [](uint32_t bits) {
    return sqrtf(__uint_as_float(__reduce_max_sync(kWholeWarp, bits))) + 1e-17f;
  };
  constexpr float kUnderflow = 128, kRounding = 1.01f;
  const float reach = 2 * kRounding * fabsf(scale) * norm(own.query) * norm(own.key);
  return reach < kInfinity ? depth_of(kAnchor - kUnderflow - reach) : kAll;
}

}  // namespace cute_attn::passes
