// The phase that writes a chunk's weights, and in a backward its dS, to scratch.
#pragma once

#include "attention/gradient.cuh"
#include "attention/tile_softmax.cuh"
#include "tile/widen.cuh"
#include "unfused/engine.cuh"
#include "unfused/summed_delta.cuh"

namespace cute_attn::unfused {

template <class Element, Tiling kTiling, class Engine, class Values>
CUTE_DEVICE void store_scores(const Params& params, Engine& engine, Values& values, int which,
                              Position at) {
  const Source& target = params.scores[which];
  if constexpr (Engine::kStoresFloats) {
    store_floats(engine.matrix(values), target, at);
  } else {
    for_each_part<Element, kTiling.parts>(values, [&](int part, const auto& fragment) {
      engine.store(fragment, which, target, target.scratch_index(at, part));
    });
  }
}

// A lane of each quad takes one of its two rows.
template <class Scores>
CUTE_DEVICE void store_tile_sums(const Params& params, const TileWeights<2>& weights,
                                 const Scores& scores, Position at) {
  const int r = lane_index() % kQuad, query = at.row + scores.row(r % 2);
  const int tile = tile_of(at.column - params.chunk.keys.begin, 4 * Scores::kColumns);
  if (r >= 2 || query >= params.chunk.queries.end) return;
  params.tile_sums[tile * params.rows() + params.row_index(at.head, query)] =
      r == 0 ? sum_of_row(weights, 0) : sum_of_row(weights, 1);
}

// P waits for dP as it is stored. That suits only a plain variant, whose dS needs nothing else.
template <class Element, int kKeys, class Engine, class Rule, class Stats>
CUTE_DEVICE void differentiate_in_turn(const Params& params, Engine& engine, const Rule& rule,
                                       const TileCoord& coord, const Stats& stats,
                                       int64_t query_tile, Position at) {
  static_assert(!Rule::kChains, "a transform's derivative would have to wait too");
  const Problem& problem = params.problem;
  auto product = [&](int input, int depth) {
    auto sum = engine.template zeros<kKeys>();
    engine.template multiply<false, false>(sum, input, {at.head, at.row, 0},
                                           {problem.kv_head(at.head), at.column, 0}, depth, 1);
    engine.flush();
    return sum;
  };
  auto tSrS = product(0, problem.dim);
  if constexpr (Engine::kComputes) {
    auto store = [&](const auto& fragment, int which) {
      engine.store(fragment, which, params.scores[which],
                   params.scores[which].scratch_index(at, 0));
    };
    const Matrix scores = engine.matrix(tSrS);
    recompute_probabilities<Element>(scores, stats, rule.apply(scores, coord));
    const auto tSrP = rounded<Element>(tSrS);
    store(tSrP, 0);
    auto tSrdS = product(2, problem.dim_v);
    float* grads = tSrdS.data();
    const int rows[2] = {not_hoisted(scores.row(0)), not_hoisted(scores.row(1))};
    float delta[2] = {stats.delta[rows[0]], stats.delta[rows[1]]};
    if (params.sums_delta) {
      DeltaTerm terms[2] = {};
      for_each_widened(tSrP, [&](int r, int i, float p) { terms[r].add(p, grads[i]); });
      sum_delta(params, terms, query_tile, rows, tile_of(at.column, kKeys), delta);
    }
    for_each_widened(
        tSrP, [&](int r, int i, float p) { grads[i] = p * centered(grads[i], 1, delta[r]); });
    store(rounded<Element>(tSrdS), 1);
    __syncwarp();
  } else {
    product(2, problem.dim_v);
  }
}

template <class Element, Tiling kTiling, bool kBackward, bool kGeneral, class Engine>
CUTE_DEVICE void score_phase(const Params& params, Engine& engine) {
  constexpr int kQueries = kTiling.queries, kKeys = kTiling.keys;
  // The user's tensors have this type.
  using Value = conditional_t<kTiling.parts == 1, Element, float>;
  using Rule = ScoreRule<Value, kGeneral, false>;
  const Problem& problem = params.problem;
  const Chunk& chunk = params.chunk;
  const float score_unit = product_unit<kTiling, Engine>(params, 0),
              grad_unit = kBackward ? product_unit<kTiling, Engine>(params, 2) : 1;
  constexpr bool kRescales = kTiling.parts > 1 && kBackward && !Engine::kStoresFloats;
  const float gains[2] = {kRescales ? 1 / unit_of(Role::probabilities, params) : 1,
                          kRescales ? 1 / unit_of(Role::grad_scores, params) : 1};

  for_each_work(engine, params.schedule, [&](Work work) {
    const int head = chunk.heads.begin + work.head, kv_head = problem.kv_head(head);
    // Neighbouring blocks write neighbouring tiles, which keeps DRAM pages open.
    const int first_tile = params.column_tiles.divmod(work.tile);
    const int query = chunk.queries.begin + work.tile * kQueries;
    const HeadInBatch own = head_in_batch(problem, head);
    const TileWalk walk = params.walk<false>(own, tile_of(query, kQueries), kQueries, kKeys);
    const Rule rule(problem, own.sequence.band, {query, query + kQueries}, kKeys);
    const Workspace& workspace = params.workspace;
    const auto query_tile = workspace.first_tile(own.sequence, own.head) + tile_of(query, kQueries);
    const auto* stats =
        reinterpret_cast<const QueryStats<kQueries>*>(workspace.tile_stats(query_tile));

    if (walk.tiles().begin + first_tile >= walk.tiles().end) return;
    engine.hold_queries({head, query, 0}, problem.dim);
    CUTE_NO_UNROLL
    for (int tile = walk.tiles().begin + first_tile; tile < walk.tiles().end;
         tile += params.column_tiles) {
      const Visit visit = walk.at(tile);
      if (visit.tile < 0) continue;
      const int key = visit.tile * kKeys;
      if constexpr (kBackward && Engine::kComputes) {
        prefetch_to_l1(reinterpret_cast<const char*>(stats) + lane_index() * sizeof(*stats) / 32);
      }
      const TileCoord coord{own.sequence.batch, own.head, query, key, visit.kind};
      if constexpr (kBackward && kTiling.differentiates_in_turn()) {
        differentiate_in_turn<Element, kKeys>(params, engine, rule, coord, *stats, query_tile,
                                              {head, query, key});
        continue;
      }
      auto tSrP = engine.template zeros<kKeys>(), tSrdS = engine.template zeros<kKeys>();
      engine.in_ping_pong(round_up(problem.dim, 64) + (kBackward ? problem.dim_v : 0), [&] {
        const Position of_queries{head, query, 0}, of_keys{kv_head, key, 0};
        engine.template multiply<false, false>(tSrP, 0, of_queries, of_keys, problem.dim,
                                               score_unit);
        if constexpr (kBackward) {
          // Where one key has most of the weight, dS is what dP and delta fail to cancel.
          constexpr int kTermDepth = 32;
          engine.template multiply<false, false, kTermDepth>(tSrdS, 2, of_queries, of_keys,
                                                             problem.dim_v, grad_unit);
        }
      });
      if constexpr (Engine::kComputes) {
        engine.flush();
        const Matrix scores = engine.matrix(tSrP);
        auto store = [&](auto& values, int which) {
          if constexpr (kRescales) engine.matrix(values).scale(gains[which]);
          store_scores<Element, kTiling>(params, engine, values, which, {head, query, key});
        };
        if constexpr (kBackward) {
          differentiate(
              problem, rule, coord, *stats, scores, engine.matrix(tSrdS), [] {}, NoMaskTile{},
              params.through_transforms);
          store(tSrdS, 1);
          store(tSrP, 0);
        } else {
          const auto weights = weigh_tile<Value>(scores, rule.apply(scores, coord));
          if constexpr (kGeneral) drop_weights(scores, problem.dropout, coord);
          store(tSrP, 0);
          // This comes last, or the fence of a prompt store would wait for it.
          store_tile_sums(params, weights, scores, {head, query, key});
        }
        __syncwarp();
      }
    }
  });
  engine.drain();
}

}  // namespace cute_attn::unfused
