// The config and the parameters of decode.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/decode_work.h"

namespace cute_attn::sm80 {

struct DecodeConfig {
  using Params = DecodeParams;
  static constexpr int queries = GqaPacking::kWarpRows;
  static constexpr int warps = 4;

  int dim;
  int keys;  // Each warp has tiles of its own, with so many.
  int blocks_per_sm;
  bool descales = false;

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
            .hopeless_width = 4,
            .decodes = true,
            .descales = descales};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Summary launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"decodes"}, {"sinks"}, {"descales", descales}}; }
};

}  // namespace cute_attn::sm80
