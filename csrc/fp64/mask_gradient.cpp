#include "fp64/mask_gradient.h"

#include "fp64/cost.h"
#include "passes/backward_setup.h"

namespace cute_attn::fp64 {

bool MaskGradientConfig::serves(const Job& job) const { return suits(job); }

double MaskGradientConfig::cost(const Job& job) const {
  const Problem& problem = job.problem;
  WalkCost walks(job, padded(problem.dim_v));
  walks.add(WorkEstimate::by_queries(problem, kTileRows, kTileColumns), padded(problem.dim),
            padded(problem.dim_v));
  return walks.time();
}

Report MaskGradientConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_mask_gradient(job, plan);
}

}  // namespace cute_attn::fp64
