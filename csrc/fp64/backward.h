// The config and the parameters of backward.cuh.
#pragma once

#include "fp64/tile.h"
#include "schedule/backward_params.h"

namespace cute_attn::fp64 {

// A K/V head's tiles of one kind: those of dK and dV, or those of dQ. So many `walkers` divide each
// tile's walk.
struct Walks {
  int tiles, walkers;

  CUTE_ATTN_HOST_DEVICE static constexpr Walks by_keys(const Problem& problem, int warps) {
    return {2 * ceil_div(problem.keys, kTileRows), has_more_queries(problem) ? warps : 1};
  }
  CUTE_ATTN_HOST_DEVICE static constexpr Walks by_queries(const Problem& problem, int warps) {
    return {problem.group * ceil_div(problem.queries, kTileRows),
            has_more_queries(problem) ? 1 : warps};
  }

  CUTE_ATTN_HOST_DEVICE constexpr int blocks(int warps) const {
    return ceil_div(tiles * walkers, warps);
  }

 private:
  CUTE_ATTN_HOST_DEVICE static constexpr bool has_more_queries(const Problem& problem) {
    return int64_t{problem.group} * problem.queries > problem.keys;
  }
};

struct BackwardConfig {
  using Params = KeyTileParams;

  int dim;
  int slice = dim;  // A block computes so many columns of a gradient.
  int warps = 1;    // If there are more, they divide the longer kind of walk.
  int blocks_per_sm;

  CUTE_ATTN_HOST_DEVICE constexpr int slices(const Problem& problem) const {
    return slice == dim ? 1 : ceil_div(max(problem.dim, problem.dim_v), slice);
  }

  // Its walks run both ways, so statistics and skip lists have square tiles, each of two warps'
  // rows.
  constexpr KernelSpec spec() const {
    KernelSpec spec = warp_spec(Pass::backward, dim, kTileColumns, blocks_per_sm);
    if (warps > 1) spec.threads *= warps, spec.shared_bytes = kTileRows * slice * sizeof(double);
    return spec;
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {}; }
};

}  // namespace cute_attn::fp64
