// The config and the parameters of unfused.cuh.
#pragma once

#include "launch/kernel.h"
#include "sm90/hardware.h"
#include "unfused/params.h"

namespace cute_attn::sm90 {

struct UnfusedParams : unfused::Params {
  TensorMap input_maps[4];  // Their boxes are 64 wide, and as high as a Box or a held Stage.
  TensorMap output_maps[2];
};

struct UnfusedConfig {
  using Params = UnfusedParams;
  static constexpr int depth = 64;  // A stage holds so much of a product's depth.
  // What the stages leave of this holds tiles on their way out.
  static constexpr int buffer_bytes = 224 << 10;

  Pass pass;
  unfused::Tiling tiling;
  // Scores are short products with much to store, so they may trade stages for that room.
  int score_stages = tiling.stages;

  constexpr KernelSpec spec() const {
    return tiling.spec(pass, Family::sm90, 3 * kWarpgroupThreads, buffer_bytes + kBarrierBytes,
                       /*blocks_per_sm=*/1);
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"unfused"}}; }
};

}  // namespace cute_attn::sm90
