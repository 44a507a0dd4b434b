// The config of quantized_forward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/quantized_params.h"

namespace cute_attn::sm80 {

struct QuantizedForwardConfig {
  using Params = QuantizedParams;
  static constexpr int kGroup = 16;  // See GroupScales. This is the least width of a BlockMma.
  static constexpr int keys = 64, warps = 4;

  int dim;
  int queries;
  bool packed = true;
  PlainMask mask = PlainMask::boolean;
  int blocks_per_sm = 2;

  constexpr KernelSpec spec() const {
    const int operands = (queries + kGroup + keys * (1 + kHalfBytes)) * dim +
                         kGroup * (queries + warps) * int{sizeof(float)};
    return {.pass = Pass::forward,
            .family = Family::sm80,
            .arithmetic = Arithmetic::int8,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = max(operands, queries * dim * kHalfBytes),
            .blocks_per_sm = blocks_per_sm,
            .mask = mask};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"packed", packed}, feature_of(mask)}; }
};

}  // namespace cute_attn::sm80
