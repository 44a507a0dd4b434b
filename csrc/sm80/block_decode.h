// The config and the parameters of block_decode.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/decode_work.h"

namespace cute_attn::sm80 {

struct BlockDecodeConfig {
  using Params = DecodeParams;
  static constexpr int warps = 4;

  int dim;
  // Each 16 queries have a warp. The other warps repeat those scores, and divide the columns of an
  // output that is too wide for one warp's registers.
  int queries, keys;
  int blocks_per_sm;

  constexpr KernelSpec spec() const {
    return {.pass = Pass::forward,
            .family = Family::sm80,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = (queries + 2 * keys) * dim * kHalfBytes,
            .blocks_per_sm = blocks_per_sm,
            .hopeless_width = 4,
            .decodes = true,
            .invariant = true};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"decodes"}, {"sinks"}}; }
};

}  // namespace cute_attn::sm80
