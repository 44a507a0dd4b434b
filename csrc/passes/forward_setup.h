// Plans what surrounds a forward over QueryTiles: its schedule, and the passes before and after it.
#pragma once

#include "launch/variant.h"
#include "launch/work_estimate.h"
#include "schedule/query_tile.h"

namespace cute_attn::passes {

class ForwardSetup {
 public:
  // Plans the passes that come first. A persistent kernel has at most one wave of blocks, and any
  // other has a block for each work tile.
  ForwardSetup(const Job& job, Plan& plan, const WorkEstimate& work, bool is_persistent,
               bool reads_skip_list = true);

  int blocks() const { return blocks_; }
  QueryTileParams params(const Bindings& bind) const;

  // Plans the combine pass, if the keys are split.
  Summary finish(const Job& job, Plan& plan) const;

 private:
  int blocks_;
  PlannedSchedule schedule_;
  PlannedSkipList skip_list_;
  GqaPacking gqa_;
  Scratch<float> partial_out_;
  Scratch<SplitLse> partial_lse_;
};

// Plans a whole forward that is not persistent, and whose parameters are QueryTileParams.
Summary plan_block_per_tile(const Job& job, Plan& plan, const WorkEstimate& work,
                            bool reads_skip_list = true);

}  // namespace cute_attn::passes
