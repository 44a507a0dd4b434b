// The end of a split-KV forward: merges the splits' partial results. A block takes 128 columns of a
// query, and its warps divide the splits. The pass is short, so its time is that of fetching its
// instructions and of one round of loads.
#pragma once

#include "attention/partial_result.cuh"
#include "passes/combine.h"

namespace cute_attn::passes {

template <class Element>
CUTE_DEVICE void combine(const CombineParams& params) {
  using Result = PartialResult<Element>;
  constexpr int kInFlight = 4;
  __shared__ Result of_warps[kCombineWarps][32];
  const Problem& problem = params.problem;
  int index = blockIdx.x;
  const int column = params.column_tiles.divmod(index) * kCombineColumns + 4 * lane_index();
  const int warps = blockDim.x / 32;
  const bool exists = column < problem.dim_v;

  Result result = Result::of_no_key();
  CUTE_NO_UNROLL
  for (int first = warp_index(); first < params.splits && exists; first += kInFlight * warps) {
    Result partials[kInFlight];
    CUTE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t row = min(first + i * warps, params.splits - 1) * problem.query_count() + index;
      partials[i] = Result::of(params.partials.lse[row], [&](int) {
        return *reinterpret_cast<const float4*>(params.partials.out + row * problem.dim_v + column);
      });
    }
    CUTE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * warps < params.splits) result.absorb(partials[i]);
    }
  }
  of_warps[warp_index()][lane_index()] = result;
  __syncthreads();
  if (warp_index() > 0 || !exists) return;
  CUTE_NO_UNROLL
  for (int warp = 1; warp < warps; ++warp) result.absorb(of_warps[warp][lane_index()]);

  if (params.lse && column == 0) params.lse[index] = result.lse();
  const int query = params.queries.divmod(index), head = problem.heads.divmod(index);
  result.store(params.out.row<Element>(index, head, query) + column);
}

}  // namespace cute_attn::passes
