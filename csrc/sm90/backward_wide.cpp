#include "sm90/backward_wide.h"

#include "launch/backward_work.h"
#include "sm90/backward_setup.h"
#include "sm90/cost.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {
namespace {

cost::BackwardWork work_of(const Job& job) {
  return cost::BackwardWork(job,
                            cost::backward_overhead() + cost::model.steps_to_store_through_keys);
}

}  // namespace

bool WideBackwardConfig::serves(const Job& job) const {
  return job.variant.general || !(job.problem.is_packed() || job.problem.deterministic);
}

double WideBackwardConfig::cost(const Job& job) const {
  return cost::accumulating_backward(job, work_of(job).time + cost::model.time_to_set_up_tma);
}

Report WideBackwardConfig::launches(const Job& job, Plan& plan) const {
  const auto work = work_of(job).work;
  passes::BackwardSetup setup(job, plan,
                              {.run = kVectorRun, .adds_grad_q = true, .splits = work.splits});
  setup.schedule_key_tiles(job, plan, work);
  const int blocks =
      plan_persistent_backward(job, plan, setup, work, /*may_fuse=*/!job.problem.is_packed());
  plan.launch(job.kernel(), blocks, [spec = spec(), setup](const Bindings& bind) {
    const Extents extents(bind.call.problem, spec.dim, spec.dim_v);
    return Params{load_params(spec, setup, bind), extents.k.map(bind, bind.call.grad_k, kWarpRows),
                  extents.v.map(bind, bind.call.grad_v, kWarpRows)};
  });
  setup.postprocess(job, plan);
  return {blocks, work.splits.count(), setup.pre_post.distance};
}

}  // namespace cute_attn::sm90
