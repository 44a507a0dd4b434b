// The parameters of sum_partials.cuh.
#pragma once

#include "schedule/mask_gradient.h"

namespace cute_attn::passes {

constexpr int kSumThreads = 256;

// A block takes `across` elements of a mask's gradient, and its teams divide their terms.
struct SumParams {
  const float* partials;
  void* gradient;
  int elements, terms;
  int rows, columns;  // These are the sizes of a plane of the partials.
  int64_t split_stride;
  FastDivmod queries, keys;  // These are the gradient's.
  FastDivmod summed_rows, summed_columns;
  FastDivmod across = kSumThreads;

  static constexpr SumParams make(const MaskGradient& layout, MaskShape shape, int sms) {
    const int summed_rows = layout.rows / shape.queries;
    const int summed_columns = layout.columns / shape.keys;
    SumParams params{.elements = shape.batch * shape.heads * shape.queries * shape.keys,
                     .terms = layout.splits * summed_rows * summed_columns,
                     .rows = layout.rows,
                     .columns = layout.columns,
                     .split_stride = layout.size_of_a_split(),
                     .queries = shape.queries,
                     .keys = shape.keys,
                     .summed_rows = summed_rows,
                     .summed_columns = summed_columns};
    constexpr int kLeastTerms = 4, kBlocksPerSm = 4;
    while (params.across > 1 && params.blocks() < kBlocksPerSm * sms &&
           params.terms > kLeastTerms * params.teams()) {
      params.across = params.across / 2;
    }
    return params;
  }

  constexpr int blocks() const { return ceil_div(elements, across); }
  CUTE_ATTN_HOST_DEVICE constexpr int teams() const { return across.quotient(kSumThreads); }
};

}  // namespace cute_attn::passes
