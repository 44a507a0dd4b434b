#include "sm90/backward_setup.h"

#include "launch/cost_model.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {
namespace {

void fuse_pre_post(const Job& job, passes::BackwardSetup& setup, const WorkEstimate& work) {
  constexpr double kMargin = 1.6;  // Blocks draw their next work tile early, and drift apart.
  const Problem& problem = job.problem;
  const Workspace& workspace = setup.workspace.layout;
  // The lengths of packed sequences are unknown here. Equal ones are the safe guess, because they
  // give a query the fewest keys, and the longest work tile the greatest lead.
  const double mean_over_longest =
      problem.is_packed()
          ? std::min(double(problem.query_lengths.tokens) / problem.batch / problem.queries, 1.0)
          : 1;
  const double keys_of_a_query = mean_over_longest * work.steps * work.per_head * work.height /
                                 (work.splits.heads * workspace.tiles);
  // Where a query meets few keys, memory bounds the products too, and the passes use it better.
  if (keys_of_a_query < (workspace.dim > 64 ? 768 : 512)) return;
  // Short work tiles wait for their fences, and few waves for the first heads.
  const bool is_small = work.steps * workspace.dim < cost::model.least_steps_to_fuse * 64 ||
                        work.count() < cost::model.least_waves_to_fuse * job.resident_blocks();
  if (is_small && !problem.is_packed()) return;
  setup.pre_post.fuse(
      setup.schedule->layout,
      kMargin * job.resident_blocks() * std::min(work.unevenness / mean_over_longest, 1e3),
      job.variant.cluster);
}

}  // namespace

int plan_persistent_backward(const Job& job, Plan& plan, passes::BackwardSetup& setup,
                             const WorkEstimate& work, bool may_fuse) {
  if (may_fuse && !setup.skip_lists.any() && setup.workspace.layout.copies == 1)
    fuse_pre_post(job, setup, work);
  const int work_tiles = setup.schedule->layout.size();
  const int blocks = min(work_tiles, job.resident_blocks());
  // Blocks that wait for each other rely on tiles starting in order.
  const bool waits = setup.pre_post.distance > 0 || job.problem.deterministic;
  setup.preprocess(job, plan, /*draws_tiles=*/waits || blocks < work_tiles);
  return blocks;
}

BackwardLoadParams load_params(const KernelSpec& spec, const passes::BackwardSetup& setup,
                               const Bindings& bind) {
  const Tensors& call = bind.call;
  const auto [q, k, v, out] = Extents(call.problem, spec.dim, spec.dim_v);
  return {setup.params(bind),
          setup.bound_pre_post(bind),
          q.map(bind, call.q, spec.queries),
          k.map(bind, call.k, spec.keys),
          v.map(bind, call.v, spec.keys / spec.cluster),
          setup.pre_post.distance > 0 ? out.map(bind, call.out, spec.queries) : TensorMap{},
          out.map(bind, call.grad_out, spec.queries),
          mask_map(bind, spec.queries, spec.keys)};
}

}  // namespace cute_attn::sm90
