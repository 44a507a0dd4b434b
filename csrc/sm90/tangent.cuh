// Tangents on wgmma; attention/tangent.cuh has the formulas. Blocks are persistent. A work tile
// owns 128 queries or keys, and walks the other side.
//
// A step has five to nine products for each exponential. So each consumer simply waits for its own,
// and the other's products hide its arithmetic.
#pragma once

#include "attention/gradient.cuh"
#include "schedule/tangent_rows.cuh"
#include "sm90/atoms.cuh"
#include "sm90/gemm.cuh"
#include "sm90/tangent_loads.cuh"

namespace cute_attn::sm90 {

template <class Element, TangentConfig kConfig>
class TangentConsumer {
  using Shared = TangentShared<Element, kConfig>;
  static constexpr bool kOwnsKeys = Shared::kOwnsKeys;
  using Rule = TangentRule<Element, kOwnsKeys>;
  using Rows = TangentRows<Element>;
  using Result = Accumulator<kConfig.dim>;
  using Tiles = TangentTiles<Accumulator<kConfig.columns>>;

  struct Step {
    const Rule& rule;
    TileCoord coord;
    unsigned stage;
  };

 public:
  CUTE_DEVICE TangentConsumer(const TangentParams& params, Shared& shared, unsigned warp)
      : params_(params), shared_(shared), warp_(warp), ping_pong_(warp / 4) {}

  // Every block has a work tile, and a branch around the first would make the walk divergent.
  CUTE_DEVICE void run() {
    work_ = shared_.queue.pop(item_);
    do {
      if constexpr (kConfig.pass == Pass::tangent_statistics) {
        run_for_statistics();
      } else if constexpr (kOwnsKeys) {
        run_by_keys();
      } else if constexpr (kConfig.second_order) {
        run_by_queries();
      } else {
        run_first_order();
      }
      __syncwarp();
      work_ = shared_.queue.pop(++item_);
    } while (!WorkQueue::is_end(work_));
  }

 private:
  // tL is known only at the end of the walk, so this takes tO = (P T) V + P tV - tL O. Where one
  // key has most of the weight, the last term cancels the first only if tL is the sum of the
  // rounded P T.
  CUTE_DEVICE void run_first_order() {
    Rows rows(params_, own_tile(), first_row());
    Result tOrTangent;
    set_zero(tOrTangent);
    float factors[Rows::kRows] = {};  // They become the tL of the last term.
    walk</*kKeepsFactors=*/false>([&](const Step& step, Tiles& tiles) {
      const auto views = by_query(tiles);
      const auto &p = views.scores, &t = views.tangent_scores;
      step.rule.with_options(step.coord, views, [&](const auto& rule) {
        rule.weigh(step.coord, views, rows.stats());
        rows.template add<false>(views);
        t.for_each([&](int r, int c) { t(r, c) *= p(r, c); });
        if (rule.drops()) zero_saturated<Element>(params_.problem, p, t);
        Tensor weights = rounded<Element>(tiles.tangent_scores);
        t.for_each([&](int r, int c) { factors[r] += float(matrix(weights, 0)(r, c)); });
        rule.drop_weights(views, rule.draw(step.coord, views));
      });

      const Tensor tp = rounded<Element>(tiles.tangent_scores),
                   kept = rounded<Element>(tiles.scores);
      shared_.value_ring.wait(step_);
      start_product_rule(tOrTangent, tp, kept, shared_.v[step.stage]);
      finish<0>(tOrTangent);
    });

    const auto tile = own_tile();
    const OwnRows own = rows_of(tile);
    auto tOrO = load(own, params_.out, params_.problem.dim_v);
    rows.finish(params_, tile, first_row(), /*stores=*/true, [](int, auto&) {});
    CUTE_UNROLL
    for (int r = 0; r < Rows::kRows; ++r)
      factors[r] = lanes_sum<kQuad>(factors[r]) + rows.sink_term(r);
    const Matrix tangent = matrix(tOrTangent, warp_);
    tangent.scale_and_add(params_.problem.dropout.gain, [&](int r, int c) {
      return -factors[r] * float(matrix(tOrO, warp_)(r, c));
    });
    store(tOrTangent, own, params_.tangents.out, params_.problem.dim_v);
  }

  CUTE_DEVICE void run_for_statistics() {
    Rows rows(params_, own_tile(), first_row());
    walk</*kKeepsFactors=*/false>([&](const Step& step, Tiles& tiles) {
      const auto views = by_query(tiles);
      step.rule.with_options(step.coord, views, [&](const auto& rule) {
        rule.drop_gradients(step.coord, views);
        rule.weigh(step.coord, views, rows.stats());
        rows.template add<true>(views);
      });
    });
    rows.finish(params_, own_tile(), first_row(), /*stores=*/true, [](int, auto&) {});
  }

