// The config and the parameters of forward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/query_tile.h"
#include "sm90/hardware.h"

namespace cute_attn::sm90 {

struct ForwardParams : QueryTileParams {
  TensorMap q_map, k_map, v_map, out_map, mask_map;
  bool splits_sectors;  // The output's rows are adjacent, and every other starts inside a sector.
  float* segment_sums;  // See GlobalSums.
};

struct ForwardConfig {
  using Params = ForwardParams;

  int dim, dim_v = dim;
  int queries, keys;  // Each 64 queries have a consumer warpgroup.
  int stages = 2;     // K and V have so many buffers each.
  // The last P V of one work tile runs under the first softmax of the next. This takes a buffer for
  // the output and a second one for Q. Without it, the output leaves through V's buffers.
  bool overlaps_tiles = true;
  int q_stages = overlaps_tiles ? 2 : 1;  // A third pays where a work tile has only a step or two.
  bool mask_in_shared = false;            // A tile of an additive mask travels with K.
  // A consumer computes a softmax during its own P V. With four consumers, the others' products
  // hide it well enough, and P's registers can be saved.
  bool overlaps_softmax = true;
  bool stores_contiguously = false;  // It can write adjacent rows of the output as one piece.
  bool packed = false;               // It takes packed sequences even as a plain variant.
  PlainMask mask = PlainMask::none;
  PlainTransform transform = PlainTransform::none;
  bool dropout = false;
  bool sinks = false;      // It takes sinks even as a plain variant, at a small cost a work tile.
  bool invariant = false;  // It serves batch-invariant calls, and only those.
  bool segment_sums_in_shared = false;  // Otherwise they are in global memory.

  constexpr int consumers() const { return queries / kWarpgroupRows; }
  constexpr int producer_registers() const {
    return consumers() >= 3 || mask != PlainMask::none ? 32 : 24;
  }

  constexpr KernelSpec spec() const {
    const int elements = queries * (q_stages * dim + (overlaps_tiles ? dim_v : 0)) +
                         stages * keys * (dim + dim_v + (mask_in_shared ? queries : 0)) +
                         (segment_sums_in_shared ? 2 * queries * dim_v : 0);
    return {.pass = Pass::forward,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = (consumers() + 1) * kWarpgroupThreads,
            .shared_bytes = elements * kHalfBytes + kBarrierBytes,
            .blocks_per_sm = blocks_per_sm_with(consumers()),
            .mask = mask,
            .transform = transform,
            .dropout = dropout,
            .invariant = invariant};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Report launches(const Job& job, Plan& plan) const;
  Features features() const {
    return {{"packed", packed},    {"sinks", sinks},          feature_of(mask),
            feature_of(transform), {"only_dropout", dropout}, {"only_invariant", invariant}};
  }
};

}  // namespace cute_attn::sm90
