// The config and the parameters of unfused.cuh.
#pragma once

#include "launch/kernel.h"
#include "unfused/params.h"

namespace cute_attn::sm80 {

struct UnfusedConfig {
  using Params = unfused::Params;
  static constexpr int warps = 8;
  static constexpr int depth = 32;  // A stage holds so much of a product's depth.

  Pass pass;
  unfused::Tiling tiling;
  int blocks_per_sm = 1;

  constexpr KernelSpec spec() const {
    const int stage_bytes = tiling.parts * (tiling.queries + tiling.widest()) * depth * kHalfBytes;
    return tiling.spec(pass, Family::sm80, 32 * warps, tiling.stages * stage_bytes, blocks_per_sm);
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"unfused"}}; }
};

}  // namespace cute_attn::sm80
