// The config and the parameters of mask_gradient.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/mask_gradient.h"
#include "sm90/hardware.h"

namespace cute_attn::sm90 {

struct MaskGradientParams : cute_attn::MaskGradientParams {
  TensorMap q_map, k_map, v_map, grad_out_map, mask_map;
};

struct MaskGradientConfig {
  using Params = MaskGradientParams;
  static constexpr int kConsumers = 2;
  static constexpr int queries = kConsumers * kWarpgroupRows, keys = 128;

  int dim;
  int stages;  // Each holds the Q, K, V, dO and statistics of one term.

  constexpr KernelSpec spec() const {
    const int elements = queries * keys + stages * 2 * (queries + keys) * dim;
    const int floats = stages * queries * kStatsPerQuery;
    return {.pass = Pass::mask_gradient,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = (kConsumers + 1) * kWarpgroupThreads,
            .shared_bytes = elements * kHalfBytes + floats * int{sizeof(float)} + kBarrierBytes,
            .mask = PlainMask::bias};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {feature_of(PlainMask::bias)}; }
};

}  // namespace cute_attn::sm90
