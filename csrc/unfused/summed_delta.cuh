// A query's delta as the sum of P dP over its keys. That equals dO . O, and saves the preprocess
// reading both, which is a large part of a backward with few keys and a wide head.
//
// The tiles of one row run at the same time, in neighbouring blocks, and pass their sums through
// global memory. Blocks start in order, so at most one row waits for a block that has no SM yet.
#pragma once

#include <cuda/atomic>

#include "tile/fragment.cuh"
#include "unfused/params.h"

namespace cute_attn::unfused {

// Returns the sum of all tiles' terms. Each lane of a quad fetches that of one tile.
CUTE_DEVICE void sum_over_tiles(DeltaTerm (&terms)[2], DeltaTerm* const (&rows)[2], int tile,
                                int tiles) {
  using Slot = cuda::atomic_ref<DeltaTerm, cuda::thread_scope_device>;
  static_assert(DeltaTerm::kMostTiles == kQuad, "a lane has one tile");
  const int own = lane_index() % kQuad;
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    if (own == tile)
      Slot(rows[r][own]).store({terms[r].weighted, -terms[r].weight}, cuda::memory_order_relaxed);
    terms[r] = {};
  }
  __syncwarp();
  do {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (own < tiles) terms[r] = Slot(rows[r][own]).load(cuda::memory_order_relaxed);
    }
  } while (any_lane(own < tiles && !(terms[0].has_arrived() && terms[1].has_arrived())));
  CUTE_UNROLL
  for (DeltaTerm& term : terms)
    term = {lanes_sum<kQuad>(term.weighted), -lanes_sum<kQuad>(term.weight)};
}

// `terms` are a thread's own, of two rows of a tile of queries. The probabilities were rounded, and
// so add up to 1 only nearly. Dividing by their sum lets the gradient of a key that has all of the
// weight cancel all the same.
CUTE_DEVICE void sum_delta(const Params& params, DeltaTerm (&terms)[2], int64_t query_tile,
                           const int (&rows)[2], int key_tile, float (&delta)[2]) {
  CUTE_UNROLL
  for (DeltaTerm& term : terms)
    term = {lanes_sum<kQuad>(term.weighted), lanes_sum<kQuad>(term.weight)};
  if (params.delta_terms) {
    auto row = [&](int r) {
      return params.delta_terms + (query_tile * Tiling::queries + rows[r]) * DeltaTerm::kMostTiles;
    };
    sum_over_tiles(terms, {row(0), row(1)}, key_tile, params.column_tiles);
  }
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r)
    delta[r] = terms[r].weight == 0 ? 0 : __fdividef(terms[r].weighted, terms[r].weight);
}

}  // namespace cute_attn::unfused
