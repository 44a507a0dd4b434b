// How tiles of weights that each picked their own reference make up one row of the softmax.
#pragma once

#include "attention/softmax.cuh"

namespace cute_attn {

// A tile's weights are exp(score - shift) / 2^offset. Offsets are multiples of 16, so that the
// tiles of a row mostly agree on one while the largest weight stays within fp16.
struct TileReference {
  float shift, offset;
};

CUTE_DEVICE TileReference tile_reference(float peak) {
  constexpr float kStep = 16, kLargest = 15;
  if (is_far(peak)) return {peak == -kInfinity ? 0 : peak, 0};
  return {0, ceilf((peak * kLog2e - kLargest) / kStep) * kStep};
}

template <int kRows>
struct TileWeights {
  float shift[kRows], offset[kRows], sum[kRows], stored_sum[kRows];
};

// Replaces a tile of (query, key) scores by such weights, without regard to other tiles.
//
// In 16 bits, a row's weights are all scaled by less than one rounding, so that the largest needs
// none. A key that has all of the weight then gives exactly its value, which the backward needs for
// dP and delta to cancel. `stored_sum` is the sum of these weights, and `sum` that of the true
// ones.
template <class Element, class Scores>
CUTE_DEVICE auto weigh_tile(const Scores& scores, float scale) {
  TileWeights<Scores::kRows> found = {};
  auto& [shift, offset, sum, stored_sum] = found;
  float true_over_stored[Scores::kRows], stored_offset[Scores::kRows];
  bool far = false;
  CUTE_UNROLL
  for (int r = 0; r < Scores::kRows; ++r) {
    const float peak = __fmul_rn(lanes_max<kQuad>(row_max(scores, r)), scale);
    const TileReference reference = tile_reference(peak);
    shift[r] = reference.shift, stored_offset[r] = offset[r] = reference.offset;
    true_over_stored[r] = 1;
    if constexpr (kIsCoarse<Element>) {
      const float largest = is_far(peak) ? 1 : fast_exp2(peak * kLog2e - offset[r]);
      true_over_stored[r] = __fdividef(largest, float(Element(largest)));
      stored_offset[r] += __log2f(true_over_stored[r]);
    }
    far |= shift[r] != 0;
  }
  exponentiate<Element, true>(
      scores, scale, any_lane(far), [&](int r) { return found.shift[r]; },
      [&](int r) { return stored_offset[r]; });
  scores.for_each([&](int r, int c) { found.stored_sum[r] += scores(r, c); });
  CUTE_UNROLL
  for (int r = 0; r < Scores::kRows; ++r) {
    stored_sum[r] = lanes_sum<kQuad>(stored_sum[r]);
    sum[r] = stored_sum[r] * true_over_stored[r];
  }
  return found;
}

// Returns log2 of the factor that converts weights from one reference to another. It is 0 for most
// tiles, and otherwise a whole number.
CUTE_DEVICE float exponent_between(const TileSum& from, const TileSum& to) {
  return (from.shift - to.shift) * kLog2e + (from.offset - to.offset);
}

CUTE_DEVICE float factor_between(const TileSum& from, const TileSum& to) {
  return from.sum == 0 ? 1 : fast_exp2(exponent_between(from, to));
}

// Returns the tile with the higher reference. A tile that saw no key never wins.
CUTE_DEVICE TileSum higher(const TileSum& a, const TileSum& b) {
  return b.sum != 0 && (a.sum == 0 || exponent_between(b, a) > 0) ? b : a;
}

template <int kRows>
CUTE_DEVICE TileSum sum_of_row(const TileWeights<kRows>& weights, int r) {
  return {weights.shift[r], weights.offset[r], weights.sum[r], weights.stored_sum[r]};
}

CUTE_DEVICE TileSum sink_as_tile(float logit) {
  const auto [shift, offset] = tile_reference(logit);
  const float weight = exp2f((logit - shift) * kLog2e - offset);
  return {shift, offset, weight, weight};
}

// Returns the LSE of a row whose weights, under this reference, add up to `total`.
CUTE_DEVICE SplitLse lse_of(const TileSum& reference, double total) {
  return precise_lse(reference.shift, reference.offset * 0.6931471805599453 + log(total));
}

}  // namespace cute_attn
