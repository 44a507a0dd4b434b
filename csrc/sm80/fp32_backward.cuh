// The backward that goes with fp32_forward.cuh. It is the loop of backward.cuh, but Q and dO travel
// through registers, where they are split.
#pragma once

#include "attention/gradient.cuh"
#include "schedule/accumulate.cuh"
#include "schedule/dq_semaphore.cuh"
#include "sm80/fp32_backward.h"
#include "sm80/fp32_gemm.cuh"

namespace cute_attn::sm80 {

template <Fp32BackwardConfig kConfig>
struct Fp32BackwardShared {
  Fp32Tile<kConfig.keys, kConfig.dim> k, v;
  Fp32Tile<kConfig.queries, kConfig.dim> q, grad_out;
  Fp32Tile<kConfig.keys, kConfig.queries> probabilities, grad_scores;
  QueryStats<kConfig.queries> stats;
};

template <class, Fp32BackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void fp32_backward(const KeyTileParams& params, char* shared_memory) {
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys, kDim = kConfig.dim;
  constexpr int kThreads = kConfig.spec().threads;
  using Shared = Fp32BackwardShared<kConfig>;
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const Problem& problem = params.problem;
  const KeyTile<kConfig, kGeneral> tile(params, params.schedule.at<kGeneral, kGeneral>(blockIdx.x));
  const Sequence& sequence = tile.sequence;
  if (problem.is_done(sequence.batch, tile.kv_head * problem.group)) return;
  const auto& walk = tile.walk;
  auto step = walk.first();

  auto key_rows = [&](const Operand& operand, int dim) {
    return head_rows<float>(operand, sequence.keys, tile.kv_head, dim).from(tile.keys.begin);
  };
  TileInFlight<decltype(shared.q), kThreads> next_q, next_grad_out;
  auto load_queries = [&] {
    auto rows = [&](const Operand& operand, int dim) {
      return head_rows<float>(operand, sequence.queries, step.head, walk.has(step) ? dim : 0)
          .from(step.visit.tile * kQueries);
    };
    next_q.load(rows(params.q, problem.dim));
    next_grad_out.load(rows(params.grad_out, problem.dim_v));
    if (!walk.has(step)) return;
    const Workspace& workspace = params.workspace;
    load_struct_async<kThreads>(
        shared.stats,
        workspace.tile_stats(workspace.first_tile(sequence, step.head) + step.visit.tile));
  };

  load_queries();
  if (walk.has(step)) {
    TileInFlight<decltype(shared.k), kThreads> k, v;
    k.load(key_rows(params.k, problem.dim)), v.load(key_rows(params.v, problem.dim_v));
    k.store(shared.k), v.store(shared.v);
  }

  constexpr int kScoreWarps = min(kConfig.warps, kKeys / 16 * kQueries / 16);
  using ScoreMma = Fp32Mma<kScoreWarps, kConfig.score_warps>;
  using KeyMma = Fp32Mma<kConfig.warps, kConfig.kv_warps>;
  using QueryMma = Fp32Mma<kConfig.warps, kConfig.q_warps>;
  const ScoreRule<float, kGeneral, true> rule(problem, sequence.band, tile.keys, kQueries);
  Tensor tKrdK = KeyMma::template zeros<kKeys, kDim>();  // ((2, 2), keys, dim)
  Tensor tVrdV = KeyMma::template zeros<kKeys, kDim>();

  while (walk.has(step)) {
    const TileCoord coord = tile.coord(step);
    next_q.store(shared.q), next_grad_out.store(shared.grad_out);
    await_loads();

    // A warp takes at least 16 x 16 scores, which may leave none for some.
    if (kScoreWarps == kConfig.warps || uniform(warp_index()) < kScoreWarps) {
      Tensor tSrP = ScoreMma::template zeros<kKeys, kQueries>();  // ((2, 2), keys, queries)
      Tensor tSrdS = ScoreMma::template zeros<kKeys, kQueries>();
      ScoreMma::template multiply_add</*kSwapped=*/true>(tSrP, shared.k.view(), shared.q.view());
      ScoreMma::multiply_add(tSrdS, shared.v.view(), shared.grad_out.view());
      differentiate(problem, rule, coord, shared.stats, ScoreMma::matrix(tSrP),
                    ScoreMma::matrix(tSrdS), [] {});
      ScoreMma::store(tSrP, shared.probabilities);
      ScoreMma::store(tSrdS, shared.grad_scores);
    }
    __syncthreads();

    KeyMma::multiply_add(tVrdV, shared.probabilities.view(), shared.grad_out.transposed());
    KeyMma::multiply_add(tKrdK, shared.grad_scores.view(), shared.q.transposed());
    step = walk.after(step);
    load_queries();
    __syncthreads();

    Tensor tQrdQ = QueryMma::template zeros<kQueries, kDim>();  // ((2, 2), queries, dim)
    QueryMma::multiply_add(tQrdQ, shared.grad_scores.transposed(), shared.k.transposed());
    DqSemaphore<kGeneral> semaphore(params, tile, coord, warp_index());
    semaphore.acquire();
    accumulate_grad_q(params.workspace, tile, coord, QueryMma::matrix(tQrdQ));
    semaphore.release();
  }

  const Matrix grad_k = KeyMma::matrix(tKrdK), grad_v = KeyMma::matrix(tVrdV);
  grad_k.scale(problem.scale), grad_v.scale(problem.dropout.gain);
  if (tile.is_split(params)) {
    accumulate<2 * kDim, 1>(tile.grad_k_rows(params), grad_k);
    accumulate<2 * kDim, 1>(tile.grad_k_rows(params) + tile.kGradVOffset, grad_v);
  } else {
    store_pairs(grad_k, key_rows(params.grad_k, problem.dim));
    store_pairs(grad_v, key_rows(params.grad_v, problem.dim_v));
  }
}

}  // namespace cute_attn::sm80