  CUTE_DEVICE void run_by_queries() {
    const auto tile = own_tile();
    const int query = tile.first_query + first_row();
    // A warpgroup that lies past the last query has no statistics, and no results either.
    const bool has_stats = query < round_up(tile.sequence.band.rows, params_.kStatsTile);
    const TangentStats* own = params_.stats(tile.sequence, tile.head) + (has_stats ? query : 0);
    const TangentStats rows[] = {own[0], own[8]};
    walk_for_gradients([&](unsigned, int r) { return rows[r]; }, params_.grad_q,
                       params_.tangents.out);
  }

  CUTE_DEVICE void run_by_keys() {
    using Queries = decltype(by_query(std::declval<Tiles&>()).scores);
    auto stats = [&](unsigned stage, int r) {
      return shared_.stats[stage][lane_index() % kQuad * 2 + Queries::row_offset(r)];
    };
    walk_for_gradients(stats, params_.grad_k, params_.grad_v);
  }

  // Calls use(step, tiles) all along the walk. Unless kKeepsFactors, that does not read the walked
  // side's Q or K.
  template <bool kKeepsFactors, class Use>
  CUTE_DEVICE void walk(Use use) {
    const Range own = tile_range(warp_ / 4, kWarpgroupRows);
    const auto tile = own_tile();
    const int first = rows_of(tile).first;
    const Rule rule(params_.problem, params_.tangents.mask, tile.sequence.band,
                    {first + own.begin, first + own.end}, kConfig.columns);
    shared_.own_ring.wait(item_);
    CUTE_NO_UNROLL
    for (auto visit = tile.walk.first(); tile.walk.has(visit); ++step_) {
      const Step step{rule, tile.coord(visit), shared_.score_ring.stage(step_)};
      visit = tile.walk.after(visit);
      Tiles tiles;
      start_products(tiles, step.stage);
      finish<0>(tiles.scores, tiles.tangent_scores);
      if constexpr (kConfig.second_order) pin(tiles.grads), pin(tiles.tangent_grads);
      if constexpr (!kKeepsFactors) shared_.score_ring.release(step_);
      use(step, tiles);
      if constexpr (kKeepsFactors) shared_.score_ring.release(step_);
      kOwnsKeys ? shared_.value_ring.release_as_lanes(step_) : shared_.value_ring.release(step_);
    }
    shared_.own_ring.release(item_);
  }

  CUTE_DEVICE void start_products(Tiles& tiles, unsigned stage) {
    // Beside two results, registers have no room for the own side's descriptors.
    const unsigned own_row = uniform(not_hoisted(warp_ / 4)) * kWarpgroupRows;
    auto start = [&](auto adds, auto& sum, auto& of_queries, auto& of_keys) {
      if constexpr (kOwnsKeys) {
        start_multiply_add<adds>(sum, operand(of_keys.view(), own_row), operand(of_queries.view()));
      } else {
        start_multiply_add<adds>(sum, operand(of_queries.view(), own_row), operand(of_keys.view()));
      }
    };
    const unsigned query_stage = kOwnsKeys ? stage : 0, key_stage = kOwnsKeys ? 0 : stage;
    auto& q = shared_.q[query_stage];
    auto &k = shared_.k[key_stage], &v = shared_.v[key_stage];
    shared_.score_ring.wait(step_);
    if constexpr (kConfig.second_order) shared_.value_ring.wait(step_);
    ping_pong_.take();
    start(false_type{}, tiles.scores, q.primal, k.primal);
    start(false_type{}, tiles.tangent_scores, q.tangent, k.primal);
    start(true_type{}, tiles.tangent_scores, q.primal, k.tangent);
    if constexpr (kConfig.second_order) {
      start(false_type{}, tiles.grads, shared_.grad_out[query_stage], v.primal);
      start(false_type{}, tiles.tangent_grads, shared_.grad_out[query_stage], v.tangent);
    }
    ping_pong_.pass();
  }

