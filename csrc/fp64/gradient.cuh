// P and dS of one tile, from fp64 products.
#pragma once

#include "attention/gradient.cuh"
#include "fp64/gemm.cuh"
#include "schedule/backward_params.h"

namespace cute_attn::fp64 {

// One step of a warp: its 16 queries against 32 keys, or its 16 keys against 32 queries if
// kRowsAreKeys.
template <bool kRowsAreKeys>
struct GradientStep {
  static constexpr int kQueries = kRowsAreKeys ? kTileColumns : kTileRows;
  static constexpr int kKeys = kRowsAreKeys ? kTileRows : kTileColumns;

  const WorkspaceParams& params;
  TileCoord coord;

  CUTE_DEVICE RowsByLane queries(const Operand& operand, int dim) const {
    return rows_by_lane(operand, coord.batch, coord.head, coord.first_query, params.problem.queries,
                        kQueries, dim);
  }
  CUTE_DEVICE RowsByLane keys(const Operand& operand, int dim) const {
    return rows_by_lane(operand, coord.batch, params.problem.kv_head(coord.head), coord.first_key,
                        params.problem.keys, kKeys, dim);
  }

  // dS is meaningless unless `with_grads`.
  CUTE_DEVICE void differentiate(ScoreTile& tSrP, ScoreTile& tSrdS, bool with_grads,
                                 bool through_transforms = true) const {
    const Problem& problem = params.problem;
    const Sequence sequence = problem.sequence<false>(coord.batch);
    const Workspace& workspace = params.workspace;
    const auto* stats = reinterpret_cast<const QueryStats<kTileColumns>*>(workspace.tile_stats(
        workspace.first_tile(sequence, coord.head) + tile_of(coord.first_query, kTileColumns)));
    prefetch_to_l1(reinterpret_cast<const char*>(stats) + lane_index() * sizeof(*stats) / 32);

    // The matrices count queries from the start of their statistics.
    TileCoord origin = coord;
    origin.first_query = tile_of(coord.first_query, kTileColumns) * kTileColumns;
    const int first_row = kRowsAreKeys ? 0 : coord.first_query - origin.first_query;
    const Matrix weights = as_matrix<kTileRows, 16>(tSrP, first_row, 0);
    const Matrix grads = as_matrix<kTileRows, 16>(tSrdS, first_row, 0);

    auto multiply = [](const auto& product, RowsByLane of_queries, RowsByLane of_keys) {
      multiply_rows(product, kRowsAreKeys ? of_keys : of_queries,
                    kRowsAreKeys ? of_queries : of_keys);
    };
    const int dim_v = with_grads ? problem.dim_v : 0;
    const RowsByLane grad_out = queries(params.grad_out, dim_v), v = keys(params.v, dim_v);
    grad_out.prefetch<64>(0), v.prefetch<64>(0);
    multiply(weights, queries(params.q, problem.dim), keys(params.k, problem.dim));
    multiply(grads, grad_out, v);

    const int first = kRowsAreKeys ? coord.first_key : coord.first_query;
    const ScoreRule<float, true, kRowsAreKeys> rule(problem, sequence.band,
                                                    {first, first + kTileRows}, kTileColumns);
    cute_attn::differentiate(
        problem, rule, origin, *stats, weights, grads, [] {}, NoMaskTile{}, through_transforms);
  }
};

}  // namespace cute_attn::fp64
