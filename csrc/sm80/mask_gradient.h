// The config and the parameters of mask_gradient.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/mask_gradient.h"

namespace cute_attn::sm80 {

struct MaskGradientConfig {
  using Params = MaskGradientParams;

  int queries, keys;
  int slice;  // A stage holds so many columns of the head dim.
  int stages;
  int warps, query_warps;
  int blocks_per_sm = 1;

  constexpr KernelSpec spec() const {
    const int stage_bytes =
        (queries + keys) * slice * kHalfBytes + queries * kStatsPerQuery * int{sizeof(float)};
    return {.pass = Pass::mask_gradient,
            .family = Family::sm80,
            .dim = kAnyDim,
            .dim_v = kAnyDim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = stages * stage_bytes,
            .blocks_per_sm = blocks_per_sm,
            .follows_late = true};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {}; }
};

}  // namespace cute_attn::sm80
