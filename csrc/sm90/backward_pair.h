// The config of backward_pair.cuh.
#pragma once

#include "launch/kernel.h"
#include "sm90/backward_loads.h"

namespace cute_attn::sm90 {

struct PairBackwardConfig {
  using Params = BackwardLoadParams;
  static constexpr int cluster = 2, consumers = 2 * cluster;  // These count through the pair.
  static constexpr int queries = kWarpgroupRows, keys = consumers * kWarpgroupRows;
  static constexpr int stages = 2, kv_stages = 1;
  static constexpr QueryOrder query_order = QueryOrder::ascending;
  static constexpr bool all_keys = false, whole_heads = false, mask_in_shared = false;
  static constexpr bool grad_out_with_q = true, awaits_grads_late = true;

  // BackwardConfig explains these.
  int dim, dim_v = dim;
  bool packed = false;
  bool ordered = false;
  PlainTransform transform = PlainTransform::none;
  bool fetches_stats = true;

  int producer_registers = 24;  // With 40, the consumers get 232.
  int held_columns = 0;         // A consumer keeps so many of K's in its spare registers.

  constexpr int grad_out_stages() const { return stages; }
  constexpr bool can_fuse_pre_post() const { return true; }

  constexpr KernelSpec spec() const {
    const int elements = keys * dim + keys / cluster * dim_v + stages * queries * (dim + dim_v) +
                         consumers / cluster * keys * queries;
    return {.pass = Pass::backward,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes =
                elements * kHalfBytes + stages * int{sizeof(QueryStats<queries>)} + kBarrierBytes,
            .cluster = cluster,
            .transform = transform};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const {
    return {{"packed", packed}, {"ordered", ordered}, feature_of(transform), {"fuses_pre_post"}};
  }
};

}  // namespace cute_attn::sm90
