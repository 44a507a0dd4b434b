// The config and the parameters of forward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/query_tile.h"

namespace cute_attn::sm80 {

struct ForwardConfig {
  using Params = QueryTileParams;
  static constexpr bool packed = false;  // Only general variants take packed sequences.

  int dim, dim_v = dim;
  int queries, keys;
  int warps;
  // So many warps lie along the queries. The warps beside them repeat their scores, and divide the
  // columns of an output that is too wide for one warp's registers.
  int query_warps = warps;
  bool q_in_registers = false;
  int blocks_per_sm = 1;
  bool decodes = false;  // It has GQA packing and split-KV, and reads caches.

  constexpr KernelSpec spec() const {
    return {.pass = Pass::forward,
            .family = Family::sm80,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = (queries * dim + keys * (dim + dim_v)) * kHalfBytes,
            .blocks_per_sm = blocks_per_sm,
            .hopeless_width = decodes ? 4 : 2};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Summary launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"decodes", decodes}, {"sinks"}}; }
};

}  // namespace cute_attn::sm80
