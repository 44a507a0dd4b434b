#include "sm90/backward_wide.h"

#include "sm90/backward_setup.h"
#include "sm90/cost.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {

bool WideBackwardConfig::serves(const Job& job) const {
  return job.variant.general || !(job.problem.is_packed() || job.problem.deterministic);
}

double WideBackwardConfig::cost(const Job& job) const {
  const auto work = WorkEstimate::by_keys(job.problem, queries, keys);
  const double overhead = cost::backward_overhead() + kStepsToStoreThroughKeys;
  const double mean =
      cost::work_tile(job.variant, work, overhead, cost::kBackwardProducts, dim + dim_v);
  return cost::accumulating_backward(job, cost::all_work_tiles(job, work, mean) + kTimeToSetUpTma);
}

Summary WideBackwardConfig::launches(const Job& job, Plan& plan) const {
  const auto work = WorkEstimate::by_keys(job.problem, queries, keys);
  passes::BackwardSetup setup(job, plan, {.grad_q_run = kGradQRun});
  const int blocks =
      plan_persistent_backward(job, plan, setup, work, /*may_fuse=*/!job.problem.is_packed());
  plan.launch(job.kernel(), blocks, [spec = spec(), setup](const Bindings& bind) {
    const Extents extents(bind.call.problem, spec.dim, spec.dim_v);
    return Params{load_params(spec, setup, bind), extents.k.map(bind, bind.call.grad_k, kWarpRows),
                  extents.v.map(bind, bind.call.grad_v, kWarpRows)};
  });
  setup.postprocess(job, plan);
  return {.blocks = blocks, .pre_post_distance = setup.pre_post.distance};
}

}  // namespace cute_attn::sm90
