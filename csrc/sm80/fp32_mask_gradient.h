// The config and the parameters of fp32_mask_gradient.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/mask_gradient.h"

namespace cute_attn::sm80 {

struct Fp32MaskGradientConfig {
  using Params = MaskGradientParams;
  static constexpr int queries = 32, keys = 32, warps = 4;

  int dim;
  int blocks_per_sm;

  constexpr KernelSpec spec() const {
    const int elements = 2 * (keys + queries) * dim;
    return {.pass = Pass::mask_gradient,
            .family = Family::sm80,
            .arithmetic = Arithmetic::bf16x3,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = 3 * elements * kHalfBytes + int{sizeof(QueryStats<queries>)},
            .blocks_per_sm = blocks_per_sm};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {}; }
};

}  // namespace cute_attn::sm80
