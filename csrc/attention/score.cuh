// From the products q . k to the scores that enter the softmax.
#pragma once

#include "attention/masking.cuh"

namespace cute_attn {

// A kernel may have an additive mask's tile closer at hand than global memory. It then passes
// add(scores), which returns whether it did add the tile.
struct NothingStaged {
  template <class Scores>
  CUTE_DEVICE bool operator()(const Scores&) const {
    return false;
  }
};

struct IgnoreDerivative {
  CUTE_DEVICE void operator()(int, int, float) const {}
};

// The scores of one strip of rows, tile by tile. Rows are queries, or keys if kRowsAreKeys.
template <class Element, bool kGeneral, bool kRowsAreKeys>
class ScoreRule {
 public:
  // `band` is (query, key). `rows` are those whose results matter.
  CUTE_DEVICE ScoreRule(const Problem& problem, const Band& band, Range rows, int tile_width)
      : problem_(problem),
        band_(band),
        tile_width_(tile_width),
        covered_(oriented_band().tiles_covered_by(rows, tile_width)) {}

  // What the softmax still has to multiply the scores by.
  CUTE_DEVICE static float softmax_scale(const Problem& problem) {
    return kGeneral && problem.scales_early() ? 1.f : problem.scale;
  }

  template <class Matrix>
  CUTE_DEVICE static auto by_query(const Matrix& matrix) {
    if constexpr (kRowsAreKeys) {
      return matrix.transposed();
    } else {
      return matrix;
    }
  }

  // A softcap calls capped(query, key, derivative) for each score.
  template <class Scores, class Staged = NothingStaged, class Capped = IgnoreDerivative>
  CUTE_DEVICE void apply(const Scores& scores, const Site& site, Staged staged = {},
                         Capped capped = {}) const {
    if constexpr (kGeneral) modify(scores, site, staged, capped);
    const int first_row = kRowsAreKeys ? site.first_key : site.first_query;
    const int first_column = kRowsAreKeys ? site.first_query : site.first_key;
    if (!covered_.contains(tile_of(first_column, tile_width_))) {
      mask_band(scores, oriented_band(), not_hoisted(first_row), first_column);
    }
  }

 private:
  CUTE_DEVICE Band oriented_band() const { return kRowsAreKeys ? band_.transposed() : band_; }

  template <class Scores, class Staged, class Capped>
  CUTE_DEVICE void modify(const Scores& tile, const Site& site, Staged staged,
                          Capped capped) const {
    auto scores = by_query(tile);
    const Problem& problem = problem_;
    scores.first_row = not_hoisted(scores.first_row);
    scores.first_column = not_hoisted(scores.first_column);
    if (problem.scales_early()) {
      if (problem.softcap > 0) {
        const float inner = problem.softcap_scale;
        scores.for_each([&](int r, int c) {
          const float x = scores(r, c) * inner;
          const float squashed = is_same_v<Element, float> ? tanhf(x) : fast_tanh(x);
          scores(r, c) = squashed * problem.softcap;
          capped(r, c, 1 - squashed * squashed);
        });
      } else {
        scores.scale(problem.scale);
      }
      if (site.kind == TileKind::values && !staged(tile)) {
        add_mask<Element>(scores, problem.mask, site, band_);
      }
      if (problem.slopes) add_alibi(scores, site);
    }
    if (site.kind == TileKind::bits) mask_bits(scores, problem.mask, site);
  }

  template <class Scores>
  CUTE_DEVICE void add_alibi(const Scores& scores, const Site& site) const {
    const float slope = problem_.slopes[site.batch * problem_.slopes_stride + site.head];
    const int diagonal = problem_.window.diagonal(band_.rows, band_.columns);
    const float distance =
        site.first_query + scores.row(0) + diagonal - site.first_key - scores.column(0);
    scores.for_each([&](int r, int c) {
      const float step = scores.row_offset(r) - scores.column_offset(c);
      scores(r, c) = fmaf(-slope, fabsf(distance + step), scores(r, c));
    });
  }

  const Problem& problem_;
  Band band_;
  int tile_width_;
  Range covered_;  // The tiles that the band leaves whole.
};

}  // namespace cute_attn
