// The config and the parameters of backward.cuh.
#pragma once

#include "fp64/tile.h"
#include "schedule/backward_params.h"

namespace cute_attn::fp64 {

struct BackwardConfig {
  using Params = KeyTileParams;

  int dim;
  int slice = dim;  // One walk computes so many columns of a gradient.
  int blocks_per_sm;

  // Its walks run both ways, so statistics and skip lists have square tiles, each of two warps'
  // rows.
  constexpr KernelSpec spec() const {
    return warp_spec(Pass::backward, dim, kTileColumns, blocks_per_sm);
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Summary launches(const Job& job, Plan& plan) const;
  Features features() const { return {}; }
};

}  // namespace cute_attn::fp64
