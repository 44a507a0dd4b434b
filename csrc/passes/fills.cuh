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

CUTE_DEVICE void find_anchored_rows(const Problem& problem, const Fills& fills) {
  constexpr int kWarps = kNormThreads / 32;
  const Mask& mask = problem.mask;
  for (int64_t row = blockIdx.x * kWarps + warp_index(); row < mask.bits.planes() * mask.cell_rows;
       row += gridDim.x * kWarps) {
    uint32_t anchors = 0;
    for (int column = lane_index(); column < mask.cell_columns; column += 32) {
      anchors |= fills.anchors[row * mask.cell_columns + column];
    }
    const int queries = problem.queries - row % mask.cell_rows * Mask::kCellQueries;
    fills.is_anchored[row] = __reduce_or_sync(kWholeWarp, anchors) == low_bits(queries);
  }
}

// Eight lanes take a row, and a warp 16 rows of one head at a time.
template <class Element>
CUTE_DEVICE uint32_t largest_squared_norm(const Operand& operand, int batch, int heads, int rows,
                                          int dim) {
  constexpr int kLanes = 8, kRounds = 4, kRows = kRounds * 32 / kLanes, kWarps = kNormThreads / 32;
  const int tiles = ceil_div(rows, kRows);
  uint32_t largest = 0;
  for (unsigned i = blockIdx.x * kWarps + warp_index(); i < batch * heads * tiles;
       i += gridDim.x * kWarps) {
    const unsigned head = i / tiles, first = i % tiles * kRows + lane_index() / kLanes;
    const Element* top = operand.row<Element>(head / heads, head % heads, 0);
    float sums[kRounds] = {};
    for (int column = lane_index() % kLanes * kVector<Element>; column < dim;
         column += kLanes * kVector<Element>) {
      CUTE_UNROLL
      for (int r = 0; r < kRounds; ++r) {
        const int row = min(first + r * 32 / kLanes, rows - 1);
        const uint4 vector =
            __ldg(reinterpret_cast<const uint4*>(top + row * operand.row_stride + column));
        CUTE_UNROLL
        for (int j = 0; j < kVector<Element>; ++j) {
          const float value = float(reinterpret_cast<const Element*>(&vector)[j]);
          sums[r] = fmaf(value, value, sums[r]);
        }
      }
    }
    CUTE_UNROLL
    for (float sum : sums) largest = ::max(largest, __float_as_uint(lanes_sum<kLanes>(sum)));
  }
  return __reduce_max_sync(kWholeWarp, largest);
}

template <class Element>
CUTE_DEVICE void bound_scores(const BoundParams& params) {
  __shared__ SquaredNorms norms;
  const Problem& problem = params.problem;
  if (threadIdx.x == 0) norms = {};
  if (has_many_fills(problem.mask, params.fills)) {
    find_anchored_rows(problem, params.fills);
    const uint32_t key = largest_squared_norm<Element>(params.k, problem.batch, problem.kv_heads(),
                                                       problem.keys, problem.dim);
    const uint32_t query = largest_squared_norm<Element>(params.q, problem.batch, problem.heads,
                                                         problem.queries, problem.dim);
    if (lane_index() == 0) atomicMax(&norms.key, key), atomicMax(&norms.query, query);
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
