// The config and the parameters of fp32_backward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/key_tile.h"

namespace cute_attn::sm80 {

struct Fp32BackwardConfig {
  using Params = KeyTileParams;
  static constexpr bool packed = false, ordered = false, whole_heads = false, all_keys = false;
  static constexpr QueryOrder query_order = QueryOrder::descending;
  static constexpr int queries = 32;

  int dim;
  int keys;
  int warps;
  int score_warps, kv_warps, q_warps;  // See BackwardConfig.
  int blocks_per_sm;

  constexpr KernelSpec spec() const {
    const int elements = 2 * ((keys + queries) * dim + keys * queries);
    return {.pass = Pass::backward,
            .family = Family::sm80,
            .arithmetic = Arithmetic::bf16x3,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = 3 * elements * kHalfBytes + int{sizeof(QueryStats<queries>)},
            .blocks_per_sm = blocks_per_sm};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {}; }
};

}  // namespace cute_attn::sm80
