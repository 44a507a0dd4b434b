// The config and the parameters of backward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/key_tile.h"

namespace cute_attn::sm80 {

struct BackwardConfig {
  using Params = KeyTileParams;
  static constexpr bool packed = false, ordered = false, whole_heads = false;
  static constexpr QueryOrder query_order = QueryOrder::descending;

  int dim, dim_v = dim;
  int queries, keys;
  int warps;
  // So many warps lie along the rows of each product. The rest divide its columns.
  int score_warps;  // S and dP are (keys, queries).
  int kv_warps;     // dK and dV are (keys, dim).
  int q_warps;      // dQ is (queries, dim).
  int stages = 2;   // Q and dO have so many buffers.
  // It serves only calls in which one tile holds all keys, so dQ needs no accumulators. Any general
  // variant does without them in such a call.
  bool all_keys = false;
  int blocks_per_sm = 1;
  bool follows_late = false;  // It loads its first tiles while the preprocess is running.

  // A warp that owns whole keys throughout feeds P and dS to dV and dK from its registers.
  constexpr bool warps_own_keys() const { return score_warps == warps && kv_warps == warps; }

  constexpr KernelSpec spec() const {
    const int score_tiles = warps_own_keys() ? 1 : 2;
    const int elements = (keys + stages * queries) * (dim + dim_v) + score_tiles * keys * queries;
    const int stats_bytes = stages * queries * kStatsPerQuery * int{sizeof(float)};
    return {.pass = Pass::backward,
            .family = Family::sm80,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = elements * kHalfBytes + stats_bytes,
            .blocks_per_sm = blocks_per_sm,
            .follows_late = follows_late};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"all_keys", all_keys}}; }
};

}  // namespace cute_attn::sm80
