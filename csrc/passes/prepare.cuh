// Before the backward: fills in each query's statistics and clears its dQ accumulators.
#pragma once

#include "passes/config.h"
#include "primitives/numeric.cuh"

namespace cute_attn::passes {

template <class Element>
CUTE_DEVICE void prepare(const BackwardParams& params) {
  constexpr int kLanesPerQuery = kPrepareThreads / kQueriesPerBlock;
  struct alignas(16) Vector {
    Element values[kVector<Element>];
  };
  const Problem& problem = params.problem;
  const Workspace& workspace = params.workspace;
  // Last head first: the backward starts on the first heads, and finds them in L2.
  const auto [flat_head, batch, head, first] = query_block(params, gridDim.x - 1 - blockIdx.x);
  const Sequence sequence = problem.sequence(batch);
  const int query = first + threadIdx.x / kLanesPerQuery;
  const int lane = threadIdx.x % kLanesPerQuery;

  if (params.schedule.tickets && blockIdx.x == 0 && threadIdx.x == 0) *params.schedule.tickets = 0;

  float delta = 0;
  SplitLse lse{0, -kInfinity};
  if (query < sequence.band.rows) {
    const int row = sequence.first_query + query;
    lse = params.lse[flat_head * problem.queries + row];
    auto* out = reinterpret_cast<const Vector*>(params.out.row<Element>(batch, head, row));
    auto* grad = reinterpret_cast<const Vector*>(params.grad_out.row<Element>(batch, head, row));
#pragma unroll 2
    for (int i = lane; i < problem.dim_v / kVector<Element>; i += kLanesPerQuery) {
      const Vector out_values = out[i], grad_values = grad[i];
      CUTE_UNROLL
      for (int j = 0; j < kVector<Element>; ++j) {
        delta += float(out_values.values[j]) * float(grad_values.values[j]);
      }
    }
  }

  auto* grad_q = reinterpret_cast<float4*>(workspace.grad_q_strip(flat_head, first));
  for (int i = threadIdx.x; i < kQueriesPerBlock * workspace.dim / 4; i += kPrepareThreads) {
    grad_q[i] = {0, 0, 0, 0};
  }

  delta = lanes_sum<kLanesPerQuery>(delta);
  if (lane == 0) {
    // The three arrays of QueryStats.
    const int tile = workspace.tile_queries;
    float* stats = workspace.tile_stats(flat_head, query / tile) + query % tile;
    stats[0] = lse.shift;
    stats[tile] = lse.rest == -kInfinity ? kInfinity : lse.rest * kLog2e;
    stats[2 * tile] = delta;
  }
}

}  // namespace cute_attn::passes
