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
  return all_keys ? cost::storing_backward(job.problem, busy)
                  : cost::accumulating_backward(job, busy);
}

Summary BackwardConfig::launches(const Job& job, Plan& plan) const {
  const WorkEstimate work = cost::BackwardWork(job).work;
  passes::BackwardSetup setup(job, plan,
                              {.run = 1, .adds_grad_q = !all_keys, .splits = work.splits});
  setup.schedule_key_tiles(job, work);
  const int blocks = setup.schedule->layout.size();
  setup.preprocess(job, plan);
  plan.launch(job.kernel(), blocks, [setup](const Bindings& bind) { return setup.params(bind); });
  setup.postprocess(job, plan);
  return {blocks, work.splits.count()};
}

}  // namespace cute_attn::sm80
