#include "sm90/backward_pair.h"

#include "launch/backward_work.h"
#include "sm90/backward_setup.h"

namespace cute_attn::sm90 {
namespace {

cost::BackwardWork work_of(const Job& job) {
  return cost::BackwardWork(job, cost::backward_overhead() + cost::model.steps_to_end_a_pair);
}

}  // namespace

bool PairBackwardConfig::serves(const Job& job) const {
  return job.problem.deterministic == ordered && (packed || !job.problem.is_packed());
}

double PairBackwardConfig::cost(const Job& job) const {
  return cost::accumulating_backward(job, work_of(job).time + cost::model.time_to_set_up_tma,
                                     /*consumers_add=*/false);
}

Report PairBackwardConfig::launches(const Job& job, Plan& plan) const {
  const WorkEstimate work = work_of(job).work;
  passes::BackwardSetup setup(job, plan,
                              {.run = kVectorRun, .adds_grad_q = true, .splits = work.splits});
  // A step's dQ is computed during the next, and its addition and release take two more.
  setup.schedule_key_tiles(job, plan, work, /*steps_behind=*/3);
  const bool may_fuse = packed == job.problem.is_packed();
  const int pairs = plan_persistent_backward(job, plan, setup, work, may_fuse);
  plan.launch(job.kernel(), pairs, [spec = spec(), setup](const Bindings& bind) {
    return load_params(spec, setup, bind);
  });
  setup.postprocess(job, plan);
  return {cluster * pairs, work.splits.count(), setup.pre_post.distance};
}

}  // namespace cute_attn::sm90
