#include "fp64/forward.h"

#include "fp64/cost.h"
#include "passes/forward_setup.h"

namespace cute_attn::fp64 {

bool ForwardConfig::serves(const Job& job) const { return suits(job); }

double ForwardConfig::cost(const Job& job) const {
  const Problem& problem = job.problem;
  const auto work = cost::forward_work(job, decodes);
  WalkCost walks(job, slice);
  walks.add(work, padded(problem.dim), padded(problem.dim_v));
  return cost::forward(job, work, walks.time(), /*prefetches=*/true);
}

Summary ForwardConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_block_per_tile(job, plan, cost::forward_work(job, decodes));
}

}  // namespace cute_attn::fp64
