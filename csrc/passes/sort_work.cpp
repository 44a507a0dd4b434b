#include "passes/sort_work.h"

#include "launch/cost.h"
#include "passes/image.h"

namespace cute_attn::passes {

void plan_sort_work(const Job& job, Plan& plan, PlannedSchedule& schedule,
                    const PlannedSkipList& skip_list, WalkSplits splits) {
  // A call that would be shorter without hidden tiles could not repay another launch.
  constexpr double kLeastTimeToSort = 400;
  const Problem& problem = job.problem;
  const Schedule& layout = schedule.layout;
  // dQ semaphores need the tiles of keys to start in ascending order.
  const bool is_ordered = skip_list.layout.rows_are_keys && problem.deterministic;
  if (!problem.mask.is_sparse() || skip_list.layout.rows <= 1 || is_ordered ||
      layout.size() <= job.resident_blocks() || layout.tiles > kMostSortedTiles ||
      job.variant.cost(job) < kLeastTimeToSort * cost::share_of_tiles(job)) {
    return;
  }
  schedule.sorted_tiles = plan.scratch.allocate<int>(layout.size());
  // Binding the whole schedule would claim its tile counter a second time.
  plan.launch(pass_kernel("sort", "work", kSortThreads), layout.taken.size(),
              [layout, sorted = schedule.sorted_tiles, skip_list, splits](const Bindings& bind) {
                SortParams params = {};  // This clears the padding too, which plan_dump hashes.
                params.mask = bind.call.problem.mask.bits, params.splits = splits;
                params.steps = bind(skip_list.steps), params.rows = skip_list.layout.rows;
                params.schedule = layout;
                params.schedule.sorted_tiles = bind(sorted);
                return params;
              });
}

}  // namespace cute_attn::passes