  // Its results are tdQ and tO, or tdK and tdV. stats(stage, r) returns those of a row.
  template <class Stats>
  CUTE_DEVICE void walk_for_gradients(Stats stats, const Operand& of_scores,
                                      const Operand& of_values) {
    Result tSrResult, tVrResult;
    set_zero(tSrResult), set_zero(tVrResult);
    walk</*kKeepsFactors=*/true>([&](const Step& step, Tiles& tiles) {
      const auto views = by_query(tiles);
      step.rule.with_options(step.coord, views, [&](const auto& rule) {
        rule.differentiate(step.coord, views, [&](int r) { return stats(step.stage, r); });
      });
      const auto [p, tp, ds, tds] = tiles.viewed([](auto& x) { return rounded<Element>(x); });
      if constexpr (kOwnsKeys) {
        start_product_rule(tSrResult, tds, ds, shared_.q[step.stage]);
        start_multiply_add(tVrResult, tp, operand(shared_.grad_out[step.stage].transposed()));
      } else {
        start_product_rule(tSrResult, tds, ds, shared_.k[step.stage]);
        start_product_rule(tVrResult, tp, p, shared_.v[step.stage]);
      }
      finish<0>(tSrResult, tVrResult);
    });
    const Problem& problem = params_.problem;
    const auto tile = own_tile();
    matrix(tSrResult, warp_).scale(problem.scale);
    matrix(tVrResult, warp_).scale(problem.dropout.gain);
    if constexpr (kOwnsKeys) {
      if (tile.is_split(params_)) {
        float* rows = tile.grad_k_rows(params_, warp_ * kWarpRows);
        store_atoms(tSrResult, reinterpret_cast<Atom*>(rows));
        return store_atoms(tVrResult, reinterpret_cast<Atom*>(rows + tile.kGradVOffset));
      }
    }
    const OwnRows own = rows_of(tile);
    store(tSrResult, own, of_scores, problem.dim);
    store(tVrResult, own, of_values, problem.dim_v);
  }

  // Starts adding the tangent of weights * walked.
  template <class Weights, class Walked>
  CUTE_DEVICE static void start_product_rule(Result& sum, const Weights& tangent_weights,
                                             const Weights& weights, Walked& walked) {
    start_multiply_add(sum, tangent_weights, operand(walked.primal.transposed()));
    start_multiply_add(sum, weights, operand(walked.tangent.transposed()));
  }

  CUTE_DEVICE auto load(const OwnRows& own, const Operand& source, int columns) const {
    const Element* const rows[] = {row_in(source, own, 0), row_in(source, own, 1)};
    Fragment<Element, 1, kConfig.dim / 8> fragment;
    const Matrix values = matrix(fragment, warp_);
    values.for_each([&](int r, int c) {
      if (c % 2 != 0) return;
      const auto* pair = reinterpret_cast<const uint32_t*>(rows[r] + values.column(c));
      reinterpret_cast<uint32_t&>(values(r, c)) =
          rows[r] && values.column(c) < columns ? __ldg(pair) : 0;
    });
    return fragment;
  }

  CUTE_DEVICE void store(const Result& result, const OwnRows& own, const Operand& target,
                         int columns) const {
    Element* const rows[] = {row_in(target, own, 0), row_in(target, own, 1)};
    for_each_row_vector(rounded<Element>(result), [&](int r, int first, uint4 vector) {
      const int column = first + lane_index() % kQuad * kVector<Element>;
      if (rows[r] && column < columns) *reinterpret_cast<uint4*>(rows[r] + column) = vector;
    });
  }

  // Returns one of the thread's two rows in a tensor of the own side, or null past its end.
  CUTE_DEVICE Element* row_in(const Operand& tensor, const OwnRows& own, int r) const {
    const int row = own.first + first_row() + 8 * r;
    return row < own.span.length
               ? tensor.row<Element>(own.span.entry, own.head, own.span.first_row + row)
               : nullptr;
  }

  // Otherwise what only the epilogue needs would hold registers all through the walk.
  CUTE_DEVICE TangentTile<kConfig> own_tile() const {
    return {params_,
            {uniform(not_hoisted(work_.batch)), uniform(not_hoisted(work_.head)),
             uniform(not_hoisted(work_.tile))}};
  }

  CUTE_DEVICE int first_row() const { return warp_ * kWarpRows + lane_index() / kQuad; }

  CUTE_DEVICE auto by_query(Tiles& tiles) const {
    return tiles.viewed([&](auto& fragment) { return Rule::by_query(matrix(fragment, warp_)); });
  }

  const TangentParams& params_;
  Shared& shared_;
  const unsigned warp_;
  const PingPong<kConfig.kConsumers> ping_pong_;
  unsigned item_ = 0;  // It counts work tiles.
  unsigned step_ = 0;  // It counts the items of the walked side's rings.
  Work work_;
};

template <class Types, TangentConfig kConfig, bool kGeneral>
CUTE_DEVICE void tangent(const TmaTangentParams& params, char* shared_memory) {
  static_assert(kGeneral, "the products hide the branches of all options");
  using Element = Uniform<Types>;
  using Shared = TangentShared<Element, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  specialize<kConfig.kConsumers, /*kProducerRegisters=*/24>(
      [&] { shared.init(); },
      [&](unsigned warp) {
        if (warp == 0 && elect_one_sync()) produce<kConfig>(params, shared);
      },
      [&](unsigned warp) __attribute__((always_inline)) {
        TangentConsumer<Element, kConfig>(params, shared, warp).run();
      });
}

}  // namespace cute_attn::sm90
