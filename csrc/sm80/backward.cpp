#include "sm80/backward.h"

#include "launch/cost.h"
#include "passes/backward_setup.h"

namespace cute_attn::sm80 {

bool BackwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  if (all_keys) return problem.is_dense() && problem.keys <= keys;
  return job.variant.general || !(problem.is_packed() || problem.deterministic);
}

double BackwardConfig::cost(const Job& job) const {
  const auto work = WorkEstimate::by_keys(job.problem, queries, keys);
  const double mean = cost::work_tile(job.variant, work, cost::backward_overhead(),
                                      cost::kBackwardProducts, dim + dim_v);
  const double busy = cost::all_work_tiles(job, work, mean);
  return all_keys ? cost::storing_backward(job.problem, busy)
                  : cost::accumulating_backward(job, busy);
}

Summary BackwardConfig::launches(const Job& job, Plan& plan) const {
  passes::BackwardSetup setup(job, plan, {.grad_q_run = all_keys ? 0 : 1});
  setup.schedule_key_tiles(job, WorkEstimate::by_keys(job.problem, queries, keys));
  const int blocks = setup.schedule->layout.size();
  setup.preprocess(job, plan);
  plan.launch(job.kernel(), blocks, [setup](const Bindings& bind) { return setup.params(bind); });
  setup.postprocess(job, plan);
  return {blocks};
}

}  // namespace cute_attn::sm80
