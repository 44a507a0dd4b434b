// The config and the parameters of short_forward.cuh.
#pragma once

#include "attention/call.h"
#include "launch/kernel.h"
#include "schedule/schedule.h"

namespace cute_attn::sm80 {

struct ShortForwardParams : ForwardCall {
  Schedule schedule;
};

struct ShortForwardConfig {
  using Params = ShortForwardParams;
  static constexpr int queries = 64, warps = 4, stages = 2;

  int dim;
  int keys;
  int blocks_per_sm;

  constexpr KernelSpec spec() const {
    return {.pass = Pass::forward,
            .family = Family::sm80,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = stages * 2 * (queries + keys) * dim * kHalfBytes,
            .blocks_per_sm = blocks_per_sm};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"all_keys"}}; }
};

}  // namespace cute_attn::sm80
