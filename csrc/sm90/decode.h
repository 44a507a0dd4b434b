// The config of decode.cuh.
#pragma once

#include "sm90/decode_loads.h"

namespace cute_attn::sm90 {

struct DecodeConfig {
  using Params = TmaDecodeParams;
  static constexpr int queries = 2 * kWarpgroupRows;

  int dim;
  int keys;
  int stages;  // K and V have so many buffers each.

  constexpr KernelSpec spec() const {
    return {.pass = Pass::forward,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes = (queries + 2 * stages * keys) * dim * kHalfBytes + kDecodeBarrierBytes,
            .hopeless_width = 4,
            .decodes = true,
            .invariant = true};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Summary launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"decodes"}, {"sinks"}}; }
};

}  // namespace cute_attn::sm90
