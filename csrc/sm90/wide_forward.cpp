#include "sm90/wide_forward.h"

#include "passes/forward_setup.h"
#include "sm90/cost.h"
#include "sm90/tensor_maps.h"
#include "unfused/launches.h"

namespace cute_attn::sm90 {
namespace {

using Config = WideForwardConfig;

double flop_of_a_work_tile(const Problem& problem) {
  constexpr int kDepthOfASoftmax = 256;  // It takes as long as so much of the product before it.
  const int depth_of_scores = round_up(problem.dim, Config::depth) + kDepthOfASoftmax;
  return 2.0 * Config::queries *
         (round_up(problem.keys, Config::score_keys) * depth_of_scores +
          round_up(problem.keys, Config::depth) * round_up(problem.dim_v, Config::columns));
}

// Blocks that start together stay in step. All then read Q at once, more of it than L2 keeps for
// the second half of the keys. Spreading their starts over one work tile's time ends that.
int clocks_apart(const Job& job, int blocks) {
  constexpr int kLeastWaves = 7;          // Fewer may not repay the wait.
  constexpr double kFlopPerClock = 3400;  // An SM reaches this here.
  const Problem& problem = job.problem;
  const double held = double(blocks) * min(problem.queries, Config::queries) * problem.dim;
  const bool pays = problem.longest_band().seen_by({0, 1}).end > Config::score_keys &&
                    held * kHalfBytes > cost::model.usable_l2 * job.card.l2_bytes &&
                    cost::forward_work(job).count() >= kLeastWaves * blocks;
  return pays ? flop_of_a_work_tile(problem) / kFlopPerClock / blocks : 0;
}

}  // namespace

bool WideForwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  return unfused::serves(problem) && problem.keys <= keys && problem.is_dense() && !problem.sinks;
}

double WideForwardConfig::cost(const Job& job) const {
  const WorkEstimate work = cost::forward_work(job);
  const double busy =
      cost::all_work_tiles(job, work, cost::time_of_flop(job, flop_of_a_work_tile(job.problem)));
  return cost::forward(job, work, busy, /*prefetches=*/true) + cost::model.time_to_start_wide_heads;
}

Report WideForwardConfig::launches(const Job& job, Plan& plan) const {
  const passes::ForwardSetup setup(job, plan, /*is_persistent=*/true);
  const int apart = clocks_apart(job, setup.blocks());
  plan.launch(job.kernel(), setup.blocks(), [setup, apart](const Bindings& bind) {
    const QueryTileParams params = setup.params(bind);
    const auto [q, k, v, out] = Extents(params.problem, depth, columns);
    return Params{params,
                  q.map(bind, params.q, queries),
                  k.map(bind, params.k, queries),
                  v.map(bind, params.v, depth),
                  out.map(bind, params.out, kWarpRows),
                  apart};
  });
  return {setup.blocks()};
}

}  // namespace cute_attn::sm90
