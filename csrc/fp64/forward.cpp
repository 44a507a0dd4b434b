#include "fp64/forward.h"

#include "fp64/cost.h"
#include "passes/decode_setup.h"

namespace cute_attn::fp64 {

bool ForwardConfig::serves(const Job& job) const {
  // No other fp32 kernel takes these calls.
  return job.problem.needs_decoding() || job.problem.batch_invariant || suits(job);
}

double ForwardConfig::cost(const Job& job) const {
  const Problem& problem = job.problem;
  const auto work = cost::forward_work(job);
  WalkCost walks(job, slice);
  walks.add(work, padded(problem.dim), padded(problem.dim_v));
  return cost::forward(job, work, walks.time(), /*prefetches=*/true);
}

Report ForwardConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_decode(job, plan, job.kernel(), cost::forward_work(job),
                             {.steps_to_start = cost::model.steps_to_start_a_piece});
}

}  // namespace cute_attn::fp64
