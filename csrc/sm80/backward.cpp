#include "sm80/backward.h"

#include "launch/backward_work.h"
#include "passes/backward_setup.h"

namespace cute_attn::sm80 {

bool BackwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  if (all_keys) return problem.is_dense() && problem.keys <= keys;
  return job.variant.general || !(problem.is_packed() || problem.deterministic);
}

double BackwardConfig::cost(const Job& job) const {
  const double busy = cost::BackwardWork(job).time;
  return all_keys ? cost::storing_backward(job, busy) : cost::accumulating_backward(job, busy);
}

Report BackwardConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_block_per_key_tile(job, plan, /*adds_grad_q=*/!all_keys);
}

}  // namespace cute_attn::sm80
