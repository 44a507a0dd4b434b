#include "sm90/wide_forward.h"

#include "passes/forward_setup.h"
#include "sm90/cost.h"
#include "sm90/tensor_maps.h"
#include "unfused/launches.h"

namespace cute_attn::sm90 {

bool WideForwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  return unfused::serves(problem) && problem.keys <= keys && problem.is_dense() && !problem.sinks;
}

double WideForwardConfig::cost(const Job& job) const {
  constexpr int kDepthOfASoftmax = 256;  // It takes as long as so much of the product before it.
  const Problem& problem = job.problem;
  const WorkEstimate work = cost::forward_work(job);
  const double flop =
      2.0 * queries *
      (round_up(problem.keys, score_keys) * (round_up(problem.dim, depth) + kDepthOfASoftmax) +
       round_up(problem.keys, depth) * round_up(problem.dim_v, columns));
  const double busy = cost::all_work_tiles(job, work, cost::time_of_flop(job, flop));
  return cost::forward(job, work, busy, /*prefetches=*/true) + cost::model.time_to_set_up_tma;
}

Report WideForwardConfig::launches(const Job& job, Plan& plan) const {
  const passes::ForwardSetup setup(job, plan, /*is_persistent=*/true);
  plan.launch(job.kernel(), setup.blocks(), [setup](const Bindings& bind) {
    const QueryTileParams params = setup.params(bind);
    const auto [q, k, v, out] = Extents(params.problem, depth, columns);
    return Params{params, q.map(bind, params.q, queries), k.map(bind, params.k, queries),
                  v.map(bind, params.v, depth), out.map(bind, params.out, kWarpRows)};
  });
  return {setup.blocks()};
}

}  // namespace cute_attn::sm90
