#include "passes/tangent_setup.h"

#include "launch/cost.h"
#include "passes/pack.h"
#include "passes/sort_work.h"

namespace cute_attn::passes {
namespace {

WorkEstimate work_of(const Job& job) {
  const Variant& variant = job.variant;
  return variant.owns_keys() ? WorkEstimate::by_keys(job.problem, variant.queries, variant.keys)
                             : WorkEstimate::by_queries(job.problem, variant.queries, variant.keys);
}

}  // namespace

TangentSetup::TangentSetup(const Job& job, Plan& plan, bool is_persistent) {
  const bool owns_keys = job.variant.owns_keys();
  const WorkEstimate work = work_of(job);
  skip_lists_ = plan_mask(job, plan, {.queries = owns_keys, .keys = !owns_keys});
  grid_ = plan_grid(job, plan, work, skip_lists_.any(), is_persistent);
  plan_pack(job, plan, &grid_.schedule);
  plan_sort_work(job, plan, grid_.schedule, owns_keys ? skip_lists_.queries : skip_lists_.keys,
                 work.splits);
}

TangentParams TangentSetup::params(const Bindings& bind) const {
  TangentParams params = tangent_params(bind);
  params.schedule = bind(grid_.schedule);
  params.query_skip_list = bind(skip_lists_.queries), params.key_skip_list = bind(skip_lists_.keys);
  return params;
}

TangentParams tangent_params(const Bindings& bind) {
  const Problem& problem = bind.call.problem;
  return {{{bind.call, TangentParams::stats_layout(problem)}, {}, {problem.group}},
          bind.call.tangents};
}

double time_of_tangents(const Job& job, int dim) {
  const Pass pass = job.variant.pass;
  const bool is_second_order = job.problem.is_second_order;
  int products = is_second_order ? 5 : 3;
  if (pass == Pass::tangent_by_queries) products += is_second_order ? 4 : 2;
  if (pass == Pass::tangent_by_keys) products += 3;
  const WorkEstimate work = work_of(job);
  return cost::all_work_tiles(
      job, work, cost::work_tile(job, work, cost::model.least_overhead, products, 2 * dim));
}

}  // namespace cute_attn::passes
