// The config and the parameters of decode.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/decode_work.h"

namespace cute_attn::sm80 {

struct DecodeConfig {
  using Params = DecodeParams;
  static constexpr int queries = GqaPacking::kWarpRows;
  static constexpr int warps = 4;

  int dim;
  int keys;  // Each warp has tiles of its own, with so many.
  int blocks_per_sm;
  bool fp8 = false;  // It takes FP8 caches, and only those.
  // It takes neither caches nor packed sequences, and so needs no lengths, pages or list.
  bool dense = false;
  PlainMask mask = PlainMask::none;

  constexpr KernelSpec spec() const {
    // A warp's output takes the place of its K and V at the end.
    const int of_warp = dim * max(2 * keys * (fp8 ? 1 : kHalfBytes), queries * sizeof(float));
    return {.pass = Pass::forward,
            .family = Family::sm80,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes =
                queries * dim * kHalfBytes + warps * (of_warp + queries * int{sizeof(SplitLse)}),
            .blocks_per_sm = blocks_per_sm,
            .hopeless_width = 4,
            .mask = mask,
            .decodes = true};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const {
    return {{"decodes"}, {"sinks"}, {"only_fp8", fp8}, {"only_dense", dense}, feature_of(mask)};
  }
};

}  // namespace cute_attn::sm80
