// The config and the parameters of fp32_forward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/query_tile.h"

namespace cute_attn::sm80 {

struct Fp32ForwardConfig {
  using Params = QueryTileParams;
  static constexpr bool packed = false;
  static constexpr int keys = 32;

  int dim;
  int slice = dim;  // A block computes so many columns of the output.
  int queries;
  int warps = 4;
  // So many teams of `warps` take the tiles of keys in turn. A step takes several
  // microseconds, so two teams shorten a call whose blocks leave room on the SMs.
  int teams = 1;
  bool q_in_registers = false;  // Q then passes through the buffers of K and V.
  int blocks_per_sm;

  CUTE_ATTN_HOST_DEVICE constexpr int slices(const Problem& problem) const {
    return slice == dim ? 1 : ceil_div(problem.dim_v, slice);
  }

  constexpr KernelSpec spec() const {
    const int of_q = queries * dim, of_keys = teams * keys * (dim + slice);
    const int elements = q_in_registers ? max(of_q, of_keys) : of_q + of_keys;
    return {.pass = Pass::forward,
            .family = Family::sm80,
            .arithmetic = Arithmetic::bf16x3,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps * teams,
            .shared_bytes = 3 * elements * kHalfBytes,
            .blocks_per_sm = blocks_per_sm};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {}; }
};

}  // namespace cute_attn::sm80
