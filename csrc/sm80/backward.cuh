// Backward on mma.sync. A block owns a tile of keys and walks the queries that see it, over all the
// heads of its group. dK and dV stay in registers; dQ is added to the workspace.
//
// Scores are computed transposed, (keys, queries), which is how dV and dK consume them.
#pragma once

#include "attention/gradient.cuh"
#include "schedule/accumulate.cuh"
#include "schedule/dq_semaphore.cuh"
#include "sm80/backward.h"
#include "sm80/copy.cuh"
#include "sm80/gemm.cuh"

namespace cute_attn::sm80 {

template <class Element, BackwardConfig kConfig>
struct BackwardShared {
  static constexpr int kScoreTiles = kConfig.warps_own_keys() ? 1 : 2;

  SwizzledTile<Element, kConfig.keys, kConfig.dim> k;    // dK at the end.
  SwizzledTile<Element, kConfig.keys, kConfig.dim_v> v;  // dV at the end.
  SwizzledTile<Element, kConfig.queries, kConfig.dim> q[kConfig.stages];
  SwizzledTile<Element, kConfig.queries, kConfig.dim_v> grad_out[kConfig.stages];
  SwizzledTile<Element, kConfig.keys, kConfig.queries> scores[kScoreTiles];
  QueryStats<kConfig.queries> stats[kConfig.stages];

