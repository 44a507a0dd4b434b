// From a tile's products q . k and dO . v to its probabilities and the gradient of its scores.
#pragma once

#include "attention/dropout.cuh"
#include "attention/probabilities.cuh"
#include "attention/score.cuh"

namespace cute_attn {

// The softmax's gradient is probability * (its gradient - delta); this is the second factor.
CUTE_DEVICE float centered(float grad_weight, float dropout_gain, float delta) {
  return grad_weight * dropout_gain - delta;
}

// Where one key has all of a query's weight, its score's gradient is dP - delta = 0. Under dropout
// the two do not cancel, because delta comes from an output that was rounded after its gain. So
// where a probability is within a fraction of a rounding of 1, this sets the gradient to 0, unless
// the LSE's gradient is a part of it. In fp32 a recomputed probability is too rough for that test.
template <class Element, class Tile>
CUTE_DEVICE void zero_saturated(const Problem& problem, const Tile& p, const Tile& grads) {
  if constexpr (kIsCoarse<Element>) {
    constexpr float kSaturated = 1 - ElementTraits<Element>::kNegligible;
    float peak = 0;
    CUTE_UNROLL
    for (int r = 0; r < Tile::kRows; ++r) peak = fmaxf(peak, positive_row_max(p, r));
    if (problem.has_grad_lse || !any_lane(peak >= kSaturated)) return;
    p.for_each([&](int r, int c) {
      if (p(r, c) >= kSaturated) grads(r, c) = 0;
    });
  }
}

// Turns `products` into the weights that multiplied V, without dropout's gain, and `grads` into the
// gradient of scale * q . k. If `through_transforms` is false, `grads` becomes the gradient of an
// additive mask. It is not touched before await_grads(), so its product may still be running.
// In a general variant, that holds for `products` too. A plain one has dropout only if kDrops.
template <bool kDrops = false, class Element, bool kGeneral, bool kRowsAreKeys, PlainMask kMask,
          PlainTransform kTransform, class Tile, class Stats, class Await,
          class MaskTile = NoMaskTile>
CUTE_DEVICE void differentiate(
    const Problem& problem,
    const ScoreRule<Element, kGeneral, kRowsAreKeys, kMask, kTransform>& rule,
    const TileCoord& coord, const Stats& stats, const Tile& products, const Tile& grads,
    Await await_grads, MaskTile add_mask_tile = {}, bool through_transforms = true) {
  const auto p = rule.by_query(products), ds = rule.by_query(grads);
  auto center = [&](int r, int c, float gain) {
    ds(r, c) = centered(ds(r, c), gain, stats.delta[ds.row(r)]);
  };
  auto center_all = [&] { ds.for_each([&](int r, int c) { center(r, c, 1); }); };
  auto multiply = [&] { ds.for_each([&](int r, int c) { ds(r, c) *= p(r, c); }); };
  // Centring first lets a transform's derivative go into it, which saves keeping a third tile.
  auto finish_centered = [&] {
    const float scale =
        rule.apply(products, coord, add_mask_tile, [&](int r, int c, float derivative, float) {
          if (through_transforms) ds(r, c) *= derivative;
          if constexpr (!kGeneral) ds(r, c) = not_sunk(ds(r, c));
        });
    recompute_probabilities<Element>(p, stats, scale);
    multiply();
  };
  // A weight is used as it is drawn, which saves packing the draws into bits.
  auto finish_dropped = [&] {
    draw_dropout(p, problem.dropout, coord, [&](int r, int c, bool kept) {
      center(r, c, kept ? problem.dropout.gain : 0);
      ds(r, c) *= p(r, c);
      if (!kept) p(r, c) = 0;
    });
    zero_saturated<Element>(problem, p, ds);
  };

  if constexpr (!std::remove_cvref_t<decltype(rule)>::kChains) {
    recompute_probabilities<Element>(p, stats, rule.apply(products, coord, add_mask_tile));
    await_grads();
    if constexpr (kDrops) return finish_dropped();
    center_all(), multiply();
  } else if constexpr (!kGeneral) {
    await_grads();
    center_all(), finish_centered();
  } else {
    // With no branch between them, the exponentials hide the rest. Only the 16-bit kernels that
    // walk the queries gain enough for further copies of the code.
    const bool is_bare = kIsCoarse<Element> && kRowsAreKeys && rule.has_band_alone(coord);
    const DroppedWeights dropped(p, is_bare ? Dropout{} : problem.dropout, coord);
    await_grads();
    if (is_bare) {
      rule.apply_band(products, coord);
      if (!problem.dropout.seed) {
        recompute_probabilities<Element>(p, stats, problem.scale);
        return center_all(), multiply();
      }
      recompute_probabilities<Element>(p, stats, problem.scale);
      return finish_dropped();
    }

    if (problem.dropout.seed) {
      ds.for_each([&](int r, int c) { center(r, c, dropped(r, c) ? 0 : problem.dropout.gain); });
    } else {
      center_all();
    }
    finish_centered();
    if (problem.dropout.seed) {
      zero_saturated<Element>(problem, p, ds);
      p.for_each([&](int r, int c) {
        if (dropped(r, c)) p(r, c) = 0;
      });
    }
  }
}

// The functions below do the same in two halves, for a kernel in which different threads hold the
// two products.

// Turns `products` into the weights, and fills `factors` with each probability times its score's
// derivative. Where no transform has one, the two are equal.
template <class Element, bool kGeneral, bool kRowsAreKeys, PlainMask kMask,
          PlainTransform kTransform, class Tile, int kQueries>
CUTE_DEVICE void weights_and_factors(
    const Problem& problem,
    const ScoreRule<Element, kGeneral, kRowsAreKeys, kMask, kTransform>& rule,
    const TileCoord& coord, const QueryStats<kQueries>& stats, const Tile& products,
    const Tile& factor_tile) {
  const auto p = rule.by_query(products), factors = rule.by_query(factor_tile);
  factors.for_each([&](int r, int c) { factors(r, c) = 1; });
  const float scale =
      rule.apply(products, coord, NoMaskTile{},
                 [&](int r, int c, float derivative, float) { factors(r, c) *= derivative; });
  recompute_probabilities<Element>(p, stats, scale);
  factors.for_each([&](int r, int c) { factors(r, c) *= p(r, c); });
  if (kGeneral && problem.dropout.seed) {
    zero_saturated<Element>(problem, p, factors);
    drop_weights(p, problem.dropout, coord);
  }
}

// Takes dO . v back through dropout. A weight of 0 was dropped, or is too small to matter.
template <class Weights, class Tile>
CUTE_DEVICE void drop_gradients(const Dropout& dropout, const Weights& weights, const Tile& grads) {
  grads.for_each(
      [&](int r, int c) { grads(r, c) *= float(weights(r, c)) != 0 ? dropout.gain : 0; });
}

// Turns the gradient of the probabilities into that of scale * q . k.
template <class Factors, class Tile, int kQueries>
CUTE_DEVICE void apply_factors(const QueryStats<kQueries>& stats, const Factors& factors,
                               const Tile& grads) {
  grads.for_each([&](int r, int c) {
    grads(r, c) = float(factors(r, c)) * centered(grads(r, c), 1, stats.delta[grads.row(r)]);
  });
}

}  // namespace cute_attn
