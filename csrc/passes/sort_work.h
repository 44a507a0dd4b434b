// The parameters and the launch of sort_work.cuh.
#pragma once

#include "launch/kernel.h"
#include "launch/scratch.h"
#include "schedule/walk.h"
#include "schedule/walk_splits.h"

namespace cute_attn::passes {

constexpr int kSortThreads = 1024, kMostSortedTiles = 8192;

struct SortParams {
  Band band;  // Its rows are those of the skip list.
  Mask mask;
  SkipList skip_list;
  Schedule schedule;
  WalkSplits splits;

  // Counts the steps of a work tile on every `step`-th tile of its walks.
  CUTE_ATTN_HOST_DEVICE constexpr int steps_of(Work work, int first, int step) const {
    const int height = skip_list.rows_are_keys ? skip_list.tile_keys : skip_list.tile_queries;
    const int width = skip_list.rows_are_keys ? skip_list.tile_queries : skip_list.tile_keys;
    const int split = splits.of_queries.divmod(work.tile);
    const Range tiles = splits.of(band.tiles_seen_by(tile_range(work.tile, height), width), split);
    const Range heads = tile_range(work.head, splits.heads);
    int steps = 0;
    for (int head = heads.begin; head < heads.end; ++head) {
      const auto walk = TileWalk::along<true>(tiles, mask, skip_list, work.batch, head, work.tile);
      for (int tile = tiles.begin + first; tile < tiles.end; tile += step)
        steps += walk.at(tile).tile >= 0;
    }
    return steps;
  }
};

// Plans the pass where a sparse mask may leave work tiles of very different lengths.
void plan_sort_work(const Job& job, Plan& plan, PlannedSchedule& schedule,
                    const PlannedSkipList& skip_list, WalkSplits splits = {1});

}  // namespace cute_attn::passes
