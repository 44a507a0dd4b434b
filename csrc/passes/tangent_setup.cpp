#include "passes/tangent_setup.h"

#include "launch/backward_work.h"
#include "passes/image.h"
#include "passes/pack.h"
#include "passes/sort_work.h"

namespace cute_attn::passes {
namespace {

WorkEstimate work_of(const Job& job) {
  const Variant& variant = job.variant;
  return variant.owns_keys() ? WorkEstimate::by_keys(job.problem, variant.queries, variant.keys)
                             : WorkEstimate::by_queries(job.problem, variant.queries, variant.keys);
}

int products_of(const Job& job) {
  const bool is_second_order = job.problem.is_second_order;
  const int of_scores = is_second_order ? 5 : 3;
  if (job.variant.pass == Pass::tangent_by_queries) return of_scores + (is_second_order ? 4 : 2);
  return of_scores + (job.variant.pass == Pass::tangent_by_keys ? 3 : 0);
}

// Each split stores a copy of the sums, so it costs what it does in a deterministic backward.
WorkEstimate split_work_of(const Job& job) {
  Problem problem = job.problem;
  problem.deterministic = true;
  return cost::BackwardWork({job.variant, problem, job.card, job.scratch_limit},
                            cost::backward_overhead(), products_of(job))
      .work;
}

}  // namespace

TangentSetup::TangentSetup(const Job& job, Plan& plan, bool is_persistent, int run) {
  const bool owns_keys = job.variant.owns_keys();
  const WorkEstimate work = owns_keys && run > 0 ? split_work_of(job) : work_of(job);
  splits_ = owns_keys ? work.splits : WalkSplits{job.problem.group};
  if (splits_.count() > 1) key_sums_ = {job, plan, run, splits_.count()};
  skip_lists_ = plan_mask(job, plan, {.queries = owns_keys, .keys = !owns_keys});
  grid_ = plan_grid(job, plan, work, skip_lists_.any(), is_persistent);
  plan_pack(job, plan, &grid_.schedule);
  plan_sort_work(job, plan, grid_.schedule, owns_keys ? skip_lists_.queries : skip_lists_.keys,
                 work.splits);
}

TangentParams TangentSetup::params(const Bindings& bind) const {
  TangentParams params = tangent_params(bind);
  params.schedule = bind(grid_.schedule);
  params.splits = splits_, params.key_workspace = key_sums_.workspace(bind);
  params.query_skip_list = bind(skip_lists_.queries), params.key_skip_list = bind(skip_lists_.keys);
  return params;
}

void TangentSetup::postprocess(const Job& job, Plan& plan) const {
  if (splits_.count() == 1) return;
  const int warps = 2 * key_sums_.warp_tiles();
  plan.launch(pass_kernel("postprocess", name_of(job.problem.dtypes.query), 32 * kPrePostWarps),
              ceil_div(warps, kPrePostWarps), [warps, sums = key_sums_](const Bindings& bind) {
                return PrePostParams{{bind.call}, {}, sums.accumulators(bind), warps};
              });
}

TangentParams tangent_params(const Bindings& bind) {
  const Problem& problem = bind.call.problem;
  return {{{bind.call, TangentParams::stats_layout(problem)}, {}, {problem.group}},
          bind.call.tangents};
}

double time_of_tangents(const Job& job, int dim) {
  const WorkEstimate work = work_of(job);
  return cost::all_work_tiles(
      job, work, cost::work_tile(job, work, cost::model.least_overhead, products_of(job), 2 * dim));
}

}  // namespace cute_attn::passes
