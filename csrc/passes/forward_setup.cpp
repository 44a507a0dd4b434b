#include "passes/forward_setup.h"

#include "attention/segment.h"
#include "launch/cost.h"
#include "passes/pack.h"
#include "passes/sort_work.h"
#include "passes/summarize.h"

namespace cute_attn::passes {

Grid plan_grid(const Job& job, Plan& plan, const WorkEstimate& work, bool skips_tiles,
               bool is_persistent) {
  const Problem& problem = job.problem;
  PlannedSchedule schedule{work.schedule(problem, skips_tiles, job.resident_blocks())};
  const int work_tiles = schedule.layout.size();
  const int blocks = is_persistent ? min(work_tiles, job.resident_blocks()) : work_tiles;

  // Dealing equal work tiles out in advance is a little quicker, but takes twice as long if another
  // kernel holds an SM.
  constexpr double kLeastTimeToDraw = 60;
  if (blocks < work_tiles && (work.may_differ(problem, skips_tiles) || problem.is_cached() ||
                              job.variant.cost(job) > kLeastTimeToDraw)) {
    schedule.tile_counter = plan.scratch.allocate<int>(1);
    // The forward's consumers start on a work tile without asking whether there is one. A block
    // that got its SM late could find the counter used up, and would then wait for ever.
    schedule.layout.deals_first_tiles = true;
  }
  return {blocks, schedule};
}

Scratch<float> plan_segment_sums(const Job& job, Plan& plan, int blocks) {
  const Problem& problem = job.problem;
  const bool has_segments = problem.batch_invariant || job.variant.is_8bit();
  if (!has_segments || problem.dtypes.is_fp32() || problem.keys <= kSegmentKeys) return {};
  return plan.scratch.allocate<float>(blocks * job.variant.queries * job.variant.dim_v);
}

ForwardSetup::ForwardSetup(const Job& job, Plan& plan, bool is_persistent)
    : skip_list_(plan_mask(job, plan, {.keys = true}).keys),
      grid_(plan_grid(job, plan, cost::forward_work(job), bool(skip_list_.data), is_persistent)) {
  plan_pack(job, plan, &grid_.schedule);
  plan_sort_work(job, plan, grid_.schedule, skip_list_);
}

QueryTileParams ForwardSetup::params(const Bindings& bind) const {
  return {bind.call, bind(grid_.schedule), bind(skip_list_)};
}

Report plan_block_per_tile(const Job& job, Plan& plan, int blocks_of_a_tile) {
  const ForwardSetup setup(job, plan, /*is_persistent=*/false);
  const int64_t blocks = int64_t{setup.blocks()} * blocks_of_a_tile;
  // A short launch has drawn the seed, or may have read the mask. More blocks than SMs would crowd
  // onto those that a mask's passes leave first.
  const Kernel kernel = job.kernel(job.problem.mask.exists() ? blocks <= job.card.sms
                                                             : job.problem.dropout.seed != nullptr);
  plan.launch(kernel, blocks, [setup](const Bindings& bind) { return setup.params(bind); });
  return {blocks};
}

}  // namespace cute_attn::passes
