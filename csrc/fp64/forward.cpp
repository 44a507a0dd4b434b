#include "fp64/forward.h"

#include "fp64/cost.h"
#include "passes/decode_setup.h"

namespace cute_attn::fp64 {
namespace {

WorkEstimate work_of(const ForwardConfig& config, const Job& job) {
  return WorkEstimate::decoding(job.problem, config.queries, config.keys,
                                max(job.resident_blocks() / config.slices(job.problem), 1));
}

}  // namespace

bool ForwardConfig::serves(const Job& job) const {
  // No other fp32 kernel takes these calls.
  return job.problem.needs_decoding() || job.problem.batch_invariant || suits(job);
}

double ForwardConfig::cost(const Job& job) const {
  const Problem& problem = job.problem;
  const auto work = work_of(*this, job);
  WalkCost walks(job, slice);
  walks.add(work, padded(problem.dim), padded(problem.dim_v));
  return cost::forward(job, work, walks.time(), /*prefetches=*/true);
}

Report ForwardConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_decode(job, plan, job.kernel(), work_of(*this, job),
                             {.steps_to_start = cost::model.steps_to_start_a_piece,
                              .blocks_of_a_tile = slices(job.problem)});
}

}  // namespace cute_attn::fp64
