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
  bool q_in_registers = false;
  int blocks_per_sm = 1;

  constexpr KernelSpec spec() const {
    return {.pass = Pass::forward,
            .family = Family::sm80,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = (queries * dim + keys * (dim + dim_v)) * kHalfBytes,
            .blocks_per_sm = blocks_per_sm};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"sinks"}}; }
};

}  // namespace cute_attn::sm80
