// From the products q . k to the scores that enter the softmax.
#pragma once

#include "attention/problem.h"
#include "primitives/fragment.cuh"

namespace cute_attn {

// Sets to -inf those of a row's next 32 columns whose bit is clear. Bits turn into predicates
// several at a time, which makes this half the price of comparing indices.
template <class Scores>
CUTE_DEVICE void hide_columns(const Scores& scores, int r, int first, uint32_t visible) {
  CUTE_UNROLL
  for (int c = first; c < lesser(first + 32, Scores::kColumns); ++c) {
    if (!(visible & 1u << (c - first))) scores(r, c) = -kInfinity;
  }
}

// Sets the scores outside the band to -inf. The tile starts at (first_row, first_column).
template <class Scores>
CUTE_DEVICE void mask_band(const Scores& scores, const Band& band, int first_row,
                           int first_column) {
  CUTE_UNROLL
  for (int r = 0; r < Scores::kRows; ++r) {
    const int row = first_row + scores.row(r);
    const Range seen = band.seen_by({row, row + 1});
    const int begin = scores.columns_before(seen.begin - first_column);
    const int end = scores.columns_before(seen.end - first_column);
    CUTE_UNROLL
    for (int first = 0; first < Scores::kColumns; first += 32) {
      hide_columns(scores, r, first, low_bits(end - first) & ~low_bits(begin - first));
    }
  }
}

// The scores of one strip of rows, tile by tile. The softmax multiplies them by softmax_scale(),
// which costs it nothing; only a scale that would reorder them has to be applied here.
class ScoreRule {
 public:
  // The scores' coordinates count from `first_row`; `rows` are those whose results matter.
  CUTE_DEVICE ScoreRule(const Problem& problem, const Band& band, int first_row, Range rows,
                        int tile_width)
      : scale_(problem.scale),
        band_(band),
        first_row_(first_row),
        tile_width_(tile_width),
        untouched_(scale_ > 0 ? band.tiles_covered_by(rows, tile_width) : Range{0, 0}) {}

  CUTE_DEVICE static float softmax_scale(const Problem& problem) {
    return problem.scale > 0 ? problem.scale : 1.f;
  }

  template <class Scores>
  CUTE_DEVICE void apply(const Scores& scores, int tile) const {
    if (untouched_.contains(tile)) return;
    if (!(scale_ > 0)) scores.scale(scale_);
    mask_band(scores, band_, not_hoisted(first_row_), tile * tile_width_);
  }

 private:
  float scale_;
  Band band_;
  int first_row_, tile_width_;
  Range untouched_;
};

}  // namespace cute_attn
