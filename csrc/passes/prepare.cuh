// Before the backward: fills in each query's statistics and clears its dQ accumulators.
#pragma once

#include "passes/config.h"
#include "primitives/numeric.cuh"

namespace cute_attn::passes {

template <class Element>
CUTE_DEVICE void prepare(const BackwardParams& params) {
  const int lanes = blockDim.x / kQueriesPerBlock;  // Of one query: 4 or 8.
  struct alignas(16) Vector {
    Element values[kVector<Element>];
  };
  const Problem& problem = params.problem;
  const Workspace& workspace = params.workspace;
  // Last head first: the backward starts on the first heads, and finds them in L2.
  const auto [sequence, head, first, first_tile] = query_block(params, gridDim.x - 1 - blockIdx.x);
  const int query = first + (lanes == 4 ? threadIdx.x / 4 : threadIdx.x / 8);
  const int lane = threadIdx.x & (lanes - 1);

  if (params.schedule.tickets && blockIdx.x == 0 && threadIdx.x == 0) *params.schedule.tickets = 0;

  if (first < 0) return;

  // The gradient of the scores is a difference with delta, which fp32 inputs want to the last bit.
  using Sum = conditional_t<is_same_v<Element, float>, double, float>;
  Sum delta = 0;
  SplitLse lse{0, -kInfinity};
  const int64_t index = problem.first_query_index(sequence, head) + query;
  if (query < sequence.band.rows) {
    const int entry = sequence.queries.entry, row = sequence.queries.first_row + query;
    lse = params.lse[index];
    auto* out = reinterpret_cast<const Vector*>(params.out.row<Element>(entry, head, row));
    auto* grad = reinterpret_cast<const Vector*>(params.grad_out.row<Element>(entry, head, row));
#pragma unroll 2
    for (int i = lane; i < problem.dim_v / kVector<Element>; i += lanes) {
      const Vector out_values = out[i], grad_values = grad[i];
      CUTE_UNROLL
      for (int j = 0; j < kVector<Element>; ++j) {
        delta += Sum(out_values.values[j]) * Sum(grad_values.values[j]);
      }
    }
  }

  auto* grad_q = reinterpret_cast<float4*>(workspace.grad_q_strip(first_tile, first));
  for (int i = threadIdx.x; i < kQueriesPerBlock * workspace.dim / 4; i += blockDim.x) {
    grad_q[i] = {0, 0, 0, 0};
  }

  delta = lanes == 4 ? lanes_sum<4>(delta) : lanes_sum<8>(delta);
  if (lane != 0) return;
  const bool sees_keys = lse.rest != -kInfinity;
  if (params.grad_lse && sees_keys) delta -= params.grad_lse[index];
  workspace.stat(first_tile, query, 0) = lse.shift;
  workspace.stat(first_tile, query, 1) = sees_keys ? lse.rest * kLog2e : kInfinity;
  workspace.stat(first_tile, query, 2) = sees_keys ? delta : 0;
  if (params.sink_terms && query < sequence.band.rows) {
    // A sink is a key whose value is 0.
    const float probability = expf(problem.sinks[head] - lse.shift - lse.rest);
    params.sink_terms[index] = sees_keys ? -probability * delta : 0;
  }
  if (workspace.tokens && query - first < Workspace::kTokensPerTile) {
    workspace.tile_tokens(first_tile + workspace.tile_queries.quotient(query))[query - first] = 0;
  }
}

}  // namespace cute_attn::passes
