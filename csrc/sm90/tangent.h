// The config and the parameters of tangent.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/tangent_params.h"
#include "sm90/hardware.h"

namespace cute_attn::sm90 {

struct TmaTangentParams : TangentParams {
  struct Maps {
    TensorMap primal, tangent;
  };
  Maps q_maps, k_maps, v_maps;
  TensorMap grad_out_map;
};

struct TangentConfig : TangentWalks {
  using Params = TmaTangentParams;
  static constexpr int kConsumers = 2, kOwnRows = kConsumers * kWarpgroupRows;
  static constexpr bool whole_heads = false;

  Pass pass;
  bool second_order = true;
  int dim;
  int columns = 64;  // A step has so many of the keys or queries that the block walks.
  int stages = 2;
  int queries = pass == Pass::tangent_by_keys ? columns : kOwnRows;
  int keys = pass == Pass::tangent_by_keys ? kOwnRows : columns;

  constexpr KernelSpec spec() const {
    const int of_a_query = (2 + second_order) * dim * kHalfBytes, of_a_key = 4 * dim * kHalfBytes;
    const int bytes = pass == Pass::tangent_by_keys
                          ? keys * of_a_key + stages * queries * (of_a_query + sizeof(TangentStats))
                          : queries * of_a_query + stages * keys * of_a_key;
    return {.pass = pass,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = (kConsumers + 1) * kWarpgroupThreads,
            .shared_bytes = bytes + kBarrierBytes};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const {
    return {{"first_order", !second_order}, {"second_order", second_order}};
  }
};

}  // namespace cute_attn::sm90
