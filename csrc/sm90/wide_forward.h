// The config and the parameters of wide_forward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/query_tile.h"
#include "sm90/hardware.h"

namespace cute_attn::sm90 {

struct WideForwardParams : QueryTileParams {
  TensorMap q_map, k_map, v_map, out_map;
  int clocks_apart;  // Each block starts so much later than the one before.
};

struct WideForwardConfig {
  using Params = WideForwardParams;
  static constexpr int queries = 2 * kWarpgroupRows, keys = 512;
  static constexpr int score_keys = keys / 2;  // The accumulator of S is so wide.
  static constexpr int columns = 128;          // That of O is so wide.
  static constexpr int depth = 64;             // A step takes so much of either product's depth.
  static constexpr int stages = 12;
  static constexpr bool packed = false;

  int dim;

  constexpr KernelSpec spec() const {
    return {.pass = Pass::forward,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes = (stages * depth + queries) * columns * kHalfBytes + kBarrierBytes,
            .hopeless_width = dim};  // It pays for the problem's head dims, and not for its own.
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"all_keys"}}; }
};

}  // namespace cute_attn::sm90
