// The config and the parameters of quantized_forward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/quantized_params.h"
#include "sm90/hardware.h"

namespace cute_attn::sm90 {

struct QuantizedForwardParams : QuantizedParams {
  TensorMap q_map, k_map, centre_map;
  Descales descales;
  float* sums;  // See GlobalSums.
};

struct QuantizedForwardConfig {
  using Params = QuantizedForwardParams;
  static constexpr int kCentres = 8;  // This is the least width of a wgmma.
  static constexpr int kQStages = 2;

  int dim, dim_v = dim;
  int queries, keys;  // Each 64 queries have a consumer warpgroup.
  int stages = 3;     // K and V have so many buffers each.
  Arithmetic arithmetic = Arithmetic::int8;
  bool packed = false;
  PlainMask mask = PlainMask::none;
  // Terms of one sign fall short by about 1.5% over so many keys; see promotion.cuh.
  int keys_to_promote = 1024;
  bool sums_in_shared = true;  // Otherwise they are in global memory.

  constexpr int consumers() const { return queries / kWarpgroupRows; }
  constexpr bool is_int8() const { return arithmetic == Arithmetic::int8; }
  constexpr int producer_registers() const { return consumers() >= 3 || is_int8() ? 32 : 24; }

  constexpr KernelSpec spec() const {
    const int centres = is_int8() ? kCentres : 0;
    const int operands = kQStages * queries * dim + stages * (keys * (dim + dim_v) + centres * dim);
    const int floats = queries * (centres + (sums_in_shared ? dim_v : 0));
    return {.pass = Pass::forward,
            .family = Family::sm90,
            .arithmetic = arithmetic,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = (consumers() + 1) * kWarpgroupThreads,
            .shared_bytes = operands + floats * int{sizeof(float)} + kBarrierBytes,
            .mask = mask};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Summary launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"packed", packed}, feature_of(mask)}; }
};

}  // namespace cute_attn::sm90
