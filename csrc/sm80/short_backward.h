// The config and the parameters of short_backward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/mask_gradient.h"

namespace cute_attn::sm80 {

// It is chosen as the kernel of the mask's gradient, and then replaces the backward's too.
struct ShortBackwardConfig {
  using Params = MaskGradientParams;
  static constexpr int length = 64, warps = 4;

  int dim;
  int blocks_per_sm;

  constexpr KernelSpec spec() const {
    const int elements = (2 * 4 + 3) * length * dim + 2 * length * length;
    const int stats_bytes = 2 * length * kStatsPerQuery * int{sizeof(float)};
    return {.pass = Pass::mask_gradient,
            .family = Family::sm80,
            .dim = dim,
            .dim_v = dim,
            .queries = length,
            .keys = length,
            .threads = 32 * warps,
            .shared_bytes = elements * kHalfBytes + stats_bytes,
            .blocks_per_sm = blocks_per_sm};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"all_keys"}}; }
};

}  // namespace cute_attn::sm80
