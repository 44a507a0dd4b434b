// The tiles of the fused kernels for fp32, whose products are in fp64.
#pragma once

#include "launch/kernel.h"
#include "schedule/gqa_packing.h"

namespace cute_attn::fp64 {

// A warp owns so many rows, and in a step it meets one column for each lane.
constexpr int kTileRows = GqaPacking::kWarpRows, kTileColumns = 32;

// A block is one warp, and has no shared memory.
constexpr KernelSpec warp_spec(Pass pass, int dim, int tile_queries, int blocks_per_sm) {
  return {.pass = pass,
          .family = Family::sm80,
          .arithmetic = Arithmetic::fp64,
          .dim = dim,
          .dim_v = dim,
          .queries = tile_queries,
          .keys = kTileColumns,
          .threads = 32,
          .shared_bytes = 0,
          .blocks_per_sm = blocks_per_sm,
          .hopeless_width = 16};
}

}  // namespace cute_attn::fp64
