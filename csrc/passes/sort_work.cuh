// Lists each head's work tiles longest first, so that a row of blocks that keeps many more than the
// others does not start last.
//
// Tiles whose steps have the same power of two stay in the schedule's order, because neighbours
// mostly visit the same operands, and find them in L2.
#pragma once

#include "passes/sort_work.h"
#include "tile/numeric.cuh"

namespace cute_attn::passes {

// A block takes a head.
CUTE_DEVICE void sort_work(const SortParams& params) {
  __shared__ uint8_t log_steps[kMostSortedTiles];
  const Schedule& schedule = params.schedule;
  const int tiles = schedule.tiles;
  for (int rank = threadIdx.x; rank < tiles; rank += kSortThreads) {
    const Work work = schedule.in_head(blockIdx.x, schedule.unsorted_tile(rank));
    log_steps[rank] = 32 - __clz(params.steps_of(work));
  }
  __syncthreads();
  for (int rank = threadIdx.x; rank < tiles; rank += kSortThreads) {
    const int own = log_steps[rank];
    int place = 0;
    for (int other = 0; other < tiles; ++other) place += log_steps[other] + (other < rank) > own;
    schedule.sorted_tiles[blockIdx.x * tiles + place] = schedule.unsorted_tile(rank);
  }
}

}  // namespace cute_attn::passes
