#include "sm80/forward.h"

#include "launch/cost.h"
#include "passes/forward_setup.h"

namespace cute_attn::sm80 {

bool ForwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  return !problem.is_cached() && (!problem.is_packed() || job.variant.general);
}

double ForwardConfig::cost(const Job& job) const {
  const WorkEstimate work = cost::forward_work(job);
  const double overhead = cost::forward_overhead(job.problem, work);
  const double mean = cost::work_tile(job, work, overhead, cost::kForwardProducts, dim + dim_v);
  return cost::forward(job, work, cost::all_work_tiles(job, work, mean), /*prefetches=*/false);
}

Report ForwardConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_block_per_tile(job, plan);
}

}  // namespace cute_attn::sm80
