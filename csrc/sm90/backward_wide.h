// The config and the parameters of backward_wide.cuh.
#pragma once

#include "launch/kernel.h"
#include "sm90/backward_loads.h"

namespace cute_attn::sm90 {

struct WideBackwardParams : BackwardLoadParams {
  TensorMap grad_k_map, grad_v_map;
};

// One consumer warpgroup owns dV, and the other dK.
struct WideBackwardConfig {
  using Params = WideBackwardParams;
  static constexpr int queries = kWarpgroupRows;
  static constexpr int stages = 2;  // Q has so many buffers.
  static constexpr int kv_stages = 1;
  static constexpr bool all_keys = false, ordered = false;
  static constexpr QueryOrder query_order = QueryOrder::ascending;
  static constexpr int dq_split = 64;  // The owner of dV computes the columns of dQ before this.
  static constexpr bool grad_out_with_q = false, mask_in_shared = false, packed = false,
                        whole_heads = false;

  int dim, dim_v = dim;
  int keys;
  int do_stages = 2;
  bool dq_through_shared = false;  // dQ leaves by TMA, and not straight from the registers.
  bool passes_weights = false;     // A general variant needs this third tile of scores.

  constexpr int grad_out_stages() const { return do_stages; }
  constexpr int score_tiles() const { return passes_weights ? 3 : 2; }
  constexpr bool can_fuse_pre_post() const { return true; }

  constexpr KernelSpec spec() const {
    const int elements = keys * (dim + dim_v + score_tiles() * queries) +
                         queries * (stages * dim + do_stages * dim_v);
    const int floats = queries * (stages * kStatsPerQuery + (dq_through_shared ? dim : 0));
    return {.pass = Pass::backward,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes = elements * kHalfBytes + floats * int{sizeof(float)} + kBarrierBytes};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"fuses_pre_post"}}; }
};

}  // namespace cute_attn::sm90
