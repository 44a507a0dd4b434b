// The config and the parameters of backward_deferred.cuh.
#pragma once

#include "launch/kernel.h"
#include "sm90/backward_loads.h"
#include "sm90/deferred_scores.h"

namespace cute_attn::sm90 {

struct DeferredBackwardParams : BackwardLoadParams {
  DeferredScores deferred;
};

// One consumer warpgroup owns dV, the other owns dK, and dQ is left to a second launch.
struct DeferredBackwardConfig {
  using Params = DeferredBackwardParams;
  static constexpr int queries = kWarpgroupRows, keys = kWarpgroupRows;
  static constexpr int kv_stages = 1;
  static constexpr bool all_keys = false, ordered = false;
  static constexpr QueryOrder query_order = QueryOrder::ascending;
  static constexpr bool grad_out_with_q = false, mask_in_shared = false, packed = false,
                        whole_heads = false;

  int dim, dim_v = dim;
  int stages;  // Q and dO have so many buffers each.
  bool kv_in_registers = false;
  PlainTransform transform = PlainTransform::none;

  constexpr int grad_out_stages() const { return stages; }
  constexpr bool can_fuse_pre_post() const { return false; }

  constexpr KernelSpec spec() const {
    const int elements = (keys + stages * queries) * (dim + dim_v) + 3 * keys * queries;
    const int floats = stages * queries * kStatsPerQuery;
    return {.pass = Pass::backward,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes = elements * kHalfBytes + floats * int{sizeof(float)} + kBarrierBytes,
            .transform = transform};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"defers"}, feature_of(transform)}; }
};

}  // namespace cute_attn::sm90
