// The phases that multiply a chunk's weights by V, or its P and dS by K, Q and dO.
#pragma once

#include "unfused/engine.cuh"

namespace cute_attn::unfused {

CUTE_DEVICE void prefetch_row_factors(const Params& params, int head, int first_row) {
  const int row =
      min(first_row + int(lane_index()) % 16 * Tiling::queries / 16, params.chunk.queries.end - 1);
  prefetch_to_l1(params.row_factors + lane_index() / 16 * params.rows() +
                 params.row_index(head, row));
}

template <class Element, Tiling kTiling, class Engine, class Accumulator>
CUTE_DEVICE void finish_product(const Params& params, Engine& engine, Accumulator& tCrC, int which,
                                Position at) {
  const Product& product = params.products[which];
  const Matrix sum = engine.matrix(tCrC);
  float carried[2] = {1, 1}, gain[2] = {product.scale, product.scale};
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    if (params.row_factors && at.row + sum.row(r) < params.chunk.queries.end) {
      const float* factors = params.row_factors + params.row_index(at.head, at.row + sum.row(r));
      carried[r] = factors[0], gain[r] *= factors[params.rows()];
    }
  }

  if (!params.is_first) {
    for_each_float_pair(sum, product.partial, at, [&](int r, int c, float2 pair) {
      sum(r, c) += pair.x * carried[r], sum(r, c + 1) += pair.y * carried[r];
    });
  }
  if (!params.is_last) return store_floats(sum, product.partial, at);
  sum.scale_rows(gain);
  if constexpr (kTiling.parts == 1) {
    engine.store(rounded<Element>(tCrC), which, product.result, product.result.index(at));
  } else {
    store_floats(sum, product.result, at);
  }
}

// A tile of the result has 128 queries, and sums over keys; or has 128 keys, and sums over the
// queries of the group's heads. kWidth of those make a tile of scores.
template <class Element, Tiling kTiling, bool kByKey, int kWidth, class Engine>
CUTE_DEVICE void product_phase(const Params& params, Engine& engine) {
  constexpr int kRows = kTiling.queries;
  const Problem& problem = params.problem;
  const Chunk& chunk = params.chunk;
  const float units[2] = {product_unit<kTiling, Engine>(params, 0),
                          kByKey ? product_unit<kTiling, Engine>(params, 2) : 1};
  for_each_work(engine, params.schedule, [&](Work work) {
    const int column_tile = params.column_tiles.divmod(work.tile);
    const int which = column_tile >= params.products[0].column_tiles;
    const int column = (column_tile - which * params.products[0].column_tiles) * kTiling.columns;
    const int row = (kByKey ? chunk.keys : chunk.queries).begin + work.tile * kRows;
    const int own_head = (kByKey ? chunk.kv_heads(problem) : chunk.heads).begin + work.head;
    const Range heads = tile_range(own_head, kByKey ? int{problem.group} : 1);
    const int end = (kByKey ? chunk.queries : chunk.keys).end;

    if (Engine::kComputes && params.row_factors) prefetch_row_factors(params, own_head, row);
    auto tCrC = engine.template zeros<kTiling.columns>();
    CUTE_NO_UNROLL
    for (int head = max(heads.begin, chunk.heads.begin); head < min(heads.end, chunk.heads.end);
         ++head) {
      const TileWalk walk =
          params.walk<kByKey>(head_in_batch(problem, head), tile_of(row, kRows), kRows, kWidth);
      CUTE_NO_UNROLL
      for (Visit visit = walk.first(); walk.has(visit); visit = walk.before(visit.tile)) {
        // Neighbouring tiles make one longer product.
        const int stop = min((visit.tile + 1) * kWidth, end);
        visit.tile = walk.start_of_run(visit.tile);
        const int start = visit.tile * kWidth;
        engine.template multiply<kByKey, true>(
            tCrC, 2 * which, kByKey ? Position{head, start, row} : Position{head, row, start},
            {kByKey ? head : problem.kv_head(head), start, column}, stop - start,
            which ? units[1] : units[0]);
      }
    }
    if constexpr (Engine::kComputes) {
      engine.flush();
      finish_product<Element, kTiling>(params, engine, tCrC, which, {own_head, row, column});
    }
  });
  engine.drain();
}

}  // namespace cute_attn::unfused
