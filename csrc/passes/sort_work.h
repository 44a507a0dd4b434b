// The parameters and the launch of sort_work.cuh.
#pragma once

#include "launch/kernel.h"
#include "launch/scratch.h"
#include "schedule/walk_splits.h"

namespace cute_attn::passes {

constexpr int kSortThreads = 1024, kMostSortedTiles = 8192;

struct SortParams {
  MaskBits mask;
  const int* steps;  // (plane, row of the skip list)
  int rows;
  Schedule schedule;
  WalkSplits splits;

  // The splits of a walk's queries all count as the whole walk.
  CUTE_ATTN_HOST_DEVICE constexpr int steps_of(Work work) const {
    const Range heads = tile_range(work.head, splits.heads);
    int sum = 0;
    for (int head = heads.begin; head < heads.end; ++head)
      sum += steps[mask.plane(work.batch, head) * rows + splits.of_queries.quotient(work.tile)];
    return sum;
  }
};

// Plans the pass where a sparse mask may leave work tiles of very different lengths.
void plan_sort_work(const Job& job, Plan& plan, PlannedSchedule& schedule,
                    const PlannedSkipList& skip_list, WalkSplits splits = {1});

}  // namespace cute_attn::passes
