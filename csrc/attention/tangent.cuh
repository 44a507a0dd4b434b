// The tangents of the forward and of the backward, a tile of scores at a time.
//
// With t for a tangent, M for dropout's gains, and T for the scores' tangent:
//
//   tL = rowsum(P T)        tP  = P (T - tL)                       tO  = (M tP) V + (M P) tV
//   dP = M (dO V^T)         tdP = M (dO tV^T)                      tdV = (M tP)^T dO
//   D  = rowsum(P dP) - dL  tD  = rowsum(tP dP + P tdP)            tdQ = scale (tdS K + dS tK)
//   dS = P (dP - D)         tdS = tP (dP - D) + P (tdP - tD)       tdK = scale (tdS^T Q + dS^T tQ)
//
// dO and dL are held still, so the second order is a product with a Hessian. That is symmetric, and
// therefore also gives the double backward, and the backward through a tangent.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"

namespace cute_attn {

// The fragments of one step. The first order uses only the first two.
template <class Fragment>
struct TangentTiles {
  Fragment scores;          // Q K^T, then P.
  Fragment tangent_scores;  // tQ K^T + Q tK^T, then T, then tP.
  Fragment grads;           // dO V^T, then dS.
  Fragment tangent_grads;   // dO tV^T, then tdS.

  template <class View>
  CUTE_DEVICE auto viewed(View view) {
    return TangentTiles<decltype(view(scores))>{view(scores), view(tangent_scores), view(grads),
                                                view(tangent_grads)};
  }
};

// Its functions take (query, key) matrices. Unless kGeneral, they apply no option, nor the band.
template <class Element, bool kRowsAreKeys, bool kGeneral = true>
class TangentRule {
  using Rule = ScoreRule<Element, true, kRowsAreKeys>;

 public:
  CUTE_DEVICE TangentRule(const Problem& problem, const Mask& tangent_mask, const Band& band,
                          const Rule& rule)
      : problem_(problem), tangent_mask_(tangent_mask), band_(band), rule_(rule) {}
  // The last three arguments are those of a ScoreRule.
  CUTE_DEVICE TangentRule(const Problem& problem, const Mask& tangent_mask, const Band& band,
                          Range rows, int tile_width)
      : TangentRule(problem, tangent_mask, band, Rule(problem, band, rows, tile_width)) {}

  // Calls use(a rule that will do for this tile). One branch spares most tiles those of all the
  // options, between which loads and exponentials could hide nothing.
  template <class Tiles, class Use>
  CUTE_DEVICE void with_options(const TileCoord& coord, const Tiles& tiles, Use use) const {
    if (!(rule_.has_band_alone(coord) & !drops() & !tangent_mask_.is_additive())) return use(*this);
    rule_.apply_band(by_query(tiles.scores), coord);
    use(TangentRule<Element, kRowsAreKeys, false>(problem_, tangent_mask_, band_, rule_));
  }

  CUTE_DEVICE bool drops() const { return kGeneral && problem_.dropout.seed; }

  template <class Tiles>
  CUTE_DEVICE auto draw(const TileCoord& coord, const Tiles& tiles) const {
    return DroppedWeights(tiles.scores, kGeneral ? problem_.dropout : Dropout{}, coord);
  }

  template <class Matrix>
  CUTE_DEVICE static auto by_query(const Matrix& matrix) {
    return Rule::by_query(matrix);
  }

  // Turns the products into P and T. stats(r) returns a row's TangentStats. A transform calls
  // chain(r, c, its derivative, the tangent of that derivative's logarithm).
  template <class Tiles, class Stats, class Chain = IgnoreDerivative>
  CUTE_DEVICE void weigh(const TileCoord& coord, const Tiles& tiles, Stats stats,
                         Chain chain = {}) const {
    const auto &p = tiles.scores, &t = tiles.tangent_scores;
    // Beside running products a load takes long, so these come well before their use.
    array<float, decltype(tiles.scores)::kRows> offsets;
    bool far = false;
    CUTE_UNROLL
    for (int r = 0; r < p.kRows; ++r) offsets[r] = stats(r).log2_sum, far |= stats(r).shift != 0;
    // Fused with a later subtraction, this would not cancel with the row's sum.
    t.for_each([&](int r, int c) { t(r, c) = __fmul_rn(t(r, c), problem_.scale); });
    const float scale = !kGeneral
                            ? problem_.scale
                            : rule_.apply(by_query(p), coord, NoMaskTile{},
                                          [&](int r, int c, float derivative, float curvature) {
                                            chain(r, c, derivative, curvature * t(r, c));
                                            t(r, c) = __fmul_rn(t(r, c), derivative);
                                          });
    if (kGeneral && tangent_mask_.is_additive()) {
      auto rarely = t;
      rarely.first_row = not_hoisted(t.first_row);
      rarely.first_column = not_hoisted(t.first_column);
      add_mask<Element>(rarely, 1, tangent_mask_, coord, band_);
    }
    exponentiate<Element>(
        p, scale, any_lane(far), [&](int r) { return stats(r).shift; },
        [&](int r) { return offsets[r]; });
  }

