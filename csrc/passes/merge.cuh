// Combines attention over disjoint sets of keys, and differentiates that. A warp takes a row.
#pragma once

#include "passes/lse_weights.cuh"
#include "passes/merge.h"

namespace cute_attn::passes {

CUTE_DEVICE auto weights_of(const MergeParams& params, int64_t row) {
  return LseWeights(params.partials, [&params, row](int partial) {
    return params.lses[partial * params.rows + row];
  });
}

CUTE_DEVICE int64_t merged_row() { return int64_t{blockIdx.x} * kMergeRows + warp_index(); }

// A partial with no weight is not read: it may hold anything.
template <class Element>
CUTE_DEVICE void merge(const MergeParams& params) {
  constexpr int kColumns = 4;  // A lane has so many loads in flight.
  const int64_t row = merged_row();
  if (row >= params.rows) return;
  const LseWeights weights = weights_of(params, row);
  for (int first = lane_index(); first < params.dim; first += 32 * kColumns) {
    float sums[kColumns] = {};
    for (int partial = 0; partial < params.partials; ++partial) {
      const float weight = weights[partial];
      const auto* out =
          static_cast<const Element*>(params.outs) + (partial * params.rows + row) * params.dim;
      CUTE_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        if (weight != 0 && first + 32 * i < params.dim)
          sums[i] += weight * float(out[first + 32 * i]);
      }
    }
    auto* merged = static_cast<Element*>(params.out) + row * params.dim;
    CUTE_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      if (first + 32 * i < params.dim) merged[first + 32 * i] = Element(sums[i]);
    }
  }
  if (lane_index() == 0) params.lse[row] = weights.lse();
}

// `out` and `lse` hold the gradients of the merged results.
template <class Element>
CUTE_DEVICE void merge_backward(const MergeParams& params) {
  const int64_t row = merged_row();
  if (row >= params.rows) return;
  const LseWeights weights = weights_of(params, row);
  const auto* grad = static_cast<const Element*>(params.out) + row * params.dim;
  float mean = 0;
  for (int partial = 0; partial < params.partials; ++partial) {
    const float weight = weights[partial];
    const int64_t first = (partial * params.rows + row) * params.dim;
    float dot = 0;
    for (int i = lane_index(); i < params.dim; i += 32) {
      static_cast<Element*>(params.grad_outs)[first + i] = Element(weight * float(grad[i]));
      if (weight != 0)
        dot += float(grad[i]) * float(static_cast<const Element*>(params.outs)[first + i]);
    }
    dot = lanes_sum<32>(dot);
    mean += weight * dot;
    if (lane_index() == partial % 32) params.grad_lses[partial * params.rows + row] = dot;
  }
  for (int partial = lane_index(); partial < params.partials; partial += 32) {
    float& grad_lse = params.grad_lses[partial * params.rows + row];
    grad_lse = weights[partial] == 0 ? 0 : weights[partial] * (grad_lse - mean + params.lse[row]);
  }
}

}  // namespace cute_attn::passes
