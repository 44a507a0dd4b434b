// The config of latent_decode.cuh.
#pragma once

#include "sm90/decode_loads.h"

namespace cute_attn::sm90 {

struct LatentDecodeConfig {
  using Params = TmaDecodeParams;
  static constexpr int queries = kWarpgroupRows, keys = 64, stages = 2;
  static constexpr int half = 256;  // Each consumer has so many columns of the output.

  int dim;

  constexpr KernelSpec spec() const {
    constexpr int kHandOverBytes =
        queries * keys * kHalfBytes + (4 * kWarpgroupThreads + queries) * sizeof(float);
    return {.pass = Pass::forward,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = 2 * half,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes =
                (queries + stages * keys) * dim * kHalfBytes + kHandOverBytes + kDecodeBarrierBytes,
            .hopeless_width = 4,
            .decodes = true,
            .invariant = true};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"decodes"}, {"sinks"}, {"latent"}}; }
};

}  // namespace cute_attn::sm90
