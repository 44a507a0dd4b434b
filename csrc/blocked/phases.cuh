// The phases of blocked attention, written once over a family's Engine:
//
//   kComputes                 false for a role that only loads
//   zeros<N>(), matrix(sum)   a 128 x N accumulator; each warp holds 16 whole rows
//   multiply<kA, kB>(sum, input, a, b, depth)
//                             sum += inputs[input] inputs[input + 1] from positions a and b on; a
//                             flag says that the operand's rows run along the depth
//   store(fragment, which, source, position, part)
#pragma once

#include "attention/gradient.cuh"
#include "blocked/parts.cuh"

namespace cute_attn::blocked {

// Calls visit(work) for this block's share of the schedule. Going back and forth over the blocks
// evens out work that comes longest first.
template <class Engine, class Visitor>
CUTE_DEVICE void for_each_work(const Schedule& schedule, Visitor visit) {
  CUTE_NO_UNROLL
  for (int first = 0, wave = 0; first < schedule.size(); first += gridDim.x, ++wave) {
    const int index = first + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index < schedule.size()) visit(schedule[index]);
    if constexpr (Engine::kComputes) __syncwarp();  // Or the compiler takes the loop for divergent.
  }
}

template <class Element, Config kConfig, bool kBackward, class Engine>
CUTE_DEVICE void score_phase(const Params& params, Engine& engine) {
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  using Value = ValueOf<Element, kConfig.parts>;
  using Rule = ScoreRule<Value, true, false>;
  const Problem& problem = params.problem;
  const Chunk& chunk = params.chunk;
  for_each_work<Engine>(params.schedule, [&](Work work) {
    const int head = chunk.heads.begin + work.head, kv_head = problem.kv_head(head);
    const int key_index = params.column_tiles.take(work.tile);
    const int query = chunk.queries.begin + work.tile * kQueries,
              key = chunk.keys.begin + key_index * kKeys;
    const TileWalk walk = params.walk<false>(head, tile_of(query, kQueries), kQueries, kKeys);
    const Visit visit = walk.at(tile_of(key, kKeys));
    if (visit.tile < 0) return;

    auto tSrP = engine.template zeros<kKeys>(), tSrdS = engine.template zeros<kKeys>();
    engine.template multiply<false, false>(tSrP, 0, {head, query, 0}, {kv_head, key, 0},
                                           problem.dim);
    if constexpr (kBackward) {
      engine.template multiply<false, false>(tSrdS, 2, {head, query, 0}, {kv_head, key, 0},
                                             problem.dim_v);
    }
    if constexpr (Engine::kComputes) {
      const Site site{problem.heads.quotient(head), problem.heads.remainder(head), query, key,
                      visit.kind};
      const Rule rule(problem, problem.sequence(site.batch).band, {query, query + kQueries}, kKeys);
      const Matrix scores = engine.matrix(tSrP);
      auto store = [&](auto& values, int which) {
        for_each_part<Element, kConfig.parts>(values, [&](int part, const auto& fragment) {
          engine.store(fragment, which, params.scores[which], {head, query, key}, part);
        });
      };
      if constexpr (kBackward) {
        const auto& stats = *reinterpret_cast<const QueryStats<kQueries>*>(
            params.workspace.tile_stats(head, tile_of(query, kQueries)));
        differentiate(
            problem, rule, site, stats, scores, engine.matrix(tSrdS), [] {}, NothingStaged{},
            params.through_softcap);
        store(tSrdS, 1);
      } else {
        rule.apply(scores, site);
        weigh_tile<Value>(scores, rule.softmax_scale(problem),
                          [&](int r, float shift, float offset, float sum) {
                            if (query + scores.row(r) >= chunk.queries.end) return;
                            params.tile_sums[key_index * params.rows() +
                                             params.row_index(head, query + scores.row(r))] = {
                                shift, offset, sum};
                          });
        drop_weights(scores, problem.dropout, site);
      }
      store(tSrP, 0);
    }
  });
}

