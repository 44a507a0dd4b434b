// The config and the parameters of quantized_forward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/quantized_params.h"
#include "sm90/hardware.h"

namespace cute_attn::sm90 {

// Where the last wave would leave most SMs idle, each of its work tiles goes to several blocks, and
// each of those uses some of its consumers.
struct TailSplit {
  int whole;         // So many work tiles are not split.
  FastDivmod parts;  // Each of the others goes to so many blocks.
  int size;          // This counts what the blocks draw.

  static constexpr TailSplit make(int work_tiles, int blocks, int most_parts) {
    const int rest = work_tiles % blocks, parts = rest > 0 ? min(blocks / rest, most_parts) : 1;
    return {work_tiles - rest, parts, work_tiles + rest * (parts - 1)};
  }
};

struct QuantizedForwardParams : QuantizedParams {
  TensorMap k_map, centre_map, out_map;
  TensorMap q_map;  // It only prefetches.
  Descales descales;
  TailSplit tail;
};

struct QuantizedForwardConfig {
  using Params = QuantizedForwardParams;
  static constexpr int kGroup = 16;      // See GroupScales.
  static constexpr int kBiasBytes = 32;  // The bias of int8 products takes so many for each key.

  int dim, dim_v = dim;
  int queries, keys;  // Each 64 queries have a consumer warpgroup.
  int stages = 4;     // K and V have so many buffers each.
  Arithmetic arithmetic = Arithmetic::int8;
  bool packed = false;
  PlainMask mask = PlainMask::none;
  // Terms of one sign fall short by 1.9% over so many keys; see promotion.cuh.
  int keys_to_promote = 1152;

  constexpr int consumers() const { return queries / kWarpgroupRows; }
  constexpr bool is_int8() const { return arithmetic == Arithmetic::int8; }
  constexpr int producer_registers() const { return consumers() >= 3 || is_int8() ? 32 : 24; }

  constexpr KernelSpec spec() const {
    const int centres = is_int8() ? kGroup : 0;
    const int of_a_stage = keys * (dim + dim_v) + centres * dim;
    const int of_a_warp =
        kWarpRows * (dim + dim_v * kHalfBytes) + centres * (kWarpRows + 1) * int{sizeof(float)};
    return {.pass = Pass::forward,
            .family = Family::sm90,
            .arithmetic = arithmetic,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = (consumers() + 1) * kWarpgroupThreads,
            .shared_bytes = stages * of_a_stage + queries / kWarpRows * of_a_warp + kBarrierBytes +
                            is_int8() * keys * kBiasBytes,
            .mask = mask};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"packed", packed}, feature_of(mask)}; }
};

}  // namespace cute_attn::sm90
