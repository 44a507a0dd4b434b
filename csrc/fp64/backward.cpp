#include "fp64/backward.h"

#include "fp64/cost.h"
#include "passes/backward_setup.h"

namespace cute_attn::fp64 {

bool BackwardConfig::serves(const Job& job) const { return suits(job); }

double BackwardConfig::cost(const Job& job) const {
  const Problem& problem = job.problem;
  const int depth = padded(problem.dim), depth_v = padded(problem.dim_v);
  const auto by_queries = WorkEstimate::by_queries(problem, kTileRows, kTileColumns)
                              .with_splits(Walks::by_queries(problem, warps).walkers);
  const auto by_keys = WorkEstimate::by_keys(problem, kTileColumns, kTileRows)
                           .with_splits(Walks::by_keys(problem, warps).walkers);
  WalkCost walks(job, slice);
  walks.add(by_queries, depth + depth_v, depth);  // dQ
  walks.add(by_keys, depth + depth_v, depth);     // dK
  walks.add(by_keys, depth, depth_v);             // dV
  return walks.time();
}

Report BackwardConfig::launches(const Job& job, Plan& plan) const {
  const Problem& problem = job.problem;
  const int per_kv_head = Walks::by_keys(problem, warps).blocks(warps) +
                          Walks::by_queries(problem, warps).blocks(warps);
  passes::BackwardSetup setup(job, plan, {.walks_keys = true});
  setup.schedule = {Schedule::make(problem.batch, problem.kv_heads(), per_kv_head, /*uneven=*/false,
                                   /*last_tile_first=*/false, job.resident_blocks())};
  const int blocks = setup.schedule->layout.size();
  setup.preprocess(job, plan);
  plan.launch(job.kernel(), blocks, [setup](const Bindings& bind) { return setup.params(bind); });
  return {blocks};
}

}  // namespace cute_attn::fp64
