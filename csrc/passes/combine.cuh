// The end of a split-KV forward: merges the splits' partial results. A warp takes a query.
#pragma once

#include "attention/softmax.cuh"
#include "passes/combine.h"
#include "passes/lse_weights.cuh"

namespace cute_attn::passes {

template <class Element>
CUTE_DEVICE void combine(const CombineParams& params) {
  using Real = typename ElementTraits<Element>::Sum;
  constexpr int kInFlight = 16;  // The pass is short, so its time is that of a chain of loads.
  const Problem& problem = params.problem;
  const int splits = params.splits;
  const int count = problem.query_count(), index = blockIdx.x * kCombineRows + warp_index();
  if (index >= count) return;
  const int flat_head = index / problem.queries;
  Element* out =
      params.out.row<Element>(problem.heads.quotient(flat_head), problem.heads.remainder(flat_head),
                              index % problem.queries);

  auto partial = [&](int split, int column) {
    const float* row = params.partials.out + (int64_t{split} * count + index) * problem.dim_v;
    return reinterpret_cast<const float4*>(row + column);
  };
  // The first partial results travel while the weights are computed.
  CUTE_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    if (i < splits && 4 * lane_index() < problem.dim_v)
      prefetch_to_l1(partial(i, 4 * lane_index()));
  }

  const SplitLse* lses = params.partials.lse + index;
  float shift = -kInfinity;
  for (int split = lane_index(); split < splits; split += 32) {
    const SplitLse lse = lses[split * count];
    if (lse.rest != -kInfinity) shift = fmaxf(shift, lse.shift);
  }
  shift = lanes_max<32>(shift);
  if (shift == -kInfinity) shift = 0;
  const LseWeights weights(splits, [&](int split) {
    const SplitLse lse = lses[split * count];
    return lse.rest == -kInfinity ? lse.rest : Real{lse.shift} - shift + lse.rest;
  });
  if (params.lse && lane_index() == 0) {
    params.lse[index] = kIsCoarse<Element> ? SplitLse{shift, float(weights.lse())}
                                           : precise_lse(shift, weights.lse());
  }

  for (int first_column = 0; first_column < problem.dim_v; first_column += 4 * 32) {
    const int column = first_column + 4 * lane_index();
    Real sum[4] = {};
    for (int first = 0; first < splits; first += kInFlight) {
      float4 partials[kInFlight];
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const bool exists = first + i < splits && column < problem.dim_v;
        partials[i] = exists ? *partial(first + i, column) : float4{};
      }
      const Real own = first + int(lane_index()) < splits ? weights[first + lane_index()] : 0;
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Real weight = __shfl_sync(kWholeWarp, own, i);
        sum[0] += weight * partials[i].x, sum[1] += weight * partials[i].y;
        sum[2] += weight * partials[i].z, sum[3] += weight * partials[i].w;
      }
    }
    using Run = conditional_t<sizeof(Element) == 4, float4, uint2>;
    alignas(Run)
        const Element run[4] = {Element(sum[0]), Element(sum[1]), Element(sum[2]), Element(sum[3])};
    if (column < problem.dim_v) {
      __stcg(reinterpret_cast<Run*>(out + column), *reinterpret_cast<const Run*>(run));
    }
  }
}

}  // namespace cute_attn::passes
