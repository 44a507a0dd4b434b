// P and dS of one tile, from fp64 products.
#pragma once

#include "attention/gradient.cuh"
#include "sm80/fp64_gemm.cuh"

namespace cute_attn::sm80 {

// One step of a warp: its 16 queries against 32 keys, or its 16 keys against 32 queries if
// kRowsAreKeys.
template <bool kRowsAreKeys>
struct Fp64Step {
  static constexpr int kQueries = kRowsAreKeys ? kFp64Columns : kFp64Rows;
  static constexpr int kKeys = kRowsAreKeys ? kFp64Rows : kFp64Columns;

  const BackwardParams& params;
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
  CUTE_DEVICE void differentiate(Fp64Scores& tSrP, Fp64Scores& tSrdS, bool with_grads,
                                 bool through_transforms = true) const {
    const Problem& problem = params.problem;
    const Sequence sequence = problem.sequence<false>(coord.batch);
    const Workspace& workspace = params.workspace;
    const auto* stats = reinterpret_cast<const QueryStats<kFp64Columns>*>(
        workspace.tile_stats(workspace.first_tile(problem, sequence, coord.head) +
                             tile_of(coord.first_query, kFp64Columns)));
    prefetch_to_l1(reinterpret_cast<const char*>(stats) + lane_index() * sizeof(*stats) / 32);

    // The matrices count queries from the start of their statistics.
    TileCoord origin = coord;
    origin.first_query = tile_of(coord.first_query, kFp64Columns) * kFp64Columns;
    const int first_row = kRowsAreKeys ? 0 : coord.first_query - origin.first_query;
    const Matrix weights = as_matrix<kFp64Rows, 16>(tSrP, first_row, 0);
    const Matrix grads = as_matrix<kFp64Rows, 16>(tSrdS, first_row, 0);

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
                                                    {first, first + kFp64Rows}, kFp64Columns);
    cute_attn::differentiate(
        problem, rule, origin, *stats, weights, grads, [] {}, NoMaskTile{}, through_transforms);
  }
};

}  // namespace cute_attn::sm80
