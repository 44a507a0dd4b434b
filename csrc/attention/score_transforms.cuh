// The arithmetic of each score option. A transform changes a (query, key) tile of scores in place.
//
// Where its derivative is not 1, it calls chain(r, c, derivative, curvature) for each score. The
// derivative may have either sign, and the curvature is the second derivative over the first. That
// call is all that the backward and the tangents need.
#pragma once

#include "attention/tile_coord.h"
#include "tile/fragment.cuh"

namespace cute_attn {

// It takes unscaled products, because the scale folds into its inner factor. It returns what the
// scores still have to be multiplied by.
template <class Element, class Scores, class Chain>
[[nodiscard]] CUTE_DEVICE float apply_softcap(const Softcap& softcap, const Scores& scores,
                                              Chain chain) {
  const float inner = softcap.inner, bend = __fdividef(-2, softcap.cap);
  scores.for_each([&](int r, int c) {
    const float x = scores(r, c) * inner;
    const float squashed = kIsCoarse<Element> ? fast_tanh(x) : tanhf(x);
    scores(r, c) = squashed;
    chain(r, c, 1 - squashed * squashed, bend * squashed);
  });
  return softcap.cap;
}

// `diagonal` is the key on the first query's diagonal.
template <class Scores>
CUTE_DEVICE void apply_alibi(const Alibi& alibi, const Scores& scores, const TileCoord& coord,
                             int diagonal) {
  const float slope = alibi.slopes[coord.batch * alibi.batch_stride + coord.head];
  const float distance =
      coord.first_query + scores.row(0) + diagonal - coord.first_key - scores.column(0);
  scores.for_each([&](int r, int c) {
    const float step = scores.row_offset(r) - scores.column_offset(c);
    scores(r, c) = fmaf(-slope, fabsf(distance + step), scores(r, c));
  });
}

}  // namespace cute_attn