// Calls visit(r, c, pair) for each pair of neighbours that exists in an fp32 tensor.
template <class Sum, class Visitor>
CUTE_DEVICE void for_each_float_pair(const Sum& sum, const Source& source, Position at,
                                     Visitor visit) {
  const Source::Index index = source.index(at);
  CUTE_UNROLL
  for (int r = 0; r < Sum::kRows; ++r) {
    float* row = source.address<float>({at.head, at.row + sum.row(r), at.column + sum.column(0)});
    const int columns =
        index.row + sum.row(r) < source.rows ? source.columns - index.column - sum.column(0) : 0;
    CUTE_UNROLL
    for (int c = 0; c < Sum::kColumns; c += 2) {
      if (sum.column_offset(c) < columns)
        visit(r, c, *reinterpret_cast<float2*>(row + sum.column_offset(c)));
    }
  }
}

template <class Element, Config kConfig, class Engine, class Accumulator>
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
  auto write = [&](int r, int c, float2& pair) { pair = {sum(r, c), sum(r, c + 1)}; };

  if (!params.is_first) {
    for_each_float_pair(sum, product.partial, at, [&](int r, int c, float2 pair) {
      sum(r, c) += pair.x * carried[r], sum(r, c + 1) += pair.y * carried[r];
    });
  }
  if (!params.is_last) return for_each_float_pair(sum, product.partial, at, write);
  sum.scale_rows(gain);
  if constexpr (kConfig.parts == 1) {
    engine.store(rounded<Element>(tCrC), which, product.result, at, 0);
  } else {
    for_each_float_pair(sum, product.result, at, write);
  }
}

// A tile of the result has 128 queries, and sums over keys; or has 128 keys, and sums over the
// queries of the group's heads. kWidth of those make a tile of scores.
template <class Element, Config kConfig, bool kByKey, int kWidth, class Engine>
CUTE_DEVICE void product_phase(const Params& params, Engine& engine) {
  constexpr int kRows = kConfig.queries;
  const Problem& problem = params.problem;
  const Chunk& chunk = params.chunk;
  for_each_work<Engine>(params.schedule, [&](Work work) {
    const int column_tile = params.column_tiles.take(work.tile);
    const int which = column_tile >= params.products[0].column_tiles;
    const int column = (column_tile - which * params.products[0].column_tiles) * kConfig.columns;
    const int row = (kByKey ? chunk.keys : chunk.queries).begin + work.tile * kRows;
    const int own_head = (kByKey ? chunk.kv_heads(problem) : chunk.heads).begin + work.head;
    const Range heads = tile_range(own_head, kByKey ? int{problem.group} : 1);
    const int end = (kByKey ? chunk.queries : chunk.keys).end;

    auto tCrC = engine.template zeros<kConfig.columns>();
    CUTE_NO_UNROLL
    for (int head = greater(heads.begin, chunk.heads.begin);
         head < lesser(heads.end, chunk.heads.end); ++head) {
      const TileWalk walk = params.walk<kByKey>(head, tile_of(row, kRows), kRows, kWidth);
      CUTE_NO_UNROLL
      for (Visit visit = walk.first(); walk.has(visit); visit = walk.before(visit.tile)) {
        // Neighbouring tiles make one longer product.
        const int stop = lesser((visit.tile + 1) * kWidth, end);
        visit.tile = walk.start_of_run(visit.tile);
        const int start = visit.tile * kWidth;
        engine.template multiply<kByKey, true>(
            tCrC, 2 * which, kByKey ? Position{head, start, row} : Position{head, row, start},
            {kByKey ? head : problem.kv_head(head), start, column}, stop - start);
      }
    }
    if constexpr (Engine::kComputes) {
      finish_product<Element, kConfig>(params, engine, tCrC, which, {own_head, row, column});
    }
  });
}

template <class Element, Config kConfig, bool kBackward, class Engine>
CUTE_DEVICE void run_phase(const Params& params, Engine engine) {
  if (params.phase == Phase::scores) {
    score_phase<Element, kConfig, kBackward>(params, engine);
  } else if (params.phase == Phase::by_query) {
    product_phase<Element, kConfig, false, kConfig.keys>(params, engine);
  } else if constexpr (kBackward) {
    static_assert(kConfig.keys == kConfig.queries, "a tile of dK is as high as one of dQ");
    product_phase<Element, kConfig, true, kConfig.queries>(params, engine);
  }
  engine.drain();
}

}  // namespace cute_attn::blocked
