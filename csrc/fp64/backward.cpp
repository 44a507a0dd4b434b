#include "fp64/backward.h"

#include "fp64/cost.h"
#include "passes/backward_setup.h"

namespace cute_attn::fp64 {
namespace {

// Where even whole blocks would leave most SMs idle, several divide the queries of a tile of keys.
int query_splits(const BackwardConfig& config, const Job& job) {
  constexpr int kMostSplits = 32, kLeastSteps = 2;
  const Problem& problem = job.problem;
  const Walks walks = Walks::by_keys(problem, config.warps);
  if (walks.walkers == 1) return 1;
  const int64_t blocks =
      int64_t{problem.batch} * problem.kv_heads() * walks.tiles * config.slices(problem);
  const int tiles = ceil_div(problem.queries, kTileColumns);
  const int most =
      min(min(tiles, kMostSplits), tiles * problem.group / walks.walkers / kLeastSteps);
  return max(min(job.resident_blocks() / blocks, most), 1);
}

}  // namespace

bool BackwardConfig::serves(const Job& job) const { return suits(job); }

double BackwardConfig::cost(const Job& job) const {
  const Problem& problem = job.problem;
  const int depth = padded(problem.dim), depth_v = padded(problem.dim_v);
  const int splits = query_splits(*this, job);
  const auto by_queries = WorkEstimate::by_queries(problem, kTileRows, kTileColumns)
                              .with_splits(Walks::by_queries(problem, warps).walkers);
  const auto by_keys = WorkEstimate::by_keys(problem, kTileColumns, kTileRows)
                           .with_splits(Walks::by_keys(problem, warps).walkers * splits);
  WalkCost walks(job, slice);
  walks.add(by_queries, depth + depth_v, depth);  // dQ
  walks.add(by_keys, depth + depth_v, depth);     // dK
  walks.add(by_keys, depth, depth_v);             // dV
  return walks.time() + (splits > 1 ? 2 * cost::model.time_of_a_pass : 0);
}

Report BackwardConfig::launches(const Job& job, Plan& plan) const {
  const Problem& problem = job.problem;
  const WalkSplits splits{.heads = problem.group, .of_queries = query_splits(*this, job)};
  const int per_kv_head =
      slices(problem) * (Walks::by_keys(problem, warps).blocks(warps) * splits.count() +
                         Walks::by_queries(problem, warps).blocks(warps));
  passes::BackwardSetup setup(job, plan, {.run = 1, .splits = splits, .walks_keys = true});
  setup.schedule = {Schedule::make(problem.batch, problem.kv_heads(), per_kv_head, /*uneven=*/false,
                                   /*last_tile_first=*/false, job.resident_blocks())};
  const int blocks = setup.schedule->layout.size();
  setup.preprocess(job, plan);
  plan.launch(job.kernel(), blocks, [setup](const Bindings& bind) { return setup.params(bind); });
  setup.postprocess(job, plan);
  return {blocks, splits.count()};
}

}  // namespace cute_attn::fp64
