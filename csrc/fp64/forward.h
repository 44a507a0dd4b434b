// The config and the parameters of forward.cuh.
#pragma once

#include "fp64/tile.h"
#include "schedule/decode_work.h"

namespace cute_attn::fp64 {

struct ForwardConfig {
  using Params = DecodeParams;
  static constexpr int queries = kTileRows, keys = kTileColumns;

  int dim;
  int slice = dim;  // One walk computes so many columns of the output.
  int blocks_per_sm;

  CUTE_ATTN_HOST_DEVICE constexpr int slices(const Problem& problem) const {
    return slice == dim ? 1 : ceil_div(problem.dim_v, slice);
  }

  constexpr KernelSpec spec() const {
    KernelSpec spec = warp_spec(Pass::forward, dim, queries, blocks_per_sm);
    spec.hopeless_width = 4;
    spec.decodes = spec.invariant = true;
    return spec;
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"decodes"}}; }
};

}  // namespace cute_attn::fp64
