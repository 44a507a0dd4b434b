// How tiles of weights that each picked their own reference make up one row of the softmax.
#pragma once

#include "attention/softmax.cuh"
#include "blocked/params.h"

namespace cute_attn::blocked {

// log2 of what turns weights under `from` into weights under `to`. Mostly 0, or else whole.
CUTE_DEVICE float exponent_between(const TileSum& from, const TileSum& to) {
  return (from.shift - to.shift) * kLog2e + (from.offset - to.offset);
}

CUTE_DEVICE float factor_between(const TileSum& from, const TileSum& to) {
  return from.sum == 0 ? 1 : fast_exp2(exponent_between(from, to));
}

// The one with the higher reference, of those that saw a key.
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

// Of a row whose weights, under this reference, add up to `total`.
CUTE_DEVICE SplitLse lse_of(const TileSum& reference, double total) {
  return precise_lse(reference.shift, reference.offset * 0.6931471805599453 + log(total));
}

}  // namespace cute_attn::blocked
