// The config and the parameters of decode.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/query_tile.h"

namespace cute_attn::sm80 {

struct DecodeConfig {
  using Params = QueryTileParams;
  static constexpr int queries = GqaPacking::kWarpRows;
  static constexpr int warps = 4;
  static constexpr bool decodes = true, packed = false;

  int dim;
  int keys;  // Each warp has tiles of its own, with so many.
  int blocks_per_sm;

  constexpr KernelSpec spec() const {
    return {.pass = Pass::forward,
            .family = Family::sm80,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = (queries + 2 * warps * keys) * dim * kHalfBytes +
                            warps * queries * int{sizeof(SplitLse)},
            .blocks_per_sm = blocks_per_sm,
            .hopeless_width = 4};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Summary launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"decodes"}, {"sinks"}}; }
};

}  // namespace cute_attn::sm80
