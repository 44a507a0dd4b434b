// Plans what surrounds a backward: its workspace, and the passes before and after it.
//
// A kernel constructs this, sets the schedule, and plans its launches between `preprocess` and
// `postprocess`.
#pragma once

#include "launch/variant.h"
#include "launch/work_estimate.h"
#include "passes/pre_post.h"
#include "passes/summarize.h"

namespace cute_attn::passes {

struct BackwardNeeds {
  int run = 0;               // This is the Workspace::run of whatever the kernel adds to.
  bool adds_grad_q = false;  // Otherwise it stores dQ itself.
  std::optional<WalkSplits> splits = {};
  // It also walks the keys of a tile of queries, as every deterministic kernel may.
  bool walks_keys = false;
  bool sums_delta = false;  // The preprocess then leaves it at 0.
};

// The fp32 sums through which split walks reach dK and dV.
class KeySums {
 public:
  KeySums() = default;
  KeySums(const Job& job, Plan& plan, int run, int copies);

  int warp_tiles() const { return pre_post_.warp_tiles(); }
  Workspace workspace(const Bindings& bind) const { return bind(workspace_); }
  KeyAccumulators accumulators(const Bindings& bind) const;

 private:
  PlannedWorkspace workspace_;
  PrePost pre_post_ = {};
  int grad_v_column_ = 0;
};

class BackwardSetup {
 public:
  PlannedWorkspace workspace;
  WalkSplits splits;
  SkipLists skip_lists;
  PrePost pre_post;  // A persistent kernel may fuse it.
  std::optional<PlannedSchedule> schedule;

  // Lays out the workspaces, and plans the passes over the mask.
  BackwardSetup(const Job& job, Plan& plan, BackwardNeeds needs);

  // Sets the schedule of a kernel that computes dQ beside dK and dV. Under dQ semaphores, its tile
  // of keys follows the one before by `steps_behind`.
  void schedule_key_tiles(const Job& job, Plan& plan, const WorkEstimate& work,
                          double steps_behind = 1.5);

  // If the blocks draw their work tiles, it gives the schedule a counter.
  void preprocess(const Job& job, Plan& plan, bool draws_tiles = false);
  void postprocess(const Job& job, Plan& plan) const;

  KeyTileParams params(const Bindings& bind) const;
  PrePost bound_pre_post(const Bindings& bind) const;

 private:
  void plan_pass(std::string_view name, const Job& job, Plan& plan, int key_warps,
                 int query_warps) const;

  Scratch<int> counters_, finished_, tile_ends_;
  int counter_count_ = 0;
  bool skips_delta_;
  KeySums key_sums_;
};

// Plans a whole backward that has a block for each work tile, and KeyTileParams as its parameters.
Report plan_block_per_key_tile(const Job& job, Plan& plan, bool adds_grad_q);

MaskGradient mask_gradient_of(const Job& job);

// What every kernel for the gradient of an additive mask plans.
class MaskGradientSetup {
 public:
  MaskGradientSetup(const Job& job, Plan& plan);

  MaskGradientParams params(const Bindings& bind) const;
  int64_t blocks() const { return layout_.blocks(); }

  // Plans the pass that sums the partial results, if there are any.
  Report finish(const Job& job, Plan& plan) const;

 private:
  MaskGradient layout_;
  PlannedWorkspace workspace_;
  Scratch<float> partials_;
};

// Plans the whole of such a kernel, if its parameters are MaskGradientParams.
Report plan_mask_gradient(const Job& job, Plan& plan);

}  // namespace cute_attn::passes
