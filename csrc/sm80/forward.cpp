#include "sm80/forward.h"

#include "launch/cost.h"
#include "passes/forward_setup.h"

namespace cute_attn::sm80 {

bool ForwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  if (problem.is_packed() && !job.variant.general) return false;
  return decodes ? !problem.is_packed() : !problem.is_cached();
}

double ForwardConfig::cost(const Job& job) const {
  const WorkEstimate work = cost::forward_work(job, decodes);
  const double overhead =
      decodes ? cost::decode_overhead(job, work) : cost::forward_overhead(job.problem, work);
  const double mean = cost::work_tile(job, work, overhead, cost::kForwardProducts, dim + dim_v);
  return cost::forward(job, work, cost::all_work_tiles(job, work, mean), /*prefetches=*/false);
}

Summary ForwardConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_block_per_tile(job, plan, cost::forward_work(job, decodes));
}

}  // namespace cute_attn::sm80