  CUTE_DEVICE auto& grad_scores() { return scores[0]; }
  CUTE_DEVICE auto& probabilities() { return scores[1]; }
};

template <class Types, BackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void backward(const KeyTileParams& params, char* shared_memory) {
  using Element = Uniform<Types>;
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys, kDim = kConfig.dim;
  constexpr int kThreads = kConfig.spec().threads;
  using Shared = BackwardShared<Element, kConfig>;
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  static_assert(kConfig.warps <= Workspace::kSemaphoresPerTile, "each warp has a dQ semaphore");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  const Problem& problem = params.problem;
  const KeyTile<kConfig, kGeneral> tile(params, params.schedule.at<kGeneral, kGeneral>(blockIdx.x));
  const Sequence& sequence = tile.sequence;
  const auto& walk = tile.walk;
  auto step = walk.first();

  auto key_rows = [&](const Operand& operand, int dim) {
    return head_rows<Element>(operand, sequence.keys, tile.kv_head, dim).from(tile.keys.begin);
  };
  auto query_rows = [&](const Operand& operand, int dim, decltype(step) at) {
    return head_rows<Element>(operand, sequence.queries, at.head, dim)
        .from(at.visit.tile * kQueries);
  };

  auto load_queries = [&](decltype(step) at, int stage) {
    load_async<kThreads>(shared.q[stage], query_rows(params.q, problem.dim, at));
    load_async<kThreads>(shared.grad_out[stage], query_rows(params.grad_out, problem.dim_v, at));
  };
  auto load_stats = [&](decltype(step) at, int stage) {
    load_struct_async<kThreads>(
        shared.stats[stage], params.workspace.tile_stats(
                                 params.workspace.first_tile(sequence, at.head) + at.visit.tile));
  };

  if (walk.has(step)) {
    load_async<kThreads>(shared.k, key_rows(params.k, problem.dim));
    load_async<kThreads>(shared.v, key_rows(params.v, problem.dim_v));
    load_queries(step, 0);
  }
  if constexpr (kConfig.follows_late) follow_previous_launch();
  if (walk.has(step)) load_stats(step, 0);

  using ScoreMma = BlockMma<Element, kConfig.warps, kConfig.score_warps>;
  using KeyMma = BlockMma<Element, kConfig.warps, kConfig.kv_warps>;
  using QueryMma = BlockMma<Element, kConfig.warps, kConfig.q_warps>;
  const ScoreRule<Element, kGeneral, true> rule(problem, sequence.band, tile.keys, kQueries);
  if (walk.has(step)) rule.prefetch(tile.work.batch, step.head, tile.keys.end);
  Tensor tKrdK = KeyMma::template zeros<kKeys, kDim>();           // ((2, 2), keys, dim)
  Tensor tVrdV = KeyMma::template zeros<kKeys, kConfig.dim_v>();  // ((2, 2), keys, dim_v)

  for (int stage = 0; walk.has(step); stage ^= kConfig.stages - 1) {
    const TileCoord coord = tile.coord(step);
    const auto next = walk.after(step);
    auto& sQ = shared.q[stage];
    auto& sdO = shared.grad_out[stage];
    await_loads();
    if (kConfig.stages == 2 && walk.has(next))
      load_queries(next, stage ^ 1), load_stats(next, stage ^ 1);

    Tensor tSrP = ScoreMma::template zeros<kKeys, kQueries>();  // ((2, 2), keys, queries)
    Tensor tSrdS = ScoreMma::template zeros<kKeys, kQueries>();
    ScoreMma::multiply_add(tSrP, shared.k.view(), sQ.view());
    differentiate(problem, rule, coord, shared.stats[stage], ScoreMma::matrix(tSrP),
                  ScoreMma::matrix(tSrdS),
                  [&] { ScoreMma::multiply_add(tSrdS, shared.v.view(), sdO.view()); });

    const Tensor p = rounded<Element>(tSrP);
    const Tensor ds = rounded<Element>(tSrdS);
    ScoreMma::store(ds, shared.grad_scores());
    if constexpr (kConfig.warps_own_keys()) {
      KeyMma::multiply_add(tVrdV, p, sdO.transposed());
      KeyMma::multiply_add(tKrdK, ds, sQ.transposed());
      __syncthreads();
    } else {
      ScoreMma::store(p, shared.probabilities());
      __syncthreads();
      KeyMma::multiply_add(tVrdV, shared.probabilities().view(), sdO.transposed());
      KeyMma::multiply_add(tKrdK, shared.grad_scores().view(), sQ.transposed());
      if constexpr (kConfig.stages == 1) __syncthreads();
    }
    if (kConfig.stages == 1 && walk.has(next)) load_queries(next, 0), load_stats(next, 0);

    Tensor tQrdQ = QueryMma::template zeros<kQueries, kDim>();  // ((2, 2), queries, dim)
    QueryMma::multiply_add(tQrdQ, shared.grad_scores().transposed(), shared.k.transposed());
    if (kConfig.all_keys || (kGeneral && !params.workspace.grad_q)) {
      QueryMma::matrix(tQrdQ).scale(problem.scale);
      Tensor grad_q = rounded<Element>(tQrdQ);
      store_pairs(QueryMma::matrix(grad_q), query_rows(params.grad_q, problem.dim, step));
    } else {
      DqSemaphore<kGeneral> semaphore(params, tile, coord, warp_index());
      semaphore.acquire();
      accumulate_grad_q(params.workspace, tile, coord, QueryMma::matrix(tQrdQ));
      semaphore.release();
    }
    step = next;
  }

  if constexpr (kGeneral) KeyMma::matrix(tVrdV).scale(problem.dropout.gain);
  KeyMma::matrix(tKrdK).scale(problem.scale);
  if (tile.is_split(params)) {
    float* rows = tile.grad_k_rows(params);
    accumulate<kDim + kConfig.dim_v, 1>(rows, KeyMma::matrix(tKrdK));
    accumulate<kDim + kConfig.dim_v, 1>(rows + tile.kGradVOffset, KeyMma::matrix(tVrdV));
    return;
  }
  __syncthreads();
  KeyMma::store(rounded<Element>(tKrdK), shared.k);
  KeyMma::store(rounded<Element>(tVrdV), shared.v);
  __syncthreads();
  store_tile<kThreads>(shared.k, key_rows(params.grad_k, problem.dim));
  store_tile<kThreads>(shared.v, key_rows(params.grad_v, problem.dim_v));
}

}  // namespace cute_attn::sm80
