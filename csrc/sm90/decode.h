// The config of decode.cuh.
#pragma once

#include "sm90/decode_loads.h"

namespace cute_attn::sm90 {

struct DecodeConfig {
  using Params = TmaDecodeParams;
  static constexpr int queries = 2 * kWarpgroupRows;

  int dim;
  int keys;
  int stages;  // K and V have so many buffers each.
  // With e4m3 it multiplies an FP8 cache as it is, and rounds 16-bit queries to match.
  Arithmetic arithmetic = Arithmetic::half;

  constexpr bool is_fp8() const { return arithmetic == Arithmetic::e4m3; }

  constexpr KernelSpec spec() const {
    const int bytes_of_a_key = is_fp8() ? 3 : 2 * kHalfBytes;  // FP8 has room to transpose V.
    return {.pass = Pass::forward,
            .family = Family::sm90,
            .arithmetic = arithmetic,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes =
                (queries * kHalfBytes + stages * keys * bytes_of_a_key) * dim + kDecodeBarrierBytes,
            .hopeless_width = 4,
            .decodes = true,
            .invariant = !is_fp8()};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const { return {{"decodes"}, {"sinks", !is_fp8()}}; }
};

}  // namespace cute_attn::sm90