  // Turns dO V^T and dO tV^T into dP and tdP, and returns the draw.
  template <class Tiles>
  CUTE_DEVICE auto drop_gradients(const TileCoord& coord, const Tiles& tiles) const {
    const auto dropped = draw(coord, tiles);
    if (drops()) {
      tiles.grads.for_each([&](int r, int c) {
        const float gain = dropped(r, c) ? 0 : problem_.dropout.gain;
        tiles.grads(r, c) = __fmul_rn(tiles.grads(r, c), gain);
        tiles.tangent_grads(r, c) = __fmul_rn(tiles.tangent_grads(r, c), gain);
      });
    }
    return dropped;
  }

  // Zeroes P and tP where they were dropped. The gain of the others is applied to the results.
  template <class Tiles, class Dropped>
  CUTE_DEVICE void drop_weights(const Tiles& tiles, const Dropped& dropped) const {
    if (!drops()) return;
    tiles.scores.for_each([&](int r, int c) {
      if (dropped(r, c)) tiles.scores(r, c) = tiles.tangent_scores(r, c) = 0;
    });
  }

  // Turns all four products into the weights of the second order. dS and tdS are those of
  // scale * q . k, or unless kThroughTransforms those of an additive mask.
  template <bool kThroughTransforms = true, class Tiles, class Stats>
  CUTE_DEVICE void differentiate(const TileCoord& coord, const Tiles& tiles, Stats stats) const {
    const auto &p = tiles.scores, &tp = tiles.tangent_scores;
    const auto &ds = tiles.grads, &tds = tiles.tangent_grads;
    const auto dropped = drop_gradients(coord, tiles);
    // Centring first lets a transform's derivatives go in here, which saves keeping them.
    ds.for_each(
        [&](int r, int c) { ds(r, c) -= stats(r).delta, tds(r, c) -= stats(r).tangent_delta; });
    array<float, decltype(tiles.scores)::kRows> tangent_lses;
    CUTE_UNROLL
    for (int r = 0; r < p.kRows; ++r) tangent_lses[r] = stats(r).tangent_lse;
    weigh(coord, tiles, stats, [&](int r, int c, float derivative, float log_tangent) {
      if constexpr (kThroughTransforms) {
        ds(r, c) *= derivative;
        tds(r, c) = fmaf(tds(r, c), derivative, ds(r, c) * log_tangent);
      }
    });
    ds.for_each([&](int r, int c) {
      tp(r, c) = p(r, c) * (tp(r, c) - tangent_lses[r]);
      tds(r, c) = fmaf(tp(r, c), ds(r, c), p(r, c) * tds(r, c));
      ds(r, c) *= p(r, c);
    });
    drop_weights(tiles, dropped);
  }

 private:
  const Problem& problem_;
  const Mask& tangent_mask_;
  Band band_;
  Rule rule_;
};

// The sums over one query's keys from which its TangentStats come.
//
// D and tD could be had from dO . O and dO . tO. But where one key has most of the weight they must
// cancel with dP and tdP, and the roundings of O and tO would be all that is left.
template <class Element>
class TangentSums {
 public:
  using Sum = typename ElementTraits<Element>::Sum;
  static constexpr int kCount = 4;

  CUTE_DEVICE void add(Sum p, Sum t) { sums_[0] += p, sums_[1] += p * t; }
  CUTE_DEVICE void add(Sum p, Sum t, Sum dp, Sum tdp) {
    add(p, t), sums_[2] += p * dp, sums_[3] += p * (t * dp + tdp);
  }

  CUTE_DEVICE Sum& operator[](int i) { return sums_[i]; }

  // The probabilities came from `rough`. Their sum shows how far the forward's scores were from
  // these, which would otherwise be the largest error in fp32.
  CUTE_DEVICE TangentStats finish(const TangentStats& rough, float grad_lse) const {
    if (sums_[0] == 0) return {.log2_sum = kInfinity};
    const Sum tangent_lse = sums_[1] / sums_[0], dot = sums_[2] / sums_[0];
    return {.log2_sum = float(rough.log2_sum + log2(sums_[0])),
            .tangent_lse = float(tangent_lse),
            .delta = float(dot - grad_lse),
            .tangent_delta = float(sums_[3] / sums_[0] - tangent_lse * dot),
            .shift = rough.shift};
  }

 private:
  Sum sums_[kCount] = {};
};

}  // namespace cute_attn
