// The phases of unfused attention, written once over a family's Engine. Beside EngineDefaults:
//
//   zeros<N>(), matrix(sum)   a 128 x N accumulator; each warp holds 16 whole rows
//   multiply<kA, kB>(sum, input, a, b, depth, unit)
//                             sum += inputs[input] inputs[input + 1] from positions a and b on; a
//                             flag says that the operand's rows run along the depth
//   store(fragment, which, source, index)
#pragma once

#include "attention/gradient.cuh"
#include "attention/tile_softmax.cuh"
#include "tile/widen.cuh"
#include "unfused/parts.cuh"
#include "unfused/summed_delta.cuh"

namespace cute_attn::unfused {

struct Worker {
  unsigned index, count;
};

struct EngineDefaults {
  static constexpr bool kComputes = true;  // It is false for a role that only loads.
  // If set, scores go to scratch as floats, without `store`.
  static constexpr bool kStoresFloats = false;

  // Returns this worker's place among those that divide the schedule.
  CUTE_DEVICE static Worker worker() { return {blockIdx.x, gridDim.x}; }

  // Calls `products`, which multiplies so much depth in all.
  template <class Products>
  CUTE_DEVICE static void in_ping_pong(int /*depth*/, Products products) {
    products();
  }

  // All products of scores until the next call have these queries.
  CUTE_DEVICE static void hold_queries(Position, int /*depth*/) {}

  // An engine may hold a work tile's results back until this is called, after the next one's
  // products.
  CUTE_DEVICE static void flush() {}

  // Sends all results, and waits for them.
  CUTE_DEVICE static void drain() {}
};

// Returns the unit of the product of inputs[input] and inputs[input + 1].
template <Tiling kTiling, class Engine>
CUTE_DEVICE float product_unit(const Params& params, int input) {
  if (kTiling.parts == 1 || Engine::kStoresFloats) return 1;
  return unit_of(params.inputs[input].role, params) *
         unit_of(params.inputs[input + 1].role, params);
}

// Calls visit(work) for this worker's tiles of the schedule. Going back and forth over the workers
// evens out work that comes longest first.
template <class Engine, class Visitor>
CUTE_DEVICE void for_each_work(const Engine& engine, const Schedule& schedule, Visitor visit) {
  const Worker worker = engine.worker();
  CUTE_NO_UNROLL
  for (int first = 0, wave = 0; first < schedule.size(); first += worker.count, ++wave) {
    const int index = first + (wave % 2 ? worker.count - 1 - worker.index : worker.index);
    if (index < schedule.size()) visit(schedule.at(index));
    if constexpr (Engine::kComputes) __syncwarp();  // Otherwise ptxas takes the loop for divergent.
  }
}

// Calls visit(r, c, pair) for each pair of neighbours that exists in an fp32 tensor.
template <class Sum, class Visitor>
CUTE_DEVICE void for_each_float_pair(const Sum& sum, const Source& source, Position at,
                                     Visitor visit) {
  const Source::Index index = source.index(at);
  CUTE_UNROLL
  for (int r = 0; r < Sum::kRows; ++r) {
    float* row = source.operand.row<float>(index.batch, index.head, index.row + sum.row(r)) +
                 index.column + sum.column(0);
    const int columns = index.row + sum.row(r) < source.row_limit()
                            ? source.columns - index.column - sum.column(0)
                            : 0;
    CUTE_UNROLL
    for (int c = 0; c < Sum::kColumns; c += 2) {
      if (sum.column_offset(c) < columns)
        visit(r, c, *reinterpret_cast<float2*>(row + sum.column_offset(c)));
    }
  }
}

template <class Sum>
CUTE_DEVICE void store_floats(const Sum& sum, const Source& target, Position at) {
  for_each_float_pair(sum, target, at,
                      [&](int r, int c, float2& pair) { pair = {sum(r, c), sum(r, c + 1)}; });
}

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

// The scores may have an engine of their own, with other stages.
template <class Element, Tiling kTiling, bool kBackward, bool kGeneral = true, class ScoreEngine,
          class Engine>
CUTE_DEVICE void run_phase(const Params& params, ScoreEngine score_engine, Engine engine) {
  if (params.phase == Phase::scores) {
    score_phase<Element, kTiling, kBackward, kGeneral>(params, score_engine);
  } else if (params.phase == Phase::by_query) {
    product_phase<Element, kTiling, false, kTiling.keys>(params, engine);
  } else if constexpr (kBackward) {
    static_assert(kTiling.keys == kTiling.queries || !kGeneral, "a skip list has one height");
    product_phase<Element, kTiling, true, kTiling.queries>(params, engine);
  }
}

}  // namespace cute_attn::unfused
