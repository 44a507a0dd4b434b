// The gradient of an additive mask, after either family's backward.
//
// A block owns one tile of that gradient. It recomputes dS for each tile of scores that the mask's
// tile was broadcast to, and sums them in registers: no atomics, and no tensor of all the scores.
// Q, K, dO and V stream through in slices of the head dim, so one kernel serves every width.
//
// It needs nothing of the backward but the preprocess, so on Hopper the two run side by side.
#pragma once

#include "attention/gradient.cuh"
#include "schedule/mask_gradient.cuh"
#include "sm80/copy.cuh"
#include "sm80/gemm.cuh"
#include "sm80/mask_gradient.h"

namespace cute_attn::sm80 {

template <class Element, MaskGradientConfig kConfig>
struct MaskGradientStage {
  SwizzledTile<Element, kConfig.queries, kConfig.slice> by_query;  // A slice of Q or dO.
  SwizzledTile<Element, kConfig.keys, kConfig.slice> by_key;       // A slice of K or V.
  QueryStats<kConfig.queries> stats;  // They arrive with the last slice.
};

// Gathers the statistics of a tile of queries, whose size need not be the workspace's.
template <int kQueries>
CUTE_DEVICE void load_stats(QueryStats<kQueries>& stats, const WorkspaceParams& params,
                            const TileCoord& coord) {
  constexpr int kPerArray = kQueries / 4;
  if (threadIdx.x >= kStatsPerQuery * kPerArray) return;
  const Workspace& workspace = params.workspace;
  const int64_t first_tile =
      workspace.first_tile(params.problem.sequence<false>(coord.batch), coord.head);
  const int query = coord.first_query + threadIdx.x % kPerArray * 4;
  SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>::copy(
      reinterpret_cast<const uint128_t&>(
          workspace.stat(first_tile, query, threadIdx.x / kPerArray)),
      reinterpret_cast<uint128_t*>(&stats)[threadIdx.x],
      query < workspace.tiles * workspace.tile_queries);
}

template <class Types, MaskGradientConfig kConfig, bool kGeneral>
CUTE_DEVICE void mask_gradient(const MaskGradientParams& params, char* shared_memory) {
  using Element = Uniform<Types>;
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys, kStages = kConfig.stages;
  constexpr int kThreads = kConfig.spec().threads;
  using Stage = MaskGradientStage<Element, kConfig>;
  using Mma = BlockMma<Element, kConfig.warps, kConfig.query_warps>;
  static_assert(kStages * sizeof(Stage) == kConfig.spec().shared_bytes,
                "the spec counts other bytes");
  Stage* stages = reinterpret_cast<Stage*>(shared_memory);

  const Problem& problem = params.problem;
  const MaskGradient& gradient = params.gradient;
  const Band band = problem.longest_band();
  const MaskGradient::Block block = gradient.block(blockIdx.x, band);
  const int score_slices = ceil_div(problem.dim, kConfig.slice);
  const int slices = score_slices + ceil_div(problem.dim_v, kConfig.slice);

  int loaded = 0, next_term = block.terms.begin, next_slice = 0;
  auto load_next = [&] {
    if (next_term < block.terms.end) {
      const TileCoord coord = gradient.coord(block, next_term);
      const bool scores = next_slice < score_slices;
      const int column = (scores ? next_slice : next_slice - score_slices) * kConfig.slice;
      auto slice_of = [&](const Operand& operand, int head, int rows) {
        auto all = head_rows<Element>(operand, {coord.batch, 0, rows}, head,
                                      scores ? problem.dim : problem.dim_v);
        return all.from_column(column);
      };
      Stage& stage = stages[loaded++ % kStages];
      load_async<kThreads>(stage.by_query,
                           slice_of(scores ? params.q : params.grad_out, coord.head, band.rows)
                               .from(coord.first_query));
      load_async<kThreads>(stage.by_key, slice_of(scores ? params.k : params.v,
                                                  problem.kv_head(coord.head), band.columns)
                                             .from(coord.first_key));
      if (++next_slice == slices) {
        load_stats(stage.stats, params, coord);
        next_slice = 0, ++next_term;
      }
    }
    cp_async_fence();
  };
  unsigned used = 0;
  auto multiply_slices = [&](auto& sum, int count) {
    CUTE_NO_UNROLL
    for (int i = 0; i < count; ++i, ++used) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      load_next();
      Mma::multiply_add(sum, stages[used % kStages].by_query.view(),
                        stages[used % kStages].by_key.view());
    }
  };

  CUTE_NO_UNROLL
  for (int i = 1; i < kStages; ++i) load_next();
  Tensor tSrSum = Mma::template zeros<kQueries, kKeys>();  // ((2, 2), queries, keys)
  const Matrix sum = Mma::matrix(tSrSum);
  Tensor tSrMask = Mma::template zeros<kQueries, kKeys>();
  const Matrix mask = Mma::matrix(tSrMask);
  // All terms meet the same values of the mask, unless they differ in rows or columns.
  const bool keeps_mask = gradient.sums_one_tile() && !block.terms.empty();
  if (keeps_mask)
    add_mask<Element>(mask, 1, problem.mask, gradient.coord(block, block.terms.begin), band);
  auto add_kept_mask = [&](const auto& scores, float scale) {
    if (keeps_mask) scores.scale_and_add(scale, mask);
    return keeps_mask;
  };

  for (int term = block.terms.begin; term < block.terms.end; ++term) {
    Tensor tSrP = Mma::template zeros<kQueries, kKeys>();
    Tensor tSrdS = Mma::template zeros<kQueries, kKeys>();
    multiply_slices(tSrP, score_slices);
    multiply_slices(tSrdS, slices - score_slices);
    const TileCoord coord = gradient.coord(block, term);
    const ScoreRule<Element, kGeneral, false> rule(
        problem, band, {coord.first_query, coord.first_query + kQueries}, kKeys);
    const Matrix grads = Mma::matrix(tSrdS);
    differentiate(
        problem, rule, coord, stages[(used - 1) % kStages].stats, Mma::matrix(tSrP), grads, [] {},
        add_kept_mask, /*through_transforms=*/false);
    sum.add(grads);
  }

  store_mask_gradient<Element>(gradient, block, sum);
  // Later launches wait for this one alone, so it must not end before the backward.
  if (blockIdx.x + 1 == gridDim.x) follow_previous_launch();
}

}  // namespace cute_attn::sm80
