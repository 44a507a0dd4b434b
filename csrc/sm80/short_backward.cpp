#include "sm80/short_backward.h"

#include "passes/backward_setup.h"

namespace cute_attn::sm80 {

// It has one dS for both the mask and Q and K. A wider backward may be one that the caller forced.
bool ShortBackwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  return problem.is_dense() && max(problem.queries, problem.keys) <= length && problem.group == 1 &&
         !problem.has_score_derivative() && job.backward->dim <= dim;
}

// It saves the whole backward, so it wins wherever it serves.
double ShortBackwardConfig::cost(const Job&) const { return 0; }

Report ShortBackwardConfig::launches(const Job& job, Plan& plan) const {
  plan.launches.resize(plan.setup_launches);
  plan.report.blocks = 0;
  return passes::plan_mask_gradient(job, plan);
}

}  // namespace cute_attn::sm80
