#include "sm80/mask_gradient.h"

#include "launch/cost.h"
#include "passes/backward_setup.h"

namespace cute_attn::sm80 {

bool MaskGradientConfig::serves(const Job& job) const { return job.problem.is_dense(); }

double MaskGradientConfig::cost(const Job& job) const {
  constexpr int kProducts = 2;  // These are S and dP.
  const Problem& problem = job.problem;
  const auto work = WorkEstimate::by_queries(problem, queries, keys);
  const int dims = round_up(problem.dim, slice) + round_up(problem.dim_v, slice);
  return cost::all_work_tiles(
      job, work, cost::work_tile(job, work, cost::backward_overhead(), kProducts, dims));
}

Summary MaskGradientConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_mask_gradient(job, plan);
}

}  // namespace cute_attn::sm80
