// The config and the parameters of backward.cuh.
#pragma once

#include "launch/kernel.h"
#include "sm90/backward_loads.h"

namespace cute_attn::sm90 {

struct BackwardParams : BackwardLoadParams {
  TensorMap grad_q_map, grad_k_map, grad_v_map;
  float* carried;  // The sums of CarriedGradQ are (block, head of the group, workspace tile).
};

struct BackwardConfig {
  using Params = BackwardParams;
  static constexpr int queries = kWarpgroupRows;
  static constexpr bool all_keys = false;
  static constexpr QueryOrder query_order = QueryOrder::ascending;
  static constexpr bool grad_out_with_q = true;  // One barrier serves both.
  static constexpr int kReleaseBytes = 256;      // These are the slots of DqReleases.

  int dim, dim_v = dim;
  int keys = 2 * kWarpgroupRows;  // Each 64 have a consumer warpgroup.
  int stages = 2;                 // Q and dO have so many buffers each.
  int kv_stages = 1;  // With two, the next tile of keys arrives while this one is in use.
  bool kv_in_registers = false;
  bool mask_in_shared = false;  // A tile of an additive mask travels with Q.
  int dq_warps = 0;             // It is 4 if a third warpgroup computes dQ.
  bool packed = false;   // It takes packed sequences as a plain variant, and fuses their PrePost.
  bool ordered = false;  // It is deterministic on request as a plain variant.
  bool whole_heads = false;  // A block takes all of a head's tiles of keys, and stores dQ itself.
  PlainMask mask = PlainMask::none;  // With whole heads, it must be a key mask of one tile.
  PlainTransform transform = PlainTransform::none;
  bool dropout = false;
  // It waits for dS's buffer before dP, and so keeps ptxas from moving the wait for dP up among the
  // exponentials.
  bool awaits_grads_late = false;
  // It adds to dQ without TMA, which is faster where L2 is the bound and another block fills the
  // wait.
  bool adds_from_registers = false;
  bool fetches_stats = false;  // It loads the statistics while S is running, which takes registers.

  constexpr int consumers() const { return keys / kWarpgroupRows; }
  constexpr int grad_out_stages() const { return stages; }
  constexpr bool can_fuse_pre_post() const { return !whole_heads && mask == PlainMask::none; }

  constexpr KernelSpec spec() const {
    const int elements = (kv_stages * keys + stages * queries) * (dim + dim_v) +
                         (consumers() + (mask_in_shared ? stages : 0)) * keys * queries;
    const int floats = (keys + dq_warps * kWarpRows) * dim + stages * queries * kStatsPerQuery;
    return {.pass = Pass::backward,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = (1 + consumers()) * kWarpgroupThreads + 32 * dq_warps,
            .shared_bytes =
                elements * kHalfBytes + floats * int{sizeof(float)} + kBarrierBytes + kReleaseBytes,
            .blocks_per_sm = blocks_per_sm_with(consumers()),
            .mask = mask,
            .transform = transform,
            .dropout = dropout};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const {
    return {{"packed", packed},
            {"ordered", ordered},
            feature_of(mask),
            feature_of(transform),
            {"only_dropout", dropout},
            {"whole_heads", whole_heads},
            {"fuses_pre_post", can_fuse_pre_post()}};
  }
};

}  // namespace cute_attn::sm90
