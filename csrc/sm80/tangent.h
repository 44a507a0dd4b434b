// The config of tangent.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/tangent_params.h"

namespace cute_attn::sm80 {

struct TangentConfig : TangentWalks {
  using Params = TangentParams;
  static constexpr int queries = 64, keys = queries, warps = 8;
  static constexpr bool whole_heads = true;   // No walk is split.
  static constexpr int kResultColumns = 128;  // Wider results take a block for each so many.

  Pass pass;
  Arithmetic arithmetic = Arithmetic::half;

  // Each of them computes the scores anew.
  CUTE_ATTN_HOST_DEVICE constexpr int blocks_of_a_tile(const Problem& problem) const {
    if (pass == Pass::tangent_statistics) return 1;
    return ceil_div(max(problem.is_second_order ? problem.dim : 0, problem.dim_v), kResultColumns);
  }

  constexpr KernelSpec spec() const {
    // It has two tiles of weights. Beside them, 16 bits have eight slots, and fp32 four of half the
    // width.
    const int tiles = arithmetic == Arithmetic::half ? 2 + 8 : 3 * (2 + 2);
    return {.pass = pass,
            .family = Family::sm80,
            .arithmetic = arithmetic,
            .dim = kAnyDim,
            .dim_v = kAnyDim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = tiles * queries * keys * kHalfBytes};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const {
    return {{"first_order", pass <= Pass::tangent_by_queries}, {"second_order"}};
  }
};

}  // namespace cute_attn::sm80
