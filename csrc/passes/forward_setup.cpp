#include "passes/forward_setup.h"

#include "passes/combine.h"
#include "passes/image.h"
#include "passes/pack.h"
#include "passes/summarize.h"

namespace cute_attn::passes {

ForwardSetup::ForwardSetup(const Job& job, Plan& plan, const WorkEstimate& work, bool is_persistent,
                           bool reads_skip_list)
    : gqa_(work.gqa) {
  const Problem& problem = job.problem;
  if (gqa_.splits > 1) {
    partial_out_ =
        plan.scratch.allocate<float>(gqa_.splits * problem.query_count() * problem.dim_v);
    partial_lse_ = plan.scratch.allocate<SplitLse>(gqa_.splits * problem.query_count());
  }

  // GQA-packed heads walk together, so they can skip tiles only where they have one mask.
  const SkipLists lists =
      plan_mask(job, plan,
                {.keys = reads_skip_list && (gqa_.heads == 1 || problem.mask.heads <= 1),
                 .cells = !reads_skip_list});
  skip_list_ = lists.keys;
  schedule_.layout = work.schedule(problem, lists.any(), job.resident_blocks());
  const int work_tiles = schedule_.layout.size();
  blocks_ = is_persistent ? min(work_tiles, job.resident_blocks()) : work_tiles;

  // Dealing equal work tiles out in advance is a little quicker, but takes twice as long if another
  // kernel holds an SM.
  constexpr double kLeastTimeToDraw = 60;
  if (blocks_ < work_tiles && (work.may_differ(problem, lists.any()) || problem.is_cached() ||
                               job.variant.cost(job) > kLeastTimeToDraw)) {
    schedule_.tile_counter = plan.scratch.allocate<int>(1);
    // The forward's consumers start on a work tile without asking whether there is one. A block
    // that got its SM late could find the counter used up, and would then wait for ever.
    schedule_.layout.deals_first_tiles = true;
  }
  plan_pack(job, plan, &schedule_);
}

QueryTileParams ForwardSetup::params(const Bindings& bind) const {
  return {
      bind.call, bind(schedule_), bind(skip_list_), gqa_, {bind(partial_out_), bind(partial_lse_)}};
}

Summary ForwardSetup::finish(const Job& job, Plan& plan) const {
  const Problem& problem = job.problem;
  if (gqa_.splits > 1) {
    const int column_tiles = ceil_div(problem.dim_v, kCombineColumns);
    const int warps = min(ceil_div(gqa_.splits, 4), kCombineWarps);
    plan.launch(pass_kernel("combine", name_of(problem.dtypes.output), 32 * warps),
                problem.query_count() * column_tiles, [*this, column_tiles](const Bindings& bind) {
                  return CombineParams{bind.call,
                                       {bind(partial_out_), bind(partial_lse_)},
                                       gqa_.splits,
                                       column_tiles,
                                       bind.call.problem.queries};
                });
  }
  return {blocks_, gqa_.splits};
}

Summary plan_block_per_tile(const Job& job, Plan& plan, const WorkEstimate& work,
                            bool reads_skip_list) {
  const ForwardSetup setup(job, plan, work, /*is_persistent=*/false, reads_skip_list);
  plan.launch(job.kernel(), setup.blocks(),
              [setup](const Bindings& bind) { return setup.params(bind); });
  return setup.finish(job, plan);
}

}  // namespace cute_attn::passes
