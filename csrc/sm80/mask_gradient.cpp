#include "sm80/mask_gradient.h"

#include "launch/cost.h"
#include "passes/backward_setup.h"

namespace cute_attn::sm80 {

bool MaskGradientConfig::serves(const Job& job) const { return job.problem.is_dense(); }

double MaskGradientConfig::cost(const Job& job) const {
  const Problem& problem = job.problem;
  return cost::mask_gradient(job, round_up(problem.dim, slice) + round_up(problem.dim_v, slice));
}

Report MaskGradientConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_mask_gradient(job, plan);
}

}  // namespace cute_attn::sm80
