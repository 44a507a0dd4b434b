// The config and the parameters of mask_gradient.cuh.
#pragma once

#include "fp64/tile.h"
#include "schedule/mask_gradient.h"

namespace cute_attn::fp64 {

struct MaskGradientConfig {
  using Params = MaskGradientParams;

  int dim;
  int blocks_per_sm;

  constexpr KernelSpec spec() const {
    return warp_spec(Pass::mask_gradient, dim, kTileRows, blocks_per_sm);
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {}; }
};

}  // namespace cute_attn::fp64
