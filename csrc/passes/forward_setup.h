// Plans what precedes a forward: its schedule, and the passes before it.
#pragma once

#include "launch/variant.h"
#include "launch/work_estimate.h"
#include "schedule/query_tile.h"

namespace cute_attn::passes {

struct Grid {
  int blocks;
  PlannedSchedule schedule;
};

// A persistent kernel has at most one wave of blocks, and any other has a block for each work tile.
Grid plan_grid(const Job& job, Plan& plan, const WorkEstimate& work, bool skips_tiles,
               bool is_persistent);

// Returns the room in which so many blocks merge their segments, if they have any.
Scratch<float> plan_segment_sums(const Job& job, Plan& plan, int blocks);

// This is for a forward over QueryTiles.
class ForwardSetup {
 public:
  ForwardSetup(const Job& job, Plan& plan, bool is_persistent);

  int blocks() const { return grid_.blocks; }
  QueryTileParams params(const Bindings& bind) const;

 private:
  PlannedSkipList skip_list_;
  Grid grid_;
};

// Plans a whole forward that is not persistent, and whose parameters are QueryTileParams. So many
// neighbouring blocks divide a work tile's columns.
Report plan_block_per_tile(const Job& job, Plan& plan, int blocks_of_a_tile = 1);

}  // namespace cute_attn::passes
