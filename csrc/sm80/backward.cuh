// Backward on mma.sync. A block owns a tile of keys and walks the queries that see it, over all the
// heads of its group. dK and dV stay in registers; dQ is added to the workspace.
//
// Scores are computed transposed, (keys, queries), which is how dV and dK consume them.
#pragma once

#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "attention/walk.h"
#include "sm80/config.h"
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

// Adds a (queries, dim) accumulator to the workspace, 128 contiguous bytes an instruction.
template <int kDim, class Grad>
CUTE_DEVICE void add_grad_q(float* strip, const Grad& grad) {
  float* first = strip + Workspace::atom_offset(grad.row(0), grad.column(0), kDim) + lane_index();
  grad.for_each([&](int r, int c) {
    const int atom = Workspace::atom_offset(grad.row_offset(r), grad.column_offset(c), kDim);
    atomicAdd(first + atom + Workspace::offset_in_atom(0, r % 2 * 2 + c % 2, 1), grad(r, c));
  });
}

template <class Element, BackwardConfig kConfig>
CUTE_DEVICE void backward(const BackwardParams& params, char* shared_memory) {
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys, kDim = kConfig.dim;
  constexpr int kThreads = kConfig.geometry().threads;
  using Shared = BackwardShared<Element, kConfig>;
  static_assert(sizeof(Shared) == kConfig.geometry().shared_bytes, "config.h counts other bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  const Problem& problem = params.problem;
  const auto [batch, kv_head, key_tile] = params.schedule[blockIdx.x];
  const Sequence sequence = problem.sequence(batch);
  const Band band = sequence.band.transposed();
  const Range keys = tile_range(key_tile, kKeys);
  const QueryWalk walk(problem, kv_head, band.tiles_seen_by(keys, kQueries));

  auto key_rows = [&](const Operand& operand, int dim) {
    return head_rows<Element>(operand, batch, kv_head, sequence.first_key, band.rows, dim)
        .from(keys.begin);
  };
  auto load_queries = [&](QueryWalk::Step step, int stage) {
    auto rows = [&](const Operand& operand, int dim) {
      return head_rows<Element>(operand, batch, step.head, sequence.first_query, band.columns, dim)
          .from(step.tile * kQueries);
    };
    load_async<kThreads>(shared.q[stage], rows(params.q, problem.dim));
    load_async<kThreads>(shared.grad_out[stage], rows(params.grad_out, problem.dim_v));
    load_struct_async<kThreads>(
        shared.stats[stage],
        params.workspace.tile_stats(problem.flat_head(batch, step.head), step.tile));
  };

  QueryWalk::Step step = walk.first();
  if (walk.has(step)) {
    load_async<kThreads>(shared.k, key_rows(params.k, problem.dim));
    load_async<kThreads>(shared.v, key_rows(params.v, problem.dim_v));
    load_queries(step, 0);
  }

  using ScoreMma = BlockMma<Element, kConfig.warps, kConfig.score_warps>;
  using KeyMma = BlockMma<Element, kConfig.warps, kConfig.kv_warps>;
  using QueryMma = BlockMma<Element, kConfig.warps, kConfig.q_warps>;
  const ScoreRule score_rule(problem, band, keys.begin, keys, kQueries);
  Tensor tKrdK = KeyMma::template zeros<kKeys, kDim>();           // ((2, 2), keys, dim)
  Tensor tVrdV = KeyMma::template zeros<kKeys, kConfig.dim_v>();  // ((2, 2), keys, dim_v)

  for (int stage = 0; walk.has(step); step = walk.after(step), stage ^= kConfig.stages - 1) {
    const QueryWalk::Step next = walk.after(step);
    auto& sQ = shared.q[stage];
    auto& sdO = shared.grad_out[stage];
    await_loads();
    if (kConfig.stages == 2 && walk.has(next)) load_queries(next, stage ^ 1);

    Tensor tSrP = ScoreMma::template zeros<kKeys, kQueries>();  // ((2, 2), keys, queries)
    ScoreMma::multiply_add(tSrP, shared.k.view(), sQ.view());
    const Matrix scores = ScoreMma::matrix(tSrP);
    score_rule.apply(scores, step.tile);
    recompute_probabilities(scores.transposed(), shared.stats[stage],
                            ScoreRule::softmax_scale(problem));

    Tensor tSrdS = ScoreMma::template zeros<kKeys, kQueries>();
    ScoreMma::multiply_add(tSrdS, shared.v.view(), sdO.view());
    softmax_gradient(ScoreMma::matrix(tSrdS).transposed(), scores.transposed(),
                     shared.stats[stage]);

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
    if (kConfig.stages == 1 && walk.has(next)) load_queries(next, 0);

    Tensor tQrdQ = QueryMma::template zeros<kQueries, kDim>();  // ((2, 2), queries, dim)
    QueryMma::multiply_add(tQrdQ, shared.grad_scores().transposed(), shared.k.transposed());
    const int64_t flat_head = problem.flat_head(batch, step.head);
    add_grad_q<kDim>(params.workspace.grad_q_strip(flat_head, step.tile * kQueries),
                     QueryMma::matrix(tQrdQ));
  }

  KeyMma::matrix(tKrdK).scale(problem.scale);
  __syncthreads();
  KeyMma::store(rounded<Element>(tKrdK), shared.k);
  KeyMma::store(rounded<Element>(tVrdV), shared.v);
  __syncthreads();
  store_tile<kThreads>(shared.k, key_rows(params.grad_k, problem.dim));
  store_tile<kThreads>(shared.v, key_rows(params.grad_v, problem.dim_v));
}

}  // namespace cute_attn::sm80
