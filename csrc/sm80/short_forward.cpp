#include "sm80/short_forward.h"

#include "launch/cost.h"
#include "passes/summarize.h"

namespace cute_attn::sm80 {

bool ShortForwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  return problem.is_dense() && problem.keys <= keys && (job.variant.general || !problem.sinks);
}

double ShortForwardConfig::cost(const Job& job) const {
  const auto work = WorkEstimate::by_queries(job.problem, queries, keys);
  const double overhead = cost::forward_overhead(job.problem, work);
  const double mean = cost::work_tile(job, work, overhead, cost::kForwardProducts, 2 * dim);
  return cost::forward(job, work, cost::all_work_tiles(job, work, mean), /*prefetches=*/true);
}

Report ShortForwardConfig::launches(const Job& job, Plan& plan) const {
  const Problem& problem = job.problem;
  passes::plan_mask(job, plan, {});
  Schedule schedule =
      Schedule::make(problem.batch, problem.heads, ceil_div(problem.queries, queries),
                     /*uneven=*/false, /*last_tile_first=*/false, job.resident_blocks());
  // A block takes consecutive work tiles, which should have the same mask.
  schedule.batch_inside = problem.mask.heads > 1 && problem.mask.batches < problem.batch;
  const int blocks = min(schedule.size(), job.resident_blocks());
  plan.launch(job.kernel(), blocks,
              [schedule](const Bindings& bind) { return Params{bind.call, schedule}; });
  return {blocks};
}

}  // namespace cute_attn::sm80
