#include "sm80/fp32_forward.h"

#include "launch/cost.h"
#include "passes/forward_setup.h"
#include "unfused/magnitudes.h"

namespace cute_attn::sm80 {

bool Fp32ForwardConfig::serves(const Job& job) const {
  return !job.problem.is_cached() && !unfused::needs_fp64(job.problem);
}

double Fp32ForwardConfig::cost(const Job& job) const {
  WorkEstimate work = cost::forward_work(job);
  work.steps = teams * std::ceil(work.steps / teams);
  work.heads *= slices(job.problem);
  const double overhead = cost::forward_overhead(job.problem, work) + cost::model.steps_to_split_q;
  const double mean = cost::work_tile(job, work, overhead, cost::kForwardProducts, dim + slice);
  return cost::forward(job, work, cost::all_work_tiles(job, work, mean), /*prefetches=*/false);
}

Report Fp32ForwardConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_block_per_tile(job, plan, slices(job.problem));
}

}  // namespace cute_attn::sm80
